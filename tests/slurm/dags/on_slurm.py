"""Trainings whose script, dataset and settings come with the trigger."""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_torch import Slurm, TorchrunOperator

GRACE = 10
PARAMS = {"script": "", "dataset": None, "args": [], "env": {}, "nodes": 1, "minutes": None, "defer": True}
PARAMS |= {"gpus": 0, "setup": None, "workspace": None, "store": None}
COMMON = {
    "task_id": "train",
    "script": "{{ params.script }}",
    "args": "{{ params.args }}",
    "env": "{{ params.env }}",
    "dataset": "{{ params.dataset }}",
    "nnodes": "{{ params.nodes }}",
    "deferrable": "{{ params.defer }}",
    "gpus_per_node": "{{ params.gpus }}",
    "workspace": "{{ params.workspace }}",
    "storage_conn_id": "{{ params.store }}",
    "grace_period": GRACE,
    "retry_delay": timedelta(seconds=1),
}

for name, more in {
    "training": {"retries": 100},
    "stopped": {"retries": 3},
    "timed": {"execution_timeout": timedelta(seconds=45)},
}.items():
    with DAG(name, params=PARAMS, render_template_as_native_obj=True, max_active_runs=32):
        slurm = Slurm(conn_id="login", time_limit="{{ params.minutes }}", setup="{{ params.setup }}")
        TorchrunOperator(launcher=slurm, **COMMON, **more)

with DAG("other"):
    task(lambda: "ran", task_id="other")()
