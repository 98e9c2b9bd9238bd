"""Decides that a node's ranks have stalled. The job hangs when those of every node have."""

from typing import Any

DEFAULT_TIMEOUT = 1800.0
# For torchrun to start the ranks, and for one save.
_START_SECONDS = 900.0
_SAVE_SECONDS = 3600.0
# A longer gap between two looks means that the agent was paused too, as when Slurm suspends a job.
_LONGEST_TICK_SECONDS = 5.0


class StallDetector:
    def __init__(self, timeout: float | None, now: float) -> None:
        """0 turns it off. None is the default for scripts that use the library, and off for others."""
        self._timeout = timeout
        self._looked_at = now
        self._idle_seconds = 0.0
        self._ranks: list[dict[str, Any]] = []
        self._uses_training_library = False

    @property
    def timeout(self) -> float:
        if self._timeout is None:
            return DEFAULT_TIMEOUT if self._uses_training_library else 0
        return self._timeout

    def on_rank_status(self, ranks: list[dict[str, Any]], now: float) -> None:
        self._idle_seconds += min(now - self._looked_at, _LONGEST_TICK_SECONDS)
        self._looked_at = now
        if self._ranks != ranks:
            self._ranks, self._idle_seconds = ranks, 0
        self._uses_training_library |= any(rank["uses_training_library"] for rank in ranks)

    def on_output(self) -> None:
        if not self._uses_training_library:
            self._idle_seconds = 0

    @property
    def is_stalled(self) -> bool:
        limit = self.timeout
        if not self._ranks:
            limit = max(limit, _START_SECONDS)
        elif any(rank["slow_io"] for rank in self._ranks):  # it saves or loads a checkpoint
            limit += _SAVE_SECONDS
        return self.timeout > 0 and self._idle_seconds > limit
