"""What the loader costs beyond its rate: time beside a step, time to resume, memory and padding."""

import subprocess
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice, repeat
from statistics import median
from time import perf_counter
from typing import Any

import torch

from airflow_torch.training import Loader
from benchmarks.loader_parts.timing import ROUNDS, interleaved

STEP_SECONDS = 0.0005


class Step:
    """Forward, backward and update of a small network on one thread, on as many rows as take 0.5 ms."""

    def __init__(self) -> None:
        layers = torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU()
        self._model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 1))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01)
        self.rows = 0

    def seconds(self, batches: Iterable[dict[str, torch.Tensor]], rows: int | None = None) -> float:
        """For each step, waiting for its batch included."""
        began, steps, rows = perf_counter(), 0, rows or self.rows
        for batch in batches:
            guess = self._model(batch["x"][:rows]).squeeze(1)
            torch.nn.functional.mse_loss(guess, batch["y"][:rows]).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            steps += 1
        return (perf_counter() - began) / steps

    def calibrate(self, batch: dict[str, torch.Tensor]) -> None:
        def miss(rows: int) -> float:
            return abs(median(self.seconds(repeat(batch, 20), rows) for _ in range(5)) - STEP_SECONDS)

        self.rows = min(range(64, len(batch["y"]) + 1, 64), key=miss)


def beside_a_step(packed: str, batch_size: int) -> dict[str, float]:
    """Seconds for each step of an epoch of the table, with the loader and with one batch over and over."""
    threads, step, loader = torch.get_num_threads(), Step(), Loader(packed, batch_size=batch_size)
    batch = next(iter(Loader(packed, batch_size=batch_size)))
    torch.set_num_threads(1)
    try:
        step.calibrate(batch)
        return interleaved(
            {
                "with": lambda: step.seconds(loader),
                "without": lambda: step.seconds(repeat(batch, len(loader))),
            }
        )
    finally:
        torch.set_num_threads(threads)


def first_batch(packed: str, batch_size: int) -> dict[str, float]:
    """Seconds from making a loader to its first batch."""
    saver = Loader(packed, batch_size=batch_size)
    deque(islice(saver, len(saver) * 9 // 10), 0)

    def seconds(state: dict[str, Any] | None) -> float:
        began = perf_counter()
        loader = Loader(packed, batch_size=batch_size)
        if state:
            loader.load_state_dict(state)
        next(batches := iter(loader))
        taken = perf_counter() - began
        del batches
        return taken

    return interleaved({"resumed": partial(seconds, saver.state_dict()), "fresh": partial(seconds, None)})


def memory(packed: str, batch_size: int) -> float:
    """Bytes above the imports' at the peak of an epoch, each in a new process."""
    command = [sys.executable, "-m", "benchmarks.loader_parts.memory", packed, str(batch_size)]
    return median(int(subprocess.check_output(command)) for _ in range(ROUNDS))


def padding(packed: str, batch_size: int, bucket_by: str | None) -> float:
    cells = filled = 0
    for batch in Loader(packed, batch_size=batch_size, bucket_by=bucket_by):
        cells += batch["tokens"].numel()
        filled += int(batch["tokens_lengths"].sum())
    return 1 - filled / cells
