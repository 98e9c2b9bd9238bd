from airflow.sdk import DAG, Param

from airflow_torch import TorchrunOperator

with DAG("live"):
    TorchrunOperator(
        task_id="train",
        script="slow_training.py",
        dataset="{{ dag_run.conf.texts }}",
        args=[
            *("--speed-up", "{{ dag_run.conf.speed_up }}", "--epochs", "{{ dag_run.conf.epochs }}"),
            *("--slow", "{{ dag_run.conf.slow }}", "--note", "<img src=x onerror=alert(1)>"),
        ],
        nproc_per_node=2,
    )

with DAG("form", params={"nodes": Param(1, title="Nodes"), "gpus": Param(0, title="GPUs")}):
    TorchrunOperator(
        task_id="train",
        script="slow_training.py",
        nnodes="{{ params.nodes }}",
        gpus_per_node="{{ params.gpus }}",
    )
