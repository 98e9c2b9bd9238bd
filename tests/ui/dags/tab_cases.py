from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, Asset, task

from airflow_torch import PrepareOperator, PublishOperator, TorchrunOperator, features

HOSTILE = "<img src=x onerror=alert(1)>"
FOLDER = Path(__file__).parent


@task
def write_table():
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({HOSTILE: [1.0, 2.0, 6.0]}), FOLDER / "table.parquet")
    return str(FOLDER / "table.parquet")


with DAG("failing"):
    PrepareOperator(task_id="prepare", dataset=write_table(), features={HOSTILE: features.Numeric([HOSTILE])})
    TorchrunOperator.partial(
        task_id="crash",
        script="crash.py",
        env={"API_TOKEN": "hunter2-hunter2"},
        retries=1,
        retry_delay=timedelta(0),
    ).expand(args=[[HOSTILE]])

with DAG("publishing"):
    before = []
    for name, auc in {"first": 0.7, "worse": 0.6, "better": 0.8}.items():
        model = {"uri": str(FOLDER / name), "model_uri": __file__, "metrics": {"auc": auc}}
        publish = PublishOperator(
            task_id=name,
            model=model,
            metric="auc",
            mode="max",
            outlets=[Asset("winner")],
            trigger_rule="all_done",
        )
        before >> publish
        before = publish
