"""The progress line: step, latest metrics, rows a second, waiting for data, and time left."""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import islice
from typing import Any

from airflow_torch.loading.cache import compressor
from airflow_torch.loading.protocol import BatchInfo
from airflow_torch.training.console import info
from airflow_torch.training.host_copy import HostCopy
from airflow_torch.training.phase_timer import PhaseTimer

_SECONDS = 10.0
_SECONDS_AT_NEW_EPOCH = 1.0
_MAX_METRICS_SHOWN = 8


class ProgressTracker:
    def __init__(
        self, epochs: int | None, metrics: Callable[[], dict[str, Any]], timer: PhaseTimer | None = None
    ) -> None:
        self.set_length(epochs)
        self._metrics = metrics
        self._timer = timer
        self._last: BatchInfo | None = None
        self._began = self._shown_at = self._counted_at = 0.0
        self._due = 0.0
        self._batches = 0
        self._rows = 0
        self._tokens = 0.0  # of all ranks, if their rows are as long as this rank's
        self._waited = 0.0
        self._line: tuple[HostCopy, Callable[[], str]] | None = None  # one that awaits its metrics

    def set_length(self, epochs: int | None, batches: int | None = None) -> None:
        """Of the whole training, as far as it is known. With `batches`, it may end within an epoch."""
        self._epochs, self._total_batches = epochs, batches

    def count(self, batch: BatchInfo) -> None:
        if self._last is None:
            self._began = self._shown_at = time.monotonic() - batch.wait_seconds
            self._due = self._began + 2
        elif batch.epoch != self._last.epoch:
            self._due = min(self._due, self._shown_at + _SECONDS_AT_NEW_EPOCH)
        self._batches += 1
        self._rows += batch.global_rows
        self._tokens += batch.tokens and batch.tokens * batch.global_rows / batch.rows
        self._waited += batch.wait_seconds
        self._last, self._counted_at = batch, time.monotonic()

    def show_if_due(self, step: int) -> None:
        """A line appears at the first call after its metrics have come from the GPU."""
        if not self._line and time.monotonic() > self._due:
            self._line = self._start_line(step)
        if self._line and self._line[0].has_arrived:
            info(self._line[1]())
            self._line = None

    def show(self, step: int) -> None:
        self._line = None
        info(self._start_line(step)[1]())

    def _start_line(self, step: int) -> tuple[HostCopy, Callable[[], str]]:
        now = time.monotonic()
        place, pace = [f"step {step:,}"], []
        if self._last:
            place.append(f"epoch {self._last.epoch + 1}{f'/{self._epochs}' if self._epochs else ''}")
            pace = self._pace(self._last, now - self._began)
        if compressor.compression_stats:
            pace.append(f"cache: {compressor.compression_stats}")
        metrics = dict(islice(self._metrics().items(), _MAX_METRICS_SHOWN))
        copy = HostCopy(metrics.values())
        self._shown_at, self._due = now, now + _SECONDS
        return copy, lambda: " | ".join([*place, *map(_describe, metrics, copy.numbers()), *pace])

    def _pace(self, last: BatchInfo, seconds: float) -> list[str]:
        left = timedelta(seconds=round(self._batches_left(last) * seconds / self._batches))
        waited = max(self._waited + (self._timer.device_lag("data") if self._timer else 0), 0)
        return [
            f"{self._rows / seconds:,.0f} rows/s",
            *([f"{self._tokens / seconds:,.0f} tokens/s"] if self._tokens else []),
            f"data wait {waited / seconds:.0%}",
            f"{left} left{'' if self._epochs else ' in epoch'}",
        ]

    def _batches_left(self, last: BatchInfo) -> int:
        if self._total_batches:
            return max(self._total_batches - last.epoch * last.steps - last.step, 0)
        return last.steps - last.step + max((self._epochs or 0) - last.epoch - 1, 0) * last.steps

    def position(self) -> dict[str, float | None]:
        """For the task's tab; see `RankStatus`."""
        if (last := self._last) is None:
            return {}
        seconds, left = max(self._counted_at - self._began, 1e-3), self._batches_left(last)
        return {
            "epoch": last.epoch + 1,
            "epochs": self._epochs,
            "fraction": round(1 - left / (self._total_batches or last.steps * (self._epochs or 1)), 4),
            "seconds_left": round(left * seconds / self._batches),
            **self._rates(seconds),
        }

    def _rates(self, seconds: float) -> dict[str, float]:
        tokens = {"tokens_per_second": round(self._tokens / seconds, 1)} if self._tokens else {}
        return {"rows_per_second": round(self._rows / seconds, 1), **tokens}

    def totals(self) -> dict[str, float]:
        pace = self._rates(time.monotonic() - self._began)
        return pace | compressor.compression_stats.stats() if compressor.compression_stats else pace


def _describe(name: str, value: float | None) -> str:
    return f"{name} {value:.4g}" if value is not None and math.isfinite(value) else f"{name} not finite"
