"""The metric history: each step once, however many times training was resumed.

Rank 0 appends parts, which are named for their leg (one life of the ranks) and the step that it began at.
`metrics.jsonl` is made from them, leaving out what a later leg went through again.
"""

import json
import math
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch

from airflow_torch.contracts.job import METRIC_PARTS
from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location
from airflow_torch.training.console import warn

FORMAT_VERSION = 1
HISTORY_NAME = "metrics.jsonl"
MOST_METRICS = 1000
_FLUSH_SECONDS = 30.0

_Row = tuple[int, float, dict[str, Any]]  # step, time, values


class Metrics:
    def __init__(self, folder: Location | None, attempt: int, background: Executor) -> None:
        self._folder = folder
        self._background = background
        self._leg = f"{attempt:06d}-{time.time_ns()}"
        self._first_step = 0
        self._parts = 0
        self._rows: list[_Row] = []
        self._latest: dict[str, Any] = {}
        self._step = 0
        self._of_step: dict[str, Any] = {}
        self._flush_at = time.time() + _FLUSH_SECONDS

    def resume(self, step: int, latest: dict[str, Any]) -> None:
        self._first_step, self._latest, self._rows = step, latest, []

    def record(self, step: int, values: dict[str, Any]) -> None:
        now = time.time()
        held = {name: value if type(value) is float else _hold(name, value) for name, value in values.items()}
        self._rows.append((step, now, held))
        self._latest.update(held)
        self._step, self._of_step = step, self._of_step | held if step == self._step else held
        if len(self._latest) > MOST_METRICS:
            raise ConfigurationError(
                f"A run may log {MOST_METRICS} metrics. Keep steps and epochs out of their names."
            )
        if now > self._flush_at:
            self.flush()

    def latest(self) -> dict[str, float | None]:
        return {name: _plain(value) for name, value in self._latest.items()}

    def value_at(self, step: int, name: str) -> float | None:
        """None unless the metric was logged at this very step."""
        return _plain(self._of_step[name]) if step == self._step and name in self._of_step else None

    def flush(self) -> None:
        rows, self._rows, self._flush_at = self._rows, [], time.time() + _FLUSH_SECONDS
        if self._folder and (rows or not self._parts):
            name = f"{self._leg}-{self._first_step}-{self._parts:08d}.jsonl"
            self._background.submit(_write_part, self._folder / METRIC_PARTS / name, rows)
            self._parts += 1

    def close(self) -> None:
        if self._folder and self._latest:
            self.flush()
            self._background.submit(_write_history, self._folder)


def _hold(name: str, value: Any) -> Any:
    """A number, or a tensor to be read later, so that logging does not wait for the GPU."""
    try:
        if isinstance(value, torch.Tensor):
            return value.item() if value.is_cpu else value.detach().reshape(()).clone()
        return value if type(value) is int else float(value)
    except (TypeError, ValueError, RuntimeError):
        found = f"a tensor of shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise ConfigurationError(
            f"run.log takes single numbers, and {name} is {found}. Reduce it first."
        ) from None


def _plain(value: Any) -> float | None:
    number = value.item() if isinstance(value, torch.Tensor) else value
    return number if math.isfinite(number) else None


def _line(step: int, moment: float, values: dict[str, Any]) -> str:
    return json.dumps({"version": FORMAT_VERSION, "step": step, "time": moment, "metrics": values}) + "\n"


def _write_part(file: Location, rows: list[_Row]) -> None:
    try:
        lines = (_line(s, round(t, 3), {name: _plain(v) for name, v in held.items()}) for s, t, held in rows)
        file.write_bytes("".join(lines).encode(), durable=False)
    except Exception as error:  # training matters more than its curve
        warn(f"Cannot store the metrics of {len(rows)} steps: {error}")


def _write_history(folder: Location) -> None:
    try:
        with (folder / HISTORY_NAME).staged() as draft, draft.open("w") as stream:
            for step, group in groupby(_surviving_rows(folder), key=itemgetter("step")):
                rows = list(group)
                values = {name: value for row in rows for name, value in row["metrics"].items()}
                stream.write(_line(step, rows[-1]["time"], values))
    except Exception as error:
        warn(f"Cannot store the metric history: {error}")


def _surviving_rows(folder: Location) -> Iterator[dict[str, Any]]:
    parts = [part for part in (folder / METRIC_PARTS).children() if part.name.endswith(".jsonl")]
    legs = [(int(leg[2]), list(files)) for leg, files in groupby(parts, lambda p: p.name.split("-")[:3])]
    for index, (_, files) in enumerate(legs):
        last_step = min((first_step for first_step, _ in legs[index + 1 :]), default=math.inf)
        for file in files:
            rows = map(json.loads, file.read_bytes().splitlines())
            yield from (row for row in rows if row["step"] <= last_step)
