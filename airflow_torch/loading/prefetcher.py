"""The batches of one pass over a rank's plan. One thread fills windows, and others gather batches."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import repeat

import numpy as np

from airflow_torch.datasets.prefetch import Prefetcher
from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.devices import Batch, Gatherer
from airflow_torch.loading.plan import RankPlan
from airflow_torch.loading.windows import FilledWindow, InMemoryWindows, StreamedWindows

# Batches are gathered several at a time, since each result of a thread competes with the loop for the GIL.
_GATHER_BYTES = 2 << 20
_GATHER_BATCHES = 1024  # on a GPU each tensor is padded, which in tiny batches would add up

_GATHER_DEPTH = 3
_GATHERERS = 2
_THREAD_NAME = "airflow-torch-prefetch"
_Step = tuple[Batch, int, int]  # a batch, its rows, and the rows on all ranks


class BatchPrefetcher:
    def __init__(
        self,
        windows: StreamedWindows | InMemoryWindows,
        plan: RankPlan,
        prefetch: int,
        gatherer: Gatherer,
    ) -> None:
        self._windows = windows
        self._gatherer = gatherer
        self._filler = Prefetcher(1 if prefetch else 0, _THREAD_NAME)
        self._gatherers = Prefetcher(_GATHERERS if prefetch else 0, _THREAD_NAME)
        self._window_depth = -(-min(prefetch, plan.steps_left) // plan.window_steps)
        self.batches = self._steps()

    def close(self, *, finished: bool) -> None:
        """Release the threads and the files, and the buffers unless the pass ran to its end."""
        self._windows.source.stopped = True
        self.batches.close()
        self._gatherers.close()
        self._filler.close()
        self._windows.source.close()
        if finished:
            self._windows.finish()

    def _steps(self) -> Generator[_Step]:
        for window in self._filler.results(repeat(self._windows.fill), self._window_depth):
            if window is None:
                return
            for steps in self._gatherers.results(self._gather_calls(window), _GATHER_DEPTH):
                yield from steps
            self._windows.release(window.buffer)

    def _gather_calls(self, window: FilledWindow) -> Iterator[Callable[[], Iterable[_Step]]]:
        for table, global_rows, *_ in window.groups:
            count = max(1, min(_GATHER_BYTES // (table.shape[1] * window.buffer.row_bytes), _GATHER_BATCHES))
            for first in range(0, len(table), count):
                yield partial(self._gather, window.buffer, table[first : first + count], global_rows)

    def _gather(self, buffer: WindowBuffer, positions: np.ndarray, global_rows: int) -> Iterable[_Step]:
        return zip(self._gatherer.gather(buffer, positions), repeat(positions.shape[1]), repeat(global_rows))
