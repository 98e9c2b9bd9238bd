"""Trainings whose script, dataset and settings come with the trigger. The pod comes from the environment."""

import json
import os
from datetime import timedelta

from airflow.sdk import DAG

from airflow_torch import Kubernetes, TorchrunOperator

PARAMS = {"script": "", "dataset": None, "args": [], "env": {}, "nodes": 1, "defer": True}

for name, more in {
    "training": {"retries": 100},
    "timed": {"execution_timeout": timedelta(seconds=35)},
}.items():
    with DAG(name, params=PARAMS, render_template_as_native_obj=True):
        TorchrunOperator(
            task_id="train",
            script="{{ params.script }}",
            args="{{ params.args }}",
            env="{{ params.env }}",
            dataset="{{ params.dataset }}",
            nnodes="{{ params.nodes }}",
            deferrable="{{ params.defer }}",
            launcher=Kubernetes(conn_id="cluster", pod_template=json.loads(os.environ["POD_TEMPLATE"])),
            workspace="s3://bucket/airflow",
            storage_conn_id="store",
            grace_period=10,
            retry_delay=timedelta(seconds=1),
            **more,
        )
