"""A heartbeat: a thread that keeps rewriting something in the workspace, to show that its process lives."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from airflow_torch.storage.retries import stop_retrying_when


class Heartbeat:
    """Calls `beat` every `seconds`. A beat that fails is dropped, since the next may get through.

    :param last_beat: is called once the heartbeat is stopped, after every other beat
    """

    def __init__(
        self, beat: Callable[[], None], seconds: float, *, last_beat: Callable[[], None] | None = None
    ) -> None:
        self._beat = beat
        self._last_beat = last_beat
        self._seconds = seconds
        self._is_stopped = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="airflow-torch-heartbeat", daemon=True)
        self._thread.start()

    def beat_now(self) -> None:
        """Does not wait for the beat. Safe in a signal handler."""
        self._wakeups.put(None)

    def stop(self, timeout: float) -> None:
        """Waits at most that long for a beat that is on its way."""
        self._is_stopped = True
        self._wakeups.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._is_stopped:
            with suppress(Empty):
                self._wakeups.get(timeout=self._seconds)
            if not self._is_stopped:
                self._call(self._beat)
        if self._last_beat:
            self._call(self._last_beat)

    def _call(self, beat: Callable[[], None]) -> None:
        with suppress(Exception), stop_retrying_when(lambda: self._is_stopped):
            beat()
