"""One pass over a rank's plan: fills windows, ahead of the loop if asked, and gathers batches from them."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.plan import RankPlan, Window
from airflow_torch.loading.source import LaneSource
from airflow_torch.loading.split import Split

_Filled = tuple[Window, WindowBuffer]


class Feed:
    """The thread hands over whole windows: a hand-over for each batch would fight the loop for the GIL."""

    def __init__(self, split: Split, fields: list[pa.Field], plan: RankPlan, prefetch: int) -> None:
        self._source = LaneSource(split, [field.name for field in fields], plan.pieces(), ahead=prefetch > 0)
        self._windows = plan.windows()
        self._fields = fields
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._windows_ahead = -(-min(prefetch, plan.steps_left) // plan.window_steps)
        self._pool = ThreadPoolExecutor(1, "airflow-torch-prefetch") if prefetch else None
        self._filler: int | None = None
        self.batches = self._gather()

    def close(self) -> None:
        """Release the thread, the files and the buffers."""
        self._source.stopped = True
        self.batches.close()
        if self._pool:
            # The garbage collector may close an abandoned pass from that very thread.
            self._pool.shutdown(wait=self._filler != threading.get_ident(), cancel_futures=True)
        self._source.close()

    def _gather(self) -> Generator[tuple[dict[str, np.ndarray], int, int]]:
        """Each step's batch, its rows, and the rows on all ranks."""
        for window, buffer in self._fill_ahead(self._pool) if self._pool else self._fill_in_turn():
            for positions, global_rows in zip(window.batches, window.global_rows, strict=True):
                yield buffer.gather(positions), len(positions), global_rows

    def _fill_in_turn(self) -> Iterator[_Filled]:
        buffer = WindowBuffer(self._fields, self._shapes)
        while filled := self._fill(buffer):
            yield filled

    def _fill_ahead(self, pool: ThreadPoolExecutor) -> Iterator[_Filled]:
        buffers = (WindowBuffer(self._fields, self._shapes) for _ in range(self._windows_ahead + 1))
        queue = deque(pool.submit(self._fill, buffer) for buffer in buffers)
        while filled := queue.popleft().result():
            yield filled
            queue.append(pool.submit(self._fill, filled[1]))

    def _fill(self, buffer: WindowBuffer) -> _Filled | None:
        self._filler = threading.get_ident() if self._pool else None
        window = next(self._windows, None)
        if window is None:
            return None
        tables = (
            table for lane, rows in enumerate(window.lane_rows) for table in self._source.take(lane, rows)
        )
        buffer.fill(tables, sum(window.lane_rows))
        return window, buffer
