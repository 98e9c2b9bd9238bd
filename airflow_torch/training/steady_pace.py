"""A rank's time once training has settled, by which the tab judges what holds it back."""

from collections import deque
from statistics import median
from typing import Any

from airflow_torch.training.phase_timer import Phase, PhaseTimer

# Imports, compilation and the first reads fall into these.
_WARM_UP_SECONDS, _WARM_UP_STEPS = 2.0, 3
_RECENT_STEPS = 500


class SteadyPace:
    """From the end of the warm-up to the latest step, so neither the start nor the saving of the model."""

    def __init__(self, timer: PhaseTimer) -> None:
        self._timer = timer
        self._steps = 0
        self._first: dict[Phase, float] | None = None
        self._latest: dict[Phase, float] = {}
        self._busy = 0.0
        self._busy_in_steps: deque[float] = deque(maxlen=_RECENT_STEPS)

    def after_step(self) -> None:
        self._latest = seconds = self._timer.seconds
        before, self._busy = self._busy, seconds["data"] + seconds["compute"] + seconds["checkpoint"]
        self._steps += 1
        if self._first is not None:
            self._busy_in_steps.append(self._busy - before)
        elif self._steps >= _WARM_UP_STEPS and self._busy + seconds["exchange"] >= _WARM_UP_SECONDS:
            self._first, self._steps = seconds, 0

    def read(self) -> dict[str, Any] | None:
        """`usual_step` is the median of a step's seconds outside the exchange. Any thread may ask."""
        first, latest, recent = self._first, self._latest, self._busy_in_steps.copy()
        if first is None or not recent:
            return None
        phases = {phase: round(latest[phase] - first[phase], 2) for phase in first}
        return {"phases": phases, "steps": self._steps, "usual_step": round(median(recent), 5)}
