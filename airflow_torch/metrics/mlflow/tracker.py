"""Sends a training to MLflow from a thread, so that no server holds up its job or whoever follows that.

What cannot be sent as the task ends is copied out of cleanup's reach. The next task that has the same
connection and workspace sends it.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from threading import Event
from typing import Any

from airflow_torch.errors import AirflowTorchError
from airflow_torch.metrics.mlflow.record import Ending, RunRecord
from airflow_torch.metrics.mlflow.sender import RunSender
from airflow_torch.metrics.mlflow.server import Server
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.layout import HISTORY_NAME, MLFLOW_NAME, MLFLOW_UNSENT
from airflow_torch.workspace.runs import workspace_of

_BEAT_SECONDS = 2.0
_REMOTE_BEAT_SECONDS = 10.0  # each lists a few folders
_COMPLAINT_SECONDS = 300
# How long an ending task waits: for a silent server, and in all.
_SILENCE_SECONDS = 10
_END_SECONDS = 300
_KILLED_SECONDS = 2  # Airflow sends SIGKILL after 5


class _GivenUpError(Exception):
    pass


class Tracker:
    def __init__(self, server: Server, record: RunRecord, run_folder: Location, log: Any) -> None:
        self._server = server
        self._record = record
        self._run_folder = run_folder
        self._log = log
        self._unsent = _unsent_folder(server, run_folder) / record.key
        self._sender = RunSender(server, record, run_folder, self._note_progress)
        self._ending: Ending | None = None
        self._has_begun = self._has_sent_end = self._is_given_up = self._has_caught_up = False
        self._is_done = Event()
        self._heard_at = time.monotonic()
        self._complained_at: float | None = None
        self._shown_run: str | None = None
        seconds = _BEAT_SECONDS if run_folder.is_local else _REMOTE_BEAT_SECONDS
        self._heartbeat = Heartbeat(self._beat, seconds, last_beat=self._last_beat)
        self._heartbeat.beat_now()

    def leave(self) -> None:
        """Another task or trigger goes on with the run."""
        self._is_given_up = True
        self._heartbeat.stop(timeout=0)

    def end(self, ending: Ending, is_killed: Callable[[], bool]) -> str | None:
        """Returns the run's id, if the server has been reached. It never raises."""
        self._ending, began = ending, time.monotonic()
        self._heard_at = began
        self._heartbeat.stop(timeout=0)
        while not self._is_done.wait(0.05):
            now, most = time.monotonic(), _KILLED_SECONDS if is_killed() else _END_SECONDS
            if now - self._heard_at > _SILENCE_SECONDS or now - began > most:
                break
        self._is_given_up = True
        if not self._has_sent_end:
            self._keep_for_later(ending)
        return self._sender.run_id

    def _beat(self) -> None:
        if not self._has_begun:
            _remove(self._unsent)  # an earlier try's, which this one makes up for
            self._has_begun = True
        if self._attempt(self._sender.send):
            self._catch_up()

    def _last_beat(self) -> None:
        try:
            if self._ending and self._attempt(lambda: self._sender.send(self._ending)):
                self._has_sent_end = True
                self._note_progress()  # or the task may be writing its copy just now
                _remove(self._unsent)
                self._catch_up()
        finally:
            self._is_done.set()

    def _catch_up(self) -> None:
        if not self._has_caught_up:
            self._has_caught_up = True
            send_unsent(self._server, self._run_folder, self._log, self._note_progress)

    def _attempt(self, send: Callable[[], None]) -> bool:
        try:
            send()
        except _GivenUpError:
            return False
        except Exception as error:  # training matters more than its curve
            if self._complained_at is None or time.monotonic() - self._complained_at > _COMPLAINT_SECONDS:
                self._complained_at = time.monotonic()
                self._log.warning("MLflow gets the metrics later, and the task goes on. %s", error)
            return False
        if self._complained_at is not None or self._shown_run != self._sender.run_id:
            self._complained_at, self._shown_run = None, self._sender.run_id
            self._log.info("Sending metrics to the MLflow run %s", self._sender.run_url)
        return True

    def _note_progress(self) -> None:
        self._heard_at = time.monotonic()
        if self._is_given_up:
            raise _GivenUpError

    def _keep_for_later(self, ending: Ending) -> None:
        try:
            with stop_retrying_when(lambda: ending.status != "FINISHED"):
                for fit, rows in RunSender(self._server, self._record, self._run_folder).rows_to_send(ending):
                    file = self._unsent / f"{fit}/{HISTORY_NAME}".lstrip("/")
                    with file.atomic_write(durable=True) as draft, draft.open("w") as stream:
                        stream.writelines(f"{json.dumps(row)}\n" for row in rows)
                replace(self._record, ending=replace(ending, is_last=True)).write(self._unsent)
        except Exception as error:
            self._log.warning("MLflow lacks the end of this run, and that cannot be kept: %s", error)
        else:
            self._log.warning(
                "MLflow lacks the end of this run. It waits in %s for the next task with mlflow_conn_id=%r.",
                *(self._unsent, self._server.conn_id),
            )


def send_unsent(server: Server, run_folder: Location, log: Any, on_progress: Callable[[], None]) -> None:
    """What ended tasks have left in that run's workspace. One that cannot be sent stays."""
    with suppress(_GivenUpError):
        for folder in _unsent_folder(server, run_folder).children():
            try:
                if record := RunRecord.read(folder):
                    RunSender(server, record, folder, on_progress).send(record.ending)
                    _remove(folder)
                    log.info("Sent MLflow what it had missed of the run %s.", record.name)
            except (AirflowTorchError, OSError, ValueError) as error:
                log.warning("%s still waits for MLflow. %s", folder, error)


def _remove(folder: Location) -> None:
    """The record first, so that no task which sends it too takes a part of it for the whole."""
    (folder / MLFLOW_NAME).remove()
    folder.remove()


def _unsent_folder(server: Server, run_folder: Location) -> Location:
    return workspace_of(run_folder) / MLFLOW_UNSENT / digest(server.conn_id)
