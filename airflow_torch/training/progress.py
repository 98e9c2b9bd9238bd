"""The progress line: step, latest metrics, rows a second, waiting for data, and time left."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from airflow_torch.loading.cache import compressor
from airflow_torch.loading.observers import Handout
from airflow_torch.training.console import say
from airflow_torch.training.distributed import DistributedContext

_SECONDS = 10.0
_SECONDS_AT_NEW_EPOCH = 1.0
_MOST_METRICS = 8


class Progress:
    def __init__(
        self, epochs: int | None, metrics: Callable[[], dict[str, float | None]], end: int | None = None
    ) -> None:
        """`end` is the batches in all, for a training that may stop within an epoch."""
        self._end = end
        self._epochs = epochs
        self._metrics = metrics
        self._last: Handout | None = None
        self._began = self._shown_at = self._counted_at = 0.0
        self._due = 0.0
        self._batches = 0
        self._rows = 0
        self._waited = 0.0

    def count(self, handout: Handout) -> None:
        if self._last is None:
            self._began = self._shown_at = time.monotonic() - handout.waited
            self._due = self._began + 2
        elif handout.epoch != self._last.epoch:
            self._due = min(self._due, self._shown_at + _SECONDS_AT_NEW_EPOCH)
        self._batches += 1
        self._rows += handout.global_rows
        self._waited += handout.waited
        self._last, self._counted_at = handout, time.monotonic()

    def show_if_due(self, step: int) -> None:
        if time.monotonic() > self._due:
            self.show(step)

    def show(self, step: int) -> None:
        now = time.monotonic()
        parts = [f"step {step:,}"]
        if self._last:
            parts.append(f"epoch {self._last.epoch + 1}{f'/{self._epochs}' if self._epochs else ''}")
        metrics = list(self._metrics().items())[:_MOST_METRICS]
        parts += [
            f"{name} {'not finite' if value is None else format(value, '.4g')}" for name, value in metrics
        ]
        if self._last:
            parts += self._pace(self._last, now - self._began)
        if compressor.outcome:
            parts.append(f"cache: {compressor.outcome}")
        say(" | ".join(parts))
        self._shown_at, self._due = now, now + _SECONDS

    def _pace(self, last: Handout, seconds: float) -> list[str]:
        left = timedelta(seconds=round(self._batches_left(last) * seconds / self._batches))
        return [
            f"{self._rows / seconds:,.0f} rows/s",
            f"data wait {self._waited / seconds:.0%}",
            f"{left} left{'' if self._epochs else ' in epoch'}",
        ]

    def _batches_left(self, last: Handout) -> int:
        if self._end:
            return max(self._end - last.epoch * last.steps - last.step, 0)
        return last.steps - last.step + max((self._epochs or 0) - last.epoch - 1, 0) * last.steps

    def gauges(self, step: int, world: DistributedContext) -> dict[str, Any]:
        """For the task's tab; see `Pulse`."""
        phases = {"phases": {phase: round(seconds, 2) for phase, seconds in world.clock.seconds.items()}}
        return phases if world.rank else {**phases, "progress": {"step": step, **self._standing()}}

    def _standing(self) -> dict[str, float | None]:
        if (last := self._last) is None:
            return {}
        seconds, left = max(self._counted_at - self._began, 1e-3), self._batches_left(last)
        return {
            "epoch": last.epoch + 1,
            "epochs": self._epochs,
            "fraction": round(1 - left / (self._end or last.steps * (self._epochs or 1)), 4),
            "seconds_left": round(left * seconds / self._batches),
            "rows_per_second": round(self._rows / seconds, 1),
        }

    def totals(self) -> dict[str, float]:
        seconds = time.monotonic() - self._began
        pace = {"rows_per_second": round(self._rows / seconds, 1)}
        return pace | compressor.outcome.stats() if compressor.outcome else pace
