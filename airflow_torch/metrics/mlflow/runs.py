"""Finds or makes a training's run, and a sweep's parent. Each call may be repeated, and may race another."""

import re
import time
from collections.abc import Mapping
from typing import Any

from airflow_torch.metrics.mlflow.record import RunRecord
from airflow_torch.metrics.mlflow.server import Server, as_pairs, tags_of
from airflow_torch.storage.hashing import digest

KEY_TAG = "airflow_torch.key"
_TASK_TAG = "airflow_torch.task"
_PARENT_TAG = "mlflow.parentRunId"
# MLflow's limits.
_PARAMS_IN_BATCH = 100
_NAME_LENGTH = 250


def open_run(server: Server, record: RunRecord) -> dict[str, Any]:
    experiment = server.experiment_id(record.experiment)
    tags = {**record.tags, _TASK_TAG: record.task}
    if record.sweep:
        tags[_PARENT_TAG] = _parent_id(server, experiment, record.sweep)
    run = _only_run(server, experiment, record.key, record.name, tags, record.began)
    params = as_pairs({valid_name(name): value for name, value in record.params.items()})
    for start in range(len(run["data"].get("params", ())), len(params), _PARAMS_IN_BATCH):
        server.post("runs/log-batch", run_id=_id(run), params=params[start : start + _PARAMS_IN_BATCH])
    return run


def mark_running(server: Server, record: RunRecord, run: Mapping[str, Any]) -> None:
    """Also ends the task's runs of other inputs, if a kill has left one running."""
    server.post("runs/update", run_id=_id(run), status="RUNNING")
    for other in server.runs_tagged(run["info"]["experiment_id"], _TASK_TAG, record.task):
        if _id(other) != _id(run) and other["info"]["status"] == "RUNNING":
            server.post("runs/update", run_id=_id(other), status="KILLED", end_time=millis(record.began))
    if record.sweep:
        parent = _parent_id(server, run["info"]["experiment_id"], record.sweep)
        server.post("runs/update", run_id=parent, status="RUNNING")


def mark_ended(server: Server, record: RunRecord, run: Mapping[str, Any], status: str, when: float) -> None:
    """The last child to end also ends its parent."""
    server.post("runs/update", run_id=_id(run), status=status, end_time=millis(when))
    if not record.sweep:
        return
    experiment = run["info"]["experiment_id"]
    parent = _parent_id(server, experiment, record.sweep)
    if tags_of(run).get(_PARENT_TAG) != parent:
        server.post("runs/set-tag", run_id=_id(run), key=_PARENT_TAG, value=parent)
    children = sorted(server.runs_tagged(experiment, _PARENT_TAG, parent), key=_age)
    # Of a task that has started afresh, only the newest run counts.
    states = set({tags_of(one).get(_TASK_TAG): one["info"]["status"] for one in children}.values())
    if "RUNNING" not in states:
        worst = next((state for state in ("FAILED", "KILLED") if state in states), "FINISHED")
        server.post("runs/update", run_id=parent, status=worst, end_time=millis(when))


def valid_name(name: str) -> str:
    """MLflow refuses a whole batch for one name with an odd character, or that is no plain relative path."""
    parts = re.sub(r"[^\w./: -]", "_", name).split("/")
    plain = "/".join(re.sub(r"^\.(?=\.|$)|^$", "_", part) for part in parts)
    return plain if len(plain) <= _NAME_LENGTH else f"{plain[: _NAME_LENGTH - 9]}-{digest(name)[:8]}"


def millis(seconds: float) -> int:
    return round(seconds * 1000)


def _parent_id(server: Server, experiment: str, sweep: Mapping[str, Any]) -> str:
    return _id(_only_run(server, experiment, sweep["key"], sweep["name"], sweep["tags"], time.time()))


def _only_run(
    server: Server, experiment: str, key: str, name: str, tags: Mapping[str, str], began: float
) -> dict[str, Any]:
    """MLflow cannot create a run only if it is absent. So whoever finds several keeps the oldest."""
    if not (runs := list(server.runs_tagged(experiment, KEY_TAG, key))):
        fields = {"run_name": name, "start_time": millis(began), "tags": as_pairs({**tags, KEY_TAG: key})}
        made = server.post("runs/create", experiment_id=experiment, **fields)["run"]
        runs = list(server.runs_tagged(experiment, KEY_TAG, key)) or [made]
    oldest, *twins = sorted(runs, key=_age)
    for twin in twins:
        for child in list(server.runs_tagged(experiment, _PARENT_TAG, _id(twin))):
            server.post("runs/set-tag", run_id=_id(child), key=_PARENT_TAG, value=_id(oldest))
        server.post("runs/delete", run_id=_id(twin))
    return oldest


def _id(run: Mapping[str, Any]) -> str:
    return str(run["info"]["run_id"])


def _age(run: Mapping[str, Any]) -> tuple[int, str]:
    return int(run["info"]["start_time"]), _id(run)
