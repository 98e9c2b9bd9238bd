"""What the training library tells the rank's reporter.

Unchanged scripts load this too, perhaps under an older Python.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Outside the operator, no reporter takes them.
_MAX_UPDATES = 100


class RankStatus:
    """`read_stats` is called from another thread, a few times a second.

    It may give "phases", this rank's seconds in data, compute, exchange and checkpoint; "steady", from
    `SteadyPace`; and on rank 0 "progress", with any of step, epoch, epochs, fraction, seconds_left,
    rows_per_second, tokens_per_second, strategy and parent. Without epochs, the fraction and the time are
    those of the epoch.
    """

    def __init__(self) -> None:
        self.progress_count = 0  # moves whenever the rank gets something done
        self.uses_training_library = False
        self.has_loaded_start_from = False
        self.result: dict[str, Any] | None = None
        self.active_slow_io: list[None] = []  # a list, since threads can append and pop safely
        self.read_stats: Callable[[], dict[str, Any]] = dict
        self.updates: deque[dict[str, Any]] = deque(maxlen=_MAX_UPDATES)

    def send_update(self, kind: str, **fields: Any) -> None:
        """For the task's tab. Unlike the stats, which are sampled, each one arrives, and in order."""
        self.updates.append({"kind": kind, "time": round(time.time()), **fields})

    @contextmanager
    def slow_io(self) -> Iterator[None]:
        """A slow save or load is no hang. The block must not wait for another rank, or it would hide one."""
        self.active_slow_io.append(None)
        try:
            yield
        finally:
            self.active_slow_io.pop()
            self.progress_count += 1


rank_status = RankStatus()
