"""What the training library tells the launcher's watcher, inside one rank.

Unchanged scripts load this too, perhaps under an older Python.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Pulse:
    def __init__(self) -> None:
        self.beats = 0  # moves whenever the rank gets something done
        self.uses_library = False
        self.result: dict[str, Any] | None = None
        self.saves: list[None] = []  # one for each save in progress; threads can append and pop safely

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A slow save is no hang. The block must not wait for another rank, or it would hide one."""
        self.saves.append(None)
        try:
            yield
        finally:
            self.saves.pop()
            self.beats += 1


pulse = Pulse()
