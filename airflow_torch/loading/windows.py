"""Fills a rank's windows from the dataset."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from airflow_torch.loading.blocks import BlockOpener, WholeBlock
from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.column_groups import ColumnGroups
from airflow_torch.loading.passes import Pass, Section
from airflow_torch.loading.rank_plan import RankPlan, StepGroup
from airflow_torch.loading.split_blocks import SplitBlocks
from airflow_torch.loading.stream_reader import StreamReader


class FilledWindow(NamedTuple):
    groups: list[StepGroup]
    buffer: WindowBuffer


class WindowMemory:
    """What a loader keeps from one pass to the next, as new memory is slow to touch."""

    def __init__(self) -> None:
        self.spare: list[WindowBuffer] = []
        self.blocks: dict[int, WholeBlock] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WindowMemory, ()


class Windows:
    """Reads each window into a reused buffer. One thread at a time may call `fill`."""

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
        self._opener = BlockOpener(split, self._groups, memory.blocks, prefetch=prefetch)
        self._readers: dict[Pass, StreamReader] = {}
        self._part_rows = split.layout.part_rows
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
        batches = (batch for section in window for batch in self._take(section))
        rows = sum(int(section.stream_rows.sum()) for section in window)
        buffer.fill(_joined(batches, self._part_rows), rows)
        by = self._plan.bucket_by
        return FilledWindow(self._plan.steps(window, None if by is None else buffer.lengths(by)), buffer)

    def release(self, buffer: WindowBuffer) -> None:
        self._free.append(buffer)

    def stop(self) -> None:
        """Makes a `fill` that is under way end soon."""
        self._opener.stopped = True

    def close(self, *, finished: bool) -> None:
        """Release the threads and the files, and the buffers unless the pass ran to its end."""
        self._opener.threads.close()
        while self._readers:
            self._readers.popitem()[1].close()
        if finished:
            self._memory.spare = list(self._free)

    def _take(self, section: Section) -> Iterator[pa.RecordBatch]:
        if section.of not in self._readers:
            self._readers[section.of] = StreamReader(self._opener, section.of, section.steps.start)
        yield from self._readers[section.of].take(section.stream_rows.tolist())
        if section.steps.stop == section.of.steps.stop:
            self._readers.pop(section.of).close()


def _joined(batches: Iterable[pa.RecordBatch], least_rows: int) -> Iterator[pa.Table]:
    """A stream's part of a window is small, and Arrow joins them faster than Python would convert each."""
    held, rows = [], 0
    for batch in batches:
        held.append(batch)
        if (rows := rows + batch.num_rows) >= least_rows:
            yield pa.Table.from_batches([pa.concat_batches(held) if len(held) > 1 else batch])
            held, rows = [], 0
    if held:
        yield pa.Table.from_batches([pa.concat_batches(held)])
