"""Finds the workspace in Airflow's configuration, and checks that it is writable and outlives the task."""

import os
from pathlib import Path

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.compatibility import conf
from airflow_torch.storage.location import Location

# Under these, a task's disk ends with the task.
_EPHEMERAL_EXECUTORS = (
    *("KubernetesExecutor", "AwsEksExecutor"),
    *("AwsEcsExecutor", "AwsBatchExecutor", "AwsLambdaExecutor"),
)
# A worker's own configuration may name LocalExecutor, as Kubernetes' pod templates do. These are always set.
_EPHEMERAL_VARIABLES = {
    "AIRFLOW_IS_K8S_EXECUTOR_POD": "KubernetesExecutor",
    "AIRFLOW_IS_EXECUTOR_CONTAINER": "an executor that starts a container for each task",
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
}


def configured_workspace() -> str:
    """Empty if there is none."""
    return conf.get("airflow_torch", "workspace", fallback=None) or ""


def default_workspace(executor: str | None = None) -> str:
    """`executor` is the task's own, if it names one."""
    if configured := configured_workspace():
        return configured
    folder = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / "airflow-torch"
    if ephemeral := _ephemeral_executor(executor):
        raise ConfigurationError(
            f"Under {ephemeral} a task's disk ends with the task, so the default workspace {folder} would "
            "lose every dataset and model. Set workspace, or [airflow_torch] workspace in Airflow's "
            "configuration, to a bucket or to a volume that every task mounts."
        )
    return str(folder)


def check_writable(workspace: Location) -> None:
    """Refuse a workspace that no retry would repair. A full disk or a lost network stays an OSError."""
    try:
        probe = workspace.write_probe()
    except ConfigurationError:
        raise
    except (PermissionError, FileExistsError, FileNotFoundError, NotADirectoryError) as error:
        raise ConfigurationError(
            f"Cannot write to the workspace {workspace}: {error}. "
            "Set workspace to a folder or bucket that this user may write to."
        ) from error
    probe.remove()


def _ephemeral_executor(requested: str | None) -> str | None:
    """The executor's name, if its disk ends with the task. `requested` is the task's own `executor`."""
    for variable, name in _EPHEMERAL_VARIABLES.items():
        if os.environ.get(variable):
            return name
    teams = _executors_by_team()
    if requested:
        possible = [path for team in teams for alias, path in team if alias == requested] or [requested]
    else:
        possible = [team[0][1] for team in teams]
    # A task is not told its team.
    return _class_name(possible[0]) if all(map(_is_ephemeral, possible)) else None


def ephemeral_executors() -> list[str]:
    """The configured executors under which a task's disk ends with the task."""
    return sorted(
        {_class_name(path) for team in _executors_by_team() for _, path in team if _is_ephemeral(path)}
    )


def _executors_by_team() -> list[list[tuple[str, str]]]:
    """Each team's aliases and executors, the default first: "LocalExecutor,big:a.b.Class;team=…"."""
    teams = (conf.get("core", "executor", fallback=None) or "").split(";")
    names = [[name.strip().rpartition(":") for name in team.rpartition("=")[2].split(",")] for team in teams]
    return [[(alias, path) for alias, _, path in team] for team in names]


def _class_name(path: str) -> str:
    return path.rpartition(".")[2]


def _is_ephemeral(path: str) -> bool:
    return _class_name(path) in _EPHEMERAL_EXECUTORS
