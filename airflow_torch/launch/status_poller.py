"""Asks a launcher for its job's status in a thread, since a back end that is away is slow to fail."""

import time
from collections.abc import Callable

from airflow_torch.launch.launcher import JobStatus, Launcher
from airflow_torch.workspace.heartbeat import Heartbeat


class StatusPoller:
    """It asks ever less often while nothing changes: a cluster's controller serves many people.

    :param before: is called before each question
    """

    def __init__(self, launcher: Launcher, before: Callable[[], None]) -> None:
        self.status: JobStatus | None = None
        self.trouble: Exception | None = None  # why the last question got no answer
        self._launcher = launcher
        self._before = before
        self._changed_at = self._due_at = time.monotonic()
        self._heartbeat = Heartbeat(self._ask, launcher.status_seconds[0])
        self._heartbeat.beat_now()

    def expect_change(self) -> None:
        self._changed_at = self._due_at = time.monotonic()

    def close(self) -> None:
        self._heartbeat.stop(timeout=0)

    def _ask(self) -> None:
        if time.monotonic() < self._due_at or (self.status and self.status.state == "ended"):
            return
        try:
            self._before()
            status = self._launcher.status()
        except Exception as error:  # none says that the job has ended
            self.trouble = error
        else:
            if status != self.status:
                self._changed_at = time.monotonic()
            self.status, self.trouble = status, None
        now = time.monotonic()
        self._due_at = now + min((now - self._changed_at) / 10, self._launcher.status_seconds[1])
