"""Follows a job, from a task or a trigger: stops it when it must, and says when and how it has ended."""

import time
from contextlib import suppress
from typing import Any

from airflow_torch.errors import (
    AirflowTorchError,
    ConfigurationError,
    NodeLostError,
    SignalError,
    deserialize_error,
    serialize_error,
)
from airflow_torch.launch.failures import job_error
from airflow_torch.launch.job_log import JobLog
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.launcher import JobStatus, Launcher
from airflow_torch.launch.status_poller import StatusPoller
from airflow_torch.launch.task import JobWatcher
from airflow_torch.launch.watch import Watch
from airflow_torch.node.control import Stop
from airflow_torch.node.outcome import is_success
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import (
    ExpiredCredentialsError,
    StoreRefusedError,
    retry_seconds,
    stop_retrying_when,
)

# Beyond the grace period, for the agents to kill what is left and to report.
_STOP_SECONDS = 20
_FORCE_SECONDS = 25
_UPLOAD_SECONDS = 900
_SILENCE_SECONDS = 150  # longer than the ranks wait for a store
# NFS may show a new file that much later on another host.
_OUTCOME_SECONDS = 90
_COMPLAINT_SECONDS = 300


class JobMonitor:
    """:param events: the folder that the agents write them in"""

    def __init__(
        self,
        record: JobRecord,
        launcher: Launcher,
        try_folder: Location,
        events: Location,
        watcher: JobWatcher,
    ) -> None:
        self.record = record
        self.launcher = launcher
        self.is_over = False  # and its log whole
        self._log, self._report = watcher.log, watcher.report
        self.watch = Watch(record, try_folder, watcher)
        self._events = JobLog(events, record, self.watch, watcher)
        self._reader = self._events.reader
        self._poller: StatusPoller | None = None
        self.status: JobStatus | None = None
        self._cause: AirflowTorchError | None = None
        self._force_at = float("inf")
        self._ended_at = float("inf")
        self._complained_at = float("-inf")
        self._heard_at = time.monotonic()

    @property
    def pause(self) -> float:
        """The seconds to wait between two polls."""
        is_near = self.launcher.runs_on_worker or not self._reader.is_current
        return 0.05 if is_near and not self._reader.error else 0.5

    @property
    def trouble(self) -> Exception | None:
        """Why the back end gave no answer to the last question."""
        return self._poller.trouble if self._poller else None

    def poll(self) -> bool:
        """Logs what is new. Returns `is_over`."""
        if self.is_over:
            return True
        # The status first: once that says "ended", the events that are read next are the last.
        status = self._poller.status if self._poller else None
        self._read_events()
        if status:
            self._on_status(status)
        self._report.observe_status(status, self.trouble)
        self._complain()
        # Of a job that is not detached, the launcher ends the rest as it closes.
        is_given_up = self.is_overdue and not self.launcher.is_detached
        self.is_over = self.has_succeeded or is_given_up or self._has_ended()
        if not self.is_over:
            self._poller = self._poller or StatusPoller(self.launcher, self._cancel_if_stopping)
            # Between the end of its agents and that of the job. A job that waits again may do so for long.
            if (
                self._events.outcomes()
                and not self._is_training()
                and not (status and status.state == "waiting")
            ):
                self._poller.expect_change()
        return self.is_over

    def end_with(self, error: AirflowTorchError) -> None:
        """For a job that is known to be over, as one that was refused, or that a trigger has followed."""
        self._cause, self.is_over = error, True
        while not self._reader.is_current and not self._reader.error:
            self._read_events()

    def stop_and_wait(self, reason: str) -> None:
        """It waits no longer than the ranks may take."""
        self.stop(reason)
        with suppress(OSError):
            while not self.poll() and not self.is_overdue:
                time.sleep(self.pause)

    def stop(self, reason: str, error: AirflowTorchError | None = None) -> None:
        """Has the ranks save and stop. After this the job never counts as a success."""
        if self._cause is not None:
            return
        self._cause = error or SignalError(f"Training stopped before its end: {reason}.")
        self._force_at = time.monotonic() + self.record.grace_period + _STOP_SECONDS
        if not self.launcher.runs_on_worker:
            try:
                with stop_retrying_when(lambda: True):
                    Stop(reason).write(self.watch.try_folder)
            except OSError:
                self._force_at = time.monotonic()
            self._read_events()
        with suppress(Exception):  # the poller goes on trying
            self._cancel_if_stopping()
        if self._poller:
            self._poller.expect_change()

    @property
    def has_succeeded(self) -> bool:
        outcomes = self._events.outcomes()
        is_whole = self._reader.is_current and len(outcomes) == self.record.nnodes
        return is_whole and all(map(is_success, outcomes))

    @property
    def is_overdue(self) -> bool:
        """Whether a job that is being stopped should have ended by now."""
        return time.monotonic() > self._force_at + _FORCE_SECONDS

    @property
    def has_begun(self) -> bool:
        """Whether anything shows that the job was submitted."""
        return bool(self._job_id() or self._events.states)

    def result(self) -> dict[str, Any]:
        """Of a job that is over: what rank 0 reported, with `job_id` and `restarts`. Or its first failure."""
        if self._cause:
            raise self._cause
        if not self.has_succeeded:
            raise self._failure()
        reported: dict[str, Any] = next(
            (outcome["result"] for outcome in self._events.outcomes() if outcome["result"]), {}
        )
        restarts = max(state["restarts"] for state in self._events.states.values())
        return {**reported, "job_id": self._job_id(), "restarts": restarts}

    def close(self) -> None:
        self._reader.close()
        self.watch.close()
        if self._poller:
            self._poller.close()
        self.launcher.close()

    def _job_id(self) -> str | None:
        known = [self.record.job_id, self.status.job_id if self.status else None]
        return next(
            filter(None, [*(state.get("job_id") for state in self._events.states.values()), *known]), None
        )

    def _is_training(self) -> bool:
        return any(not state.get("outcome") for state in self._events.states.values())

    def _is_interrupted(self) -> bool:
        return any(outcome.get("interrupted") for outcome in self._events.outcomes())

    def _has_ended(self) -> bool:
        if self.trouble and self._reader.is_current and len(self._events.outcomes()) == self.record.nnodes:
            return not self._is_interrupted()
        if not self.status or self.status.state != "ended":
            return False
        self._ended_at = min(self._ended_at, time.monotonic())
        waited = time.monotonic() - self._ended_at
        if not self._reader.is_current:
            if self._reader.error and waited > retry_seconds():
                raise self._reader.error
            return False
        is_explained = self._cause or self.status.error or len(self._events.outcomes()) == self.record.nnodes
        return bool(is_explained) or waited > _OUTCOME_SECONDS

    def _failure(self) -> AirflowTorchError:
        outcomes, error = self._events.outcomes(), self.status and self.status.error
        if len(outcomes) < self.record.nnodes:
            lost = error or serialize_error(NodeLostError("A node ended without a report."))
            outcomes.append({"error": lost, "time": float("inf")})
        failure = job_error(outcomes)
        # Nodes that were interrupted know only of the signal.
        is_vague = self._is_interrupted() and isinstance(failure, SignalError | NodeLostError)
        return deserialize_error(error) if error and is_vague else failure

    def _cancel_if_stopping(self) -> None:
        if time.monotonic() > self._force_at:
            self.launcher.cancel(force=True)
        elif self._cause is not None:
            self.launcher.cancel(force=not self._is_training())

    def _on_status(self, status: JobStatus) -> None:
        self.status, record = status, self.record
        self._events.note(status.note)
        if status.state == "waiting":
            self._limit_wait(status)
        if self._has_no_agents(status):
            self._force_at = min(self._force_at, time.monotonic())
            return
        # A node that does not stop must not hold the others' GPUs, or hide why one of them has failed.
        has_failed = not all(map(is_success, self._events.outcomes())) and not self._is_interrupted()
        if has_failed and status.state == "running":
            extra = _UPLOAD_SECONDS if self.launcher.is_detached else _STOP_SECONDS
            self._force_at = min(self._force_at, time.monotonic() + record.grace_period + extra)
        elif self._cause is None and status.state != "ended":  # it has been started again
            self._force_at = float("inf")

    def _has_no_agents(self, status: JobStatus) -> bool:
        """Whether all have ended or gone silent. A controller that crashes may forget a job's end."""
        began = [state.get("began", 0) for state in self._events.states.values()]
        if (
            self.trouble
            or self._reader.error
            or not (status.started and began and min(began) >= status.started)
        ):
            self._heard_at = time.monotonic()
        is_whole = len(self._events.outcomes()) == self.record.nnodes
        patience = _FORCE_SECONDS if is_whole else _SILENCE_SECONDS
        return time.monotonic() - self._heard_at > patience

    def _limit_wait(self, status: JobStatus) -> None:
        if status.error:
            error = deserialize_error(status.error)
            # Once it has trained, the request is right, and a retry may well get other nodes.
            has_trained = any(
                state.get("ranks") or state.get("restart") for state in self._events.states.values()
            )
            is_passing = isinstance(error, ConfigurationError) and has_trained
            self.stop("it cannot go on", NodeLostError(str(error)) if is_passing else error)
        since, timeout = status.wait_for_room or (
            None if self._events.states else self.record.submitted,
            None,
        )
        timeout = timeout if self.record.slot_timeout is None else self.record.slot_timeout
        if since and timeout is not None and time.time() - since > timeout:
            late = f"The job got no nodes in its slot_timeout of {timeout:g} s. {status.note}"
            self.stop("it got no nodes", AirflowTorchError(late))

    def _complain(self) -> None:
        trouble, error = self.trouble, self._reader.error
        if isinstance(error, StoreRefusedError | ExpiredCredentialsError):
            raise error
        if (trouble or error) and time.monotonic() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            self._log.warning("No news of the job just now, and it is waited for: %s", trouble or error)

    def _read_events(self) -> None:
        before = self._events.states
        self._events.read()
        if self._events.states != before:
            self._heard_at = time.monotonic()
        if self._events.states.keys() != before.keys() and self._poller:
            self._poller.expect_change()
