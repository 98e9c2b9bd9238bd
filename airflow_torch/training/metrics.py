"""What `run.log` was given. The loop only notes it down; a thread hands it to the sinks."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from airflow_torch.errors import ConfigurationError
from airflow_torch.metrics.history import HistorySink, metrics_of_step
from airflow_torch.metrics.sink import Records, Sink
from airflow_torch.metrics.tab import TabSink
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.location import Location
from airflow_torch.training.console import warn
from airflow_torch.training.disk_full import explain_disk_full_in_training
from airflow_torch.training.host_copy import HostCopy

MAX_METRICS = 1000
_STORE_SECONDS = 30.0
# The values are sent to the thread often at first, while someone is likely to be watching.
_SEND_SECONDS = (1.0, 10.0)
_MAX_HELD_VALUES = 500_000
_EXACT_INTEGERS = 2**53

_Row = tuple[int, float, dict[str, Any]]  # step, time, values


class MetricsLogger:
    """`folder` is None on the ranks that store nothing."""

    def __init__(self, folder: Location | None, attempt: int, fit: int = 1) -> None:
        self._folder = folder
        self._sinks: list[Sink] = [HistorySink(folder, attempt), TabSink(fit)] if folder else []
        self._thread = ThreadPoolExecutor(1, "airflow-torch-metrics")
        self._rows: list[_Row] = []
        self._has_tensors = False
        self._latest: dict[str, Any] = {}
        self._step = 0
        self._of_step: dict[str, Any] = {}
        self._began = time.time()
        self._send_at, self._store_at = self._began, self._began + _STORE_SECONDS
        if fit > 1:
            self.resume(0, {})  # clears the tab's curves

    def resume(self, step: int, latest: dict[str, Any]) -> None:
        self._call_sinks("resume the metrics", lambda sink: sink.resume(step)).result()
        self._latest, self._rows = latest, []

    def record(self, step: int, values: dict[str, Any]) -> None:
        now, held = time.time(), values.copy()
        for name, value in values.items():
            if type(value) is not float:
                held[name] = self._as_number(name, value)
        self._latest.update(held)
        if len(self._latest) > MAX_METRICS:
            raise ConfigurationError(
                f"A run may log {MAX_METRICS} metrics. Keep steps and epochs out of their names."
            )
        if self._rows and step == self._step:
            self._rows[-1][2].update(held)
            self._of_step.update(held)
        elif held:
            self._rows.append((step, now, held))
            self._step, self._of_step = step, self._of_step | held if step == self._step else held
        if now > self._store_at:
            self.flush()
        elif now > self._send_at or len(self._rows) * len(self._latest) > _MAX_HELD_VALUES:
            self._send_rows()

    def latest(self) -> dict[str, float | None]:
        return {name: _plain(value) for name, value in self._latest.items()}

    def latest_as_logged(self) -> dict[str, Any]:
        """Unlike `latest` it does not wait for the GPU, and so may hold tensors."""
        return self._latest.copy()

    def rewind_to(self, step: int) -> None:
        """The model has the weights of that step again, so what was logged of later ones no longer counts."""
        if self._folder:
            self._send_rows()
            with rank_status.slow_io(), explain_disk_full_in_training("the metrics", self._folder):
                self._thread.submit(self._sinks[0].flush).result()  # the history, which must not fail here
                self._latest, self._of_step = metrics_of_step(self._folder, step), {}

    def value_at(self, step: int, name: str) -> float | None:
        """None unless the metric was logged at this very step."""
        return _plain(self._of_step[name]) if step == self._step and name in self._of_step else None

    def flush(self) -> Future[None]:
        """Once the future is done, all that was logged is stored. It never fails."""
        self._send_rows()
        self._store_at = time.time() + _STORE_SECONDS
        return self._call_sinks("store metrics", lambda sink: sink.flush())

    def close(self) -> None:
        if self._sinks:
            if self._latest:
                self.flush()
            self._call_sinks("store the metric history", lambda sink: sink.close())
        with rank_status.slow_io():
            self._thread.shutdown()
        self._send_at = 0  # so that a late value is warned of

    def _as_number(self, name: str, value: Any) -> Any:
        """A number, or a tensor to be read later, so that logging does not wait for the GPU."""
        try:
            if isinstance(value, torch.Tensor):
                if not value.is_cpu and value.numel() == 1:
                    self._has_tensors = True
                    return value.detach().clone()
                value = value.item()
            return _as_stored(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            found = (
                f"a tensor of shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
            )
            raise ConfigurationError(
                f"run.log takes single numbers, and {name} is {found}. Reduce it first."
            ) from None

    def _send_rows(self) -> None:
        rows, self._rows, now = self._rows, [], time.time()
        soonest, latest = _SEND_SECONDS
        self._send_at = now + min(max(soonest, (now - self._began) / 20), latest)
        names = list(self._latest)
        # Started here, since only the loop's thread has the stream that makes the values.
        copy = HostCopy(one for row in rows for one in row[2].values()) if self._has_tensors else None

        @cache  # made in the thread, once for all sinks
        def records() -> Records:
            steps, times, values = map(list, zip(*rows, strict=True))
            if copy:
                numbers = iter(copy.numbers())
                values = [{name: _as_stored(next(numbers)) for name in row} for row in values]
            return Records(steps, times, values, names)

        if rows:
            self._call_sinks("record metrics", lambda sink: sink.write(records()))

    def _call_sinks(self, doing: str, call: Callable[[Sink], None]) -> Future[None]:
        def call_each() -> None:
            for sink in self._sinks:
                try:
                    call(sink)
                except Exception as error:  # training matters more than its curve
                    warn(f"Cannot {doing}: {error}")

        try:
            return self._thread.submit(call_each)
        except RuntimeError:
            warn(f"Cannot {doing}: the run has ended. Log inside its `with` block.")
            ended: Future[None] = Future()
            ended.set_result(None)
            return ended


def _as_stored(value: Any) -> float:
    return value if type(value) is int and abs(value) < _EXACT_INTEGERS else float(value)


def _plain(value: Any) -> float | None:
    number = value.item() if isinstance(value, torch.Tensor) else value
    return number if number is not None and math.isfinite(number) else None
