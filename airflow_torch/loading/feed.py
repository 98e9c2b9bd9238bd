"""One pass over a rank's plan: fills windows, ahead of the loop if asked, and gathers batches from them."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.devices import Batch
from airflow_torch.loading.plan import RankPlan, Steps
from airflow_torch.loading.source import LaneSource
from airflow_torch.loading.split import Split

_Filled = tuple[list[Steps], WindowBuffer]


class Feed:
    """The thread hands over whole windows: a hand-over for each batch would fight the loop for the GIL."""

    def __init__(
        self, split: Split, fields: list[pa.Field], plan: RankPlan, prefetch: int, spare: list[WindowBuffer]
    ) -> None:
        """`spare` holds the last pass's buffers, and gets this one's: new memory is slow to touch."""
        self._spare = spare
        self._reusable = spare.copy()
        self._buffers: list[WindowBuffer] = []
        spare.clear()
        self._source = LaneSource(split, [field.name for field in fields], plan.pieces(), ahead=prefetch > 0)
        self._plan = plan
        self._windows = plan.windows()
        self._fields = fields
        self._shapes = self._reusable[0].shapes if self._reusable else {}
        self._windows_ahead = -(-min(prefetch, plan.steps_left) // plan.window_steps)
        self._pool = ThreadPoolExecutor(1, "airflow-torch-prefetch") if prefetch else None
        self._filler: int | None = None
        self.batches = self._gather()

    def close(self, *, ended: bool) -> None:
        """Release the thread and the files, and the buffers unless the pass ran to its end."""
        self._source.stopped = True
        self.batches.close()
        if self._pool:
            # The garbage collector may close an abandoned pass from that very thread.
            self._pool.shutdown(wait=self._filler != threading.get_ident(), cancel_futures=True)
        self._source.close()
        if ended:
            self._spare[:] = self._buffers

    def _new_buffer(self) -> WindowBuffer:
        self._buffers.append(
            self._reusable.pop(0) if self._reusable else WindowBuffer(self._fields, self._shapes)
        )
        return self._buffers[-1]

    def _gather(self) -> Generator[tuple[Batch, int, int]]:
        """Each step's batch, its rows, and the rows on all ranks."""
        for runs, buffer in self._fill_ahead(self._pool) if self._pool else self._fill_in_turn():
            for table, global_rows in runs:
                rows = table.shape[1]
                for batch in buffer.gather(table):
                    yield batch, rows, global_rows

    def _fill_in_turn(self) -> Iterator[_Filled]:
        buffer = self._new_buffer()
        while filled := self._fill(buffer):
            yield filled

    def _fill_ahead(self, pool: ThreadPoolExecutor) -> Iterator[_Filled]:
        buffers = (self._new_buffer() for _ in range(self._windows_ahead + 1))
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
        bucket_by = self._plan.bucket_by
        return self._plan.steps(window, None if bucket_by is None else buffer.lengths(bucket_by)), buffer
