"""The two sources of a pass's windows: the dataset, or a rank's few rows, which stay in memory."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from airflow_torch.loading.block_layout import BlockSlice
from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.column_groups import ColumnGroups
from airflow_torch.loading.lane_reader import LaneReader
from airflow_torch.loading.plan import RankPlan, StepGroup, Window
from airflow_torch.loading.split_blocks import SplitBlocks

# Little more than the two windows that streaming holds anyway.
IN_MEMORY_BYTES = 64 << 20


class FilledWindow(NamedTuple):
    groups: list[StepGroup]
    buffer: WindowBuffer


class WindowMemory:
    """What a loader keeps from one pass to the next, as new memory is slow to touch."""

    def __init__(self) -> None:
        self.spare: list[WindowBuffer] = []
        self.finished_ranges: set[range] = set()  # those that a pass has gone through to its end
        self.loaded_ranges: dict[range, WindowBuffer] = {}  # at most one

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WindowMemory, ()


def open_windows(
    split: SplitBlocks, fields: list[pa.Field], plan: RankPlan, memory: WindowMemory, *, prefetch: bool
) -> "StreamedWindows | InMemoryWindows":
    """The rows stay in memory from their second pass on, so that a first batch never waits for them all."""
    row_range = plan.row_range
    fits = row_range is not None and len(row_range) * split.layout.row_bytes <= IN_MEMORY_BYTES
    if row_range in memory.loaded_ranges or (
        fits and row_range in memory.finished_ranges and not memory.loaded_ranges
    ):
        return InMemoryWindows(split, fields, plan, memory, prefetch=prefetch)
    return StreamedWindows(split, fields, plan, memory, prefetch=prefetch)


class StreamedWindows:
    """Reads each window from the dataset into a reused buffer. One thread at a time may call `fill`."""

    def __init__(
        self,
        split: SplitBlocks,
        fields: list[pa.Field],
        plan: RankPlan,
        memory: WindowMemory,
        *,
        prefetch: bool,
    ) -> None:
        self._groups = ColumnGroups(fields)
        self.source = LaneReader(split, self._groups, plan.pieces(), prefetch=prefetch)
        self._plan = plan
        self._windows = plan.windows()
        self._memory = memory
        self._free, memory.spare = deque(memory.spare), []
        self._shapes = self._free[0].shapes if self._free else {}

    def fill(self) -> FilledWindow | None:
        window = next(self._windows, None)
        if window is None:
            return None
        buffer = self._free.popleft() if self._free else WindowBuffer(self._groups, self._shapes)
        tables = (
            table for lane, rows in enumerate(window.lane_rows) for table in self.source.take(lane, rows)
        )
        buffer.fill(tables, sum(window.lane_rows))
        by = self._plan.bucket_by
        return FilledWindow(self._plan.steps(window, None if by is None else buffer.lengths(by)), buffer)

    def release(self, buffer: WindowBuffer) -> None:
        self._free.append(buffer)

    def finish(self) -> None:
        self._memory.spare = list(self._free)
        if self._plan.row_range is not None:
            self._memory.finished_ranges.add(self._plan.row_range)


class InMemoryWindows:
    """The same windows, as row numbers in one buffer that has all rows of the rank."""

    def __init__(
        self,
        split: SplitBlocks,
        fields: list[pa.Field],
        plan: RankPlan,
        memory: WindowMemory,
        *,
        prefetch: bool,
    ) -> None:
        assert plan.row_range is not None
        self._row_range = plan.row_range
        self._layout = layout = split.layout
        unread = [] if self._row_range in memory.loaded_ranges else layout.pieces(self._row_range)
        pieces = [part for piece in unread for part in layout.parts(piece)]
        self._groups = ColumnGroups(fields)
        self.source = LaneReader(split, self._groups, [pieces], prefetch=prefetch)
        self._plan = plan
        self._windows = plan.windows()
        self._lanes = [deque(lane) for lane in plan.pieces()]
        self._memory = memory

    def fill(self) -> FilledWindow | None:
        window = next(self._windows, None)
        if window is None:
            return None
        buffer, rows, by = self._load_range(), self._rows(window), self._plan.bucket_by
        groups = self._plan.steps(window, None if by is None else buffer.lengths(by).take(rows))
        return FilledWindow(
            [group._replace(positions=rows.take(group.positions)) for group in groups], buffer
        )

    def release(self, buffer: WindowBuffer) -> None:
        pass

    def finish(self) -> None:
        pass

    def _load_range(self) -> WindowBuffer:
        if self._row_range not in self._memory.loaded_ranges:
            self._memory.spare = []
            buffer, rows = WindowBuffer(self._groups, {}), len(self._row_range)
            buffer.fill(self.source.take(0, rows), rows)
            self._memory.loaded_ranges[self._row_range] = buffer
        return self._memory.loaded_ranges[self._row_range]

    def _rows(self, window: Window) -> np.ndarray:
        lanes = zip(self._lanes, window.lane_rows, strict=True)
        ranges = [self._layout.rows_of(piece) for lane, rows in lanes for piece in _take(lane, rows)]
        return np.concatenate([np.arange(rows.start, rows.stop) for rows in ranges]) - self._row_range.start


def _take(pieces: deque[BlockSlice], rows: int) -> Iterator[BlockSlice]:
    while rows:
        piece = pieces.popleft()
        if piece.start + rows < piece.stop:
            pieces.appendleft(piece._replace(start=piece.start + rows))
            piece = piece._replace(stop=piece.start + rows)
        rows -= piece.stop - piece.start
        yield piece
