"""Tells whether a task's disk ends with the task."""

import os

from airflow_torch.hooks.compatibility import conf

_WITH_TEMPORARY_DISK = (
    *("KubernetesExecutor", "AwsEksExecutor"),
    *("AwsEcsExecutor", "AwsBatchExecutor", "AwsLambdaExecutor"),
)
# A worker's own configuration may name LocalExecutor, as Kubernetes' pod templates do. These are always set.
_VARIABLES = {
    "AIRFLOW_IS_K8S_EXECUTOR_POD": "KubernetesExecutor",
    "AIRFLOW_IS_EXECUTOR_CONTAINER": "an executor that starts a container for each task",
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
}


def temporary_executor(asked: str | None = None) -> str | None:
    """The executor's name, if its disk ends with the task. `asked` is the task's own `executor`."""
    for variable, name in _VARIABLES.items():
        if os.environ.get(variable):
            return name
    teams = _configured()
    if asked:
        possible = [path for team in teams for alias, path in team if alias == asked] or [asked]
    else:
        possible = [team[0][1] for team in teams]
    # A task is not told its team.
    return _class_name(possible[0]) if all(map(_is_temporary, possible)) else None


def temporary_executors() -> list[str]:
    """All such executors that a task could ask for."""
    return sorted({_class_name(path) for team in _configured() for _, path in team if _is_temporary(path)})


def _configured() -> list[list[tuple[str, str]]]:
    """Each team's aliases and executors, the default first: "LocalExecutor,big:a.b.Class;team=…"."""
    teams = (conf.get("core", "executor", fallback=None) or "").split(";")
    names = [[name.strip().rpartition(":") for name in team.rpartition("=")[2].split(",")] for team in teams]
    return [[(alias, path) for alias, _, path in team] for team in names]


def _class_name(path: str) -> str:
    return path.rpartition(".")[2]


def _is_temporary(path: str) -> bool:
    return _class_name(path) in _WITH_TEMPORARY_DISK
