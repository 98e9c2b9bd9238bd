"""`airflow-torch manifests`: what a task would create on Kubernetes, without the Secret's content."""

from pathlib import Path
from typing import Any

import yaml

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.internals import load_dags
from airflow_torch.hooks.secrets import redact_secrets
from airflow_torch.launch.config import LaunchConfig
from airflow_torch.launch.kubernetes import manifests
from airflow_torch.launch.kubernetes.launcher import KubernetesLauncher
from airflow_torch.masking import mask_data
from airflow_torch.settings.arguments import is_unset, suggest


def render_manifests(dag_file: Path, task_id: str) -> str:
    """Templates are rendered with the defaults of the DAG's params."""
    tasks = [task for dag in load_dags(dag_file) for task in dag.tasks]
    named = {name: task for task in tasks for name in (task.task_id, f"{task.dag_id}.{task.task_id}")}
    trainings = {name: task for name, task in named.items() if hasattr(task, "nproc_per_node")}
    if task_id not in trainings:
        raise ConfigurationError(f"{dag_file} has no training {task_id!r}. {suggest(task_id, trainings)}")
    task = trainings[task_id]
    config = LaunchConfig.of(_rendered(task, [*LaunchConfig.model_fields, "python"]), dag_file.parent)
    kind, settings = config.launcher
    if kind is not KubernetesLauncher:
        raise ConfigurationError(
            f"{task_id} has the {kind.name} launcher, so it creates nothing on Kubernetes."
        )
    ids, python = {"dag": task.dag_id, "run": "RUN_ID", "task": task.task_id}, task.python
    shape = manifests.JobShape(
        "torch-example",
        ids,
        config.nnodes,
        config.gpus_per_node,
        config.grace_period,
        None if is_unset(python) else python,
    )
    made = [
        manifests.job_manifest(shape, settings),
        manifests.service_manifest(shape, "JOB_UID"),
        manifests.secret_manifest(shape, "JOB_UID", "", b""),
    ]
    return yaml.safe_dump_all(mask_data(made, redact_secrets), sort_keys=False)


def _rendered(task: Any, names: list[str]) -> Any:
    from jinja2 import UndefinedError

    for name in names:
        try:
            setattr(task, name, task.render_template(getattr(task, name), {"params": task.params.dump()}))
        except UndefinedError as error:
            raise ConfigurationError(
                f"{name} has a template that only a DAG run can render: {error}."
            ) from None
    return task
