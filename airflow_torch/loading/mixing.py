"""How many rows each dataset of a mix gives to each step. Steps are counted through all epochs."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# The roundings repeat after so many steps, in which a dataset's share is true to one row.
PERIOD = 17711
_STRIDE = 10946  # the Fibonacci number before it, so that any few steps are close to the share too


class Share:
    """One dataset's rows in each step: its share of the global batch, rounded up or down."""

    def __init__(self, shares: Sequence[float], dataset: int, global_batch_size: int) -> None:
        edges = np.cumsum([0, *shares])
        low, high = np.rint(edges[dataset : dataset + 2] / edges[-1] * global_batch_size * PERIOD).astype(int)
        offsets = np.arange(PERIOD) * _STRIDE % PERIOD
        sizes = (high + offsets) // PERIOD - (low + offsets) // PERIOD
        self.least, self.most = int(sizes.min()), int(sizes.max())
        self._before = np.concatenate([[0], sizes.cumsum()])

    def rows_before(self, step: np.ndarray | int) -> np.ndarray:
        return step // PERIOD * self._before[-1] + self._before[step % PERIOD]

    def passes(self, rows: int, start: int, stop: int) -> Iterator["MixedPass"]:
        """Those over a dataset of so many rows that give to the steps from `start` up to `stop`."""
        first, last = self.rows_before(np.array([start, stop])).tolist()
        for number in range(first // rows, -(-last // rows)) if first < last else ():
            begins = self._first_step_with(number * rows + 1)
            ends = self._first_step_with((number + 1) * rows) + 1
            yield MixedPass(self, number, rows, begins, ends - begins)

    def _first_step_with(self, rows: int) -> int:
        periods, rest = divmod(rows - 1, int(self._before[-1]))
        return periods * PERIOD + bisect_left(self._before, rest + 1) - 1


@dataclass(frozen=True)
class MixedPass:
    """Stands in for a `Schedule`. Its first and last steps may have rows of other passes too."""

    share: Share
    number: int
    rows: int
    first_step: int
    steps: int

    def sizes_between(self, start: int, stop: int) -> np.ndarray:
        return np.diff(self._rows_before(np.arange(start, stop + 1)))

    def groups_between(self, start: int, stop: int) -> list[tuple[int, int]]:
        """As (steps, rows in each of them), in no order."""
        if stop - start < 3:
            return [(1, size) for size in self.sizes_between(start, stop).tolist()]
        head, middle, tail = np.diff(self._rows_before(np.array([start, start + 1, stop - 1, stop]))).tolist()
        steps, least = stop - start - 2, self.share.least
        larger = middle - steps * least
        return [(1, head), (steps - larger, least), (larger, least + 1), (1, tail)]

    def _rows_before(self, steps: np.ndarray) -> np.ndarray:
        return (self.share.rows_before(self.first_step + steps) - self.number * self.rows).clip(0, self.rows)
