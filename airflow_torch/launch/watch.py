"""Shows in the workspace that a job is watched: to its agents, to cleanup, and to the next watcher."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.task import JobWatcher
from airflow_torch.node.control import Watcher
from airflow_torch.node.events import Offset
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace import usage_marks
from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.usage import JobMarks

_BEAT_SECONDS = 2.0


class Watch:
    """The job of a local launcher needs none of it: that ends with the process that is its parent."""

    def __init__(self, record: JobRecord, try_folder: Location, watcher: JobWatcher) -> None:
        self.try_folder = try_folder
        self.marks = JobMarks(record.marks, watcher.credentials() if record.marks else {})
        self.offsets: list[Offset] = [(0, 0)] * record.nnodes
        self._watcher = watcher
        self._lock = threading.Lock()
        self._heartbeats: list[Heartbeat] = []
        if record.orphan_timeout is None:
            return
        if last := Watcher.read(try_folder):
            self.offsets = [(segment, count) for segment, count in last.offsets]
        self._write()
        self.marks.write()
        self._heartbeats = [
            Heartbeat(self._write, _BEAT_SECONDS),
            Heartbeat(self.marks.write, usage_marks.BEAT_SECONDS),
        ]

    def advance(self, offsets: Sequence[Offset]) -> None:
        """The events up to these are in the log. Stored at once, so that the next watcher repeats none."""
        if offsets != self.offsets:
            self.offsets = list(offsets)
            with suppress(OSError), stop_retrying_when(lambda: True):
                if self._heartbeats:
                    self._write()

    def is_taken_over(self) -> bool:
        """Whether a later try of the task has attached to the job."""
        last = Watcher.read(self.try_folder)
        return last is not None and last.try_number > self._watcher.try_number

    def close(self) -> None:
        for heartbeat in self._heartbeats:
            heartbeat.stop(timeout=1)
        self._heartbeats = []

    def _write(self) -> None:
        watcher = self._watcher
        with self._lock:
            if watcher.is_alive():
                Watcher(watcher.try_number, watcher.deadline, self.offsets).write(self.try_folder)
