"""What the training library tells the rank's reporter.

Unchanged scripts load this too, perhaps under an older Python.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Outside the operator, no reporter takes them.
_MOST_BULLETINS = 100


class RankStatus:
    """`gauges` is called from another thread, a few times a second.

    It may give "phases", this rank's seconds in data, compute, exchange and checkpoint; and on rank 0
    "progress", with any of step, epoch, epochs, fraction, seconds_left and rows_per_second. Without
    epochs, the fraction and the time are those of the epoch.
    """

    def __init__(self) -> None:
        self.beats = 0  # moves whenever the rank gets something done
        self.uses_library = False
        self.has_loaded_start_from = False
        self.result: dict[str, Any] | None = None
        self.saves: list[None] = []  # one for each save in progress; threads can append and pop safely
        self.gauges: Callable[[], dict[str, Any]] = dict
        self.bulletins: deque[dict[str, Any]] = deque(maxlen=_MOST_BULLETINS)

    def post(self, kind: str, **fields: Any) -> None:
        """For the task's tab. Unlike a gauge, each one arrives, and in order."""
        self.bulletins.append({"kind": kind, **fields})

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A slow save is no hang. The block must not wait for another rank, or it would hide one."""
        self.saves.append(None)
        try:
            yield
        finally:
            self.saves.pop()
            self.beats += 1


rank_status = RankStatus()
