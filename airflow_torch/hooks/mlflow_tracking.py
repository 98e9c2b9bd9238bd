"""A training task as MLflow sees it: its run's name, arguments and link, and the state that it ends in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.compatibility import conf
from airflow_torch.hooks.connections.mlflow import mlflow_server
from airflow_torch.hooks.installation_key import installation_key
from airflow_torch.hooks.task_state import TaskKey
from airflow_torch.metrics.mlflow.record import Ending, RunRecord
from airflow_torch.metrics.mlflow.tracker import Tracker
from airflow_torch.storage.hashing import digest

if TYPE_CHECKING:
    from airflow_torch.storage.location import Location


class TaskTracking:
    """For one try, or its part before or after a deferral. Only `check_connection` raises."""

    def __init__(self, conn_id: str, ti: Any, log: Any, is_killed: Callable[[], bool]) -> None:
        self._conn_id = conn_id
        self._ti = ti
        self._log = log
        self._is_killed = is_killed
        self._tracker: Tracker | None = None

    def check_connection(self) -> None:
        """Before a job is started. The server is not asked."""
        mlflow_server(self._conn_id)

    def begin(self, describe: Callable[[], RunRecord], run_folder: Location, defers: bool) -> None:
        """A task that defers sends nothing, or it and its trigger might each make a run."""
        try:
            if (record := RunRecord.read(run_folder)) is None:
                (record := describe()).write(run_folder)
            if not defers:
                self._tracker = Tracker(mlflow_server(self._conn_id), record, run_folder, self._log)
        except Exception as error:
            self._log.warning("MLflow gets nothing of this try: %s", error)

    def succeed(self, result: Mapping[str, Any]) -> str | None:
        return self._end(finished(result))

    def break_off(self, error: BaseException) -> None:
        if self._is_killed():  # as by a clear, after which it resumes
            self._end(Ending("KILLED", is_last=False))
        else:
            has_retry = getattr(self._ti, "try_number", 1) <= (getattr(self._ti, "max_tries", 0) or 0)
            self._end(Ending("FAILED", is_last=isinstance(error, ConfigurationError) or not has_retry))

    def _end(self, ending: Ending) -> str | None:
        return self._tracker.end(ending, self._is_killed) if self._tracker else None


def resume_tracking(conn_id: str, run_folder: Location, log: Any) -> Tracker | None:
    """For a trigger. Without it, the task sends everything once it wakes."""
    try:
        record = RunRecord.read(run_folder)
        return Tracker(mlflow_server(conn_id), record, run_folder, log) if record else None
    except Exception as error:
        log.warning("MLflow gets the metrics once the job has ended. %s", error)
        return None


def finished(result: Mapping[str, Any]) -> Ending:
    return Ending("FINISHED", is_last=True, metrics=dict(result["metrics"]), step=result.get("steps") or 0)


def describe_run(task: TaskKey, experiment: str | None, params: dict[str, str]) -> RunRecord:
    """`params` have had their secrets masked."""
    key, sweep = installation_key(), None
    if task.map_index >= 0:
        whole = task._replace(map_index=-1)
        sweep = {"key": digest([*whole, key]), "name": _run_name(whole), "tags": _tags(whole)}
    return RunRecord(
        experiment or task.dag_id, _run_name(task), digest([*task, key]), params, _tags(task), sweep
    )


def _run_name(task: TaskKey) -> str:
    index = f"[{task.map_index}]" if task.map_index >= 0 else ""
    return f"{task.task_id}{index} {task.run_id}"


def _tags(task: TaskKey) -> dict[str, str]:
    base = (conf.get("api", "base_url", fallback="") or "http://localhost:8080").rstrip("/")
    url = f"{base}/dags/{task.dag_id}/runs/{quote(task.run_id, safe='')}/tasks/{task.task_id}"
    url += f"/mapped/{task.map_index}" if task.map_index >= 0 else ""
    return {
        **{f"airflow.{name}": str(value) for name, value in task._asdict().items()},
        "airflow.url": url,
        "mlflow.source.type": "JOB",
        "mlflow.source.name": f"{task.dag_id}.{task.task_id}",
        "mlflow.note.content": f"[The task in Airflow]({url})",
    }
