"""Follows a detached job for a deferred task: its log, tab, MLflow run and deadline, and a person's stop."""

import time
from typing import Any

from airflow_torch.errors import AirflowTorchError, ConfigurationError, serialize_error
from airflow_torch.hooks.back_ends import BackEnds
from airflow_torch.hooks.connections.storage import storage_credentials
from airflow_torch.hooks.state_store import DeferredReport
from airflow_torch.hooks.task_state import TaskKey, is_stopped_by_person
from airflow_torch.launch.job_record import DeferredJob, JobRecord
from airflow_torch.launch.registry import open_monitor
from airflow_torch.launch.task import JobWatcher
from airflow_torch.metrics.mlflow.record import Ending
from airflow_torch.node.control import TIMED_OUT
from airflow_torch.reports.training import TrainingReport

_STATE_SECONDS = 10


class JobFollower:
    def __init__(
        self,
        log: Any,
        job: dict[str, Any],
        task: list[Any],
        try_number: int,
        storage_conn_id: str | None,
        mlflow_conn_id: str | None,
    ) -> None:
        self._task, deferred = TaskKey(*task), DeferredJob.from_json(job)
        self._deadline = deferred.deadline
        self._asked_at = time.monotonic()
        credentials = storage_credentials(storage_conn_id) if storage_conn_id else {}
        attempt = deferred.attempt(credentials)
        if JobRecord.read(attempt) is None:
            raise ConfigurationError(f"It does not see {attempt.run_folder}. Mount the workspace there too.")
        report = TrainingReport(try_number)
        self._tab = DeferredReport(self._task, report)
        self._tab.load()
        watcher = JobWatcher(
            try_number, deferred.deadline, log, report, BackEnds(), lambda: credentials, logs_the_end=False
        )
        self.monitor = open_monitor(deferred.record, attempt, watcher)
        self._is_stopped_by_person = False
        self._tracker = None
        if mlflow_conn_id:
            from airflow_torch.hooks.mlflow_tracking import resume_tracking  # it imports Arrow

            self._tracker = resume_tracking(mlflow_conn_id, attempt.run_folder, log)

    def poll(self) -> dict[str, Any] | None:
        """The trigger's event, once there is one."""
        monitor = self.monitor
        if not (is_over := monitor.poll()):
            self._check_task()
        self._tab.store(at_once=is_over)
        if monitor.status is None and isinstance(monitor.trouble, ConfigurationError):
            raise monitor.trouble
        if not is_over:
            return None
        try:
            monitor.result()
        except AirflowTorchError as error:
            return {"error": serialize_error(error)}
        return {}

    def _check_task(self) -> None:
        if self._deadline and time.time() > self._deadline:
            self.monitor.stop(TIMED_OUT)
        # A clear leaves the trigger running until the task is scheduled again, which may be never.
        if time.monotonic() > self._asked_at + _STATE_SECONDS:
            self._asked_at = time.monotonic()
            self.stop_if_a_person_asked(is_cancelled=False)

    def stop_if_a_person_asked(self, *, is_cancelled: bool) -> None:
        """A trigger also ends with its triggerer, or when Airflow hands it to another."""
        is_asked = is_stopped_by_person(self._task, is_cancelled_trigger=is_cancelled)
        if is_asked and not self.monitor.watch.is_taken_over():
            self._is_stopped_by_person = True
            self.monitor.stop("its task was stopped")

    def close(self) -> None:
        """The task ends the MLflow run, unless a person has stopped it and it will not wake."""
        self.monitor.close()
        if self._tracker and self._is_stopped_by_person:
            self._tracker.end(Ending("KILLED", is_last=False), is_killed=lambda: True)
        elif self._tracker:
            self._tracker.leave()
