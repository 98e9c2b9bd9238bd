"""One pass over a rank's plan. Ahead of the loop, one thread fills windows and others gather batches."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, repeat
from typing import TypeVar

import numpy as np

from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.devices import Batch
from airflow_torch.loading.plan import RankPlan
from airflow_torch.loading.windows import Filled, Held, Streamed

# Batches are gathered and handed over several at a time: each hand-over fights the loop for the GIL.
BUNDLE_BYTES = 2 << 20

_BUNDLES_AHEAD = 3
_GATHERERS = 2
_THREAD_NAME = "airflow-torch-prefetch"
_Result = TypeVar("_Result")
_Step = tuple[Batch, int, int]  # a batch, its rows, and the rows on all ranks


class Feed:
    def __init__(
        self, windows: Streamed | Held, plan: RankPlan, prefetch: int, dtypes: dict[str, np.dtype]
    ) -> None:
        """`dtypes` has the columns that are cast as they are gathered."""
        self._windows = windows
        self._dtypes = dtypes
        self._filler = ThreadPoolExecutor(1, _THREAD_NAME) if prefetch else None
        self._gatherers = ThreadPoolExecutor(_GATHERERS, _THREAD_NAME) if prefetch else None
        self._windows_ahead = -(-min(prefetch, plan.steps_left) // plan.window_steps)
        self.batches = self._steps()

    def close(self, *, ended: bool) -> None:
        """Release the threads and the files, and the buffers unless the pass ran to its end."""
        self._windows.source.stopped = True
        self.batches.close()
        # The garbage collector may close an abandoned pass from one of these very threads.
        wait = not threading.current_thread().name.startswith(_THREAD_NAME)
        for pool in filter(None, (self._gatherers, self._filler)):
            pool.shutdown(wait=wait, cancel_futures=True)
        self._windows.source.close()
        if ended:
            self._windows.ended()

    def _steps(self) -> Generator[_Step]:
        fills = repeat(self._windows.fill)
        for window in _in_order(fills, self._filler, self._windows_ahead):
            if window is None:
                return
            for bundle in _in_order(self._gathers(window), self._gatherers, _BUNDLES_AHEAD):
                yield from bundle
            self._windows.release(window.buffer)

    def _gathers(self, window: Filled) -> Iterator[Callable[[], list[_Step]]]:
        for table, global_rows in window.runs:
            together = max(1, BUNDLE_BYTES // (table.shape[1] * window.buffer.row_bytes))
            for first in range(0, len(table), together):
                yield partial(self._gather, window.buffer, table[first : first + together], global_rows)

    def _gather(self, buffer: WindowBuffer, positions: np.ndarray, global_rows: int) -> list[_Step]:
        return [(batch, positions.shape[1], global_rows) for batch in buffer.gather(positions, self._dtypes)]


def _in_order(
    calls: Iterator[Callable[[], _Result]], pool: ThreadPoolExecutor | None, ahead: int
) -> Iterator[_Result]:
    """The calls' results. While one is in use, the pool works on the next `ahead`."""
    if pool is None:
        yield from (call() for call in calls)
        return
    queue = deque(map(pool.submit, islice(calls, ahead + 1)))
    while queue:
        yield queue.popleft().result()
        queue.extend(map(pool.submit, islice(calls, 1)))
