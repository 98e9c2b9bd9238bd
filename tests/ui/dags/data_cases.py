"""The test puts the rows and the model in `conf.folder`."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_torch import PredictOperator, PrepareOperator, RepartitionOperator, features

HOSTILE = "<img src=x onerror=alert(1)>"
FOLDER = "{{ dag_run.conf.folder }}"

with DAG("data", max_active_tasks=2):
    rows = RepartitionOperator(
        task_id="repartition",
        source=f"{FOLDER}/{HOSTILE}.csv",
        max_bad_rows=1,
        refine=lambda rows: rows.where("id >= 12010"),
        splits={"train": "id < 304220", "valid": "id < 336700"},
    )
    PrepareOperator(
        task_id="prepare",
        dataset=rows.output,
        features={HOSTILE: features.Numeric([HOSTILE, "id"]), "kind": features.Label("kind")},
    )
    PredictOperator(task_id="predict", model="{{ dag_run.conf.model }}", source=f"{FOLDER}/new.parquet")
    RepartitionOperator(
        task_id="missing", source=f"{FOLDER}/nothing.csv", retries=1, retry_delay=timedelta(0)
    )
