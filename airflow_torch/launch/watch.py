"""Shows in the workspace that a job is watched: to its agents, to cleanup, and to the next watcher."""

from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.task import JobWatcher
from airflow_torch.node.control import Watcher
from airflow_torch.node.events import Offset
from airflow_torch.storage.location import Location
from airflow_torch.workspace import usage_marks
from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.usage import JobMarks

_BEAT_SECONDS = 2.0


class Watch:
    """The job of a local launcher needs none of it: that ends with the process that is its parent."""

    def __init__(self, record: JobRecord, try_folder: Location, watcher: JobWatcher) -> None:
        self.try_folder = try_folder
        self.marks = JobMarks(record.marks, watcher.credentials() if record.marks else {})
        self.offsets: list[Offset] = [(0, 0)] * record.nnodes  # of the events that are in the log
        self._watcher = watcher
        self._heartbeats: list[Heartbeat] = []
        if record.orphan_timeout is None:
            return
        if last := Watcher.read(try_folder):
            self.offsets = [(segment, count) for segment, count in last.offsets]
        self._last_offsets = self.offsets
        self._write(self.offsets)
        self.marks.write()
        self._heartbeats = [
            Heartbeat(self._beat, _BEAT_SECONDS, last_beat=lambda: self._write(self.offsets)),
            Heartbeat(self.marks.write, usage_marks.BEAT_SECONDS),
        ]

    def is_taken_over(self) -> bool:
        """Whether a later try of the task has attached to the job."""
        last = Watcher.read(self.try_folder)
        return last is not None and last.try_number > self._watcher.try_number

    def close(self) -> None:
        for heartbeat in self._heartbeats:
            heartbeat.stop(timeout=2)
        self._heartbeats = []

    def _beat(self) -> None:
        """A beat late, since a kill loses the lines on their way to Airflow. A few may then come twice."""
        earlier, self._last_offsets = self._last_offsets, self.offsets
        self._write(earlier)

    def _write(self, offsets: list[Offset]) -> None:
        watcher = self._watcher
        if watcher.is_alive():
            Watcher(watcher.try_number, watcher.deadline, offsets).write(self.try_folder)
