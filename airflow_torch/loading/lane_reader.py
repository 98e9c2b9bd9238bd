"""Reads the pieces that a rank's plan names, each block once.

Its temporary file, under TMPDIR, takes about one decoded row group for each lane.
"""

import tempfile
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing

import pyarrow as pa

from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import DamagedDataError
from airflow_torch.loading.block_layout import BlockSlice
from airflow_torch.loading.cache_warmer import CacheWarmer
from airflow_torch.loading.column_groups import ColumnGroups
from airflow_torch.loading.split_blocks import SplitBlocks
from airflow_torch.storage.retries import stop_retrying_when

_PARTS_IN_MEMORY = 4


class LaneReader:
    """The rows of a rank's lanes, in the order of `pieces`. A block is held until its last piece is read."""

    def __init__(
        self, split: SplitBlocks, groups: ColumnGroups, pieces: list[list[BlockSlice]], *, prefetch: bool
    ) -> None:
        self._split = split
        self._groups = groups
        self._lanes = [deque(lane) for lane in pieces]
        self._leftovers: list[pa.Table | None] = [None] * len(pieces)
        self._unread: dict[int, set[BlockSlice]] = defaultdict(set)
        for lane in pieces:
            for piece in lane:
                self._unread[piece.block].add(piece)
        self._open_blocks: dict[int, _BlockInMemory | _BlockOnDisk] = {}
        self.stopped = False
        self._warmer = None
        if prefetch and split.cache:
            self._warmer = CacheWarmer(split, split.cache, groups.names, pieces, lambda: self.stopped)

    def take(self, lane: int, rows: int) -> Iterator[pa.Table]:
        """The lane's next rows."""
        while rows:
            table = self._leftovers[lane]
            if table is None:
                table = self._read(self._lanes[lane].popleft())
            self._leftovers[lane] = table.slice(rows) if table.num_rows > rows else None
            table = table.slice(0, rows)
            rows -= table.num_rows
            yield table

    def close(self) -> None:
        if self._warmer:
            self._warmer.close()
        while self._open_blocks:
            self._open_blocks.popitem()[1].close()
        self._leftovers = [None] * len(self._lanes)

    def _read(self, piece: BlockSlice) -> pa.Table:
        self._check_running()
        if piece.block not in self._open_blocks:
            if self._warmer:
                self._warmer.before_read(piece.block)
            with stop_retrying_when(lambda: self.stopped):
                self._open_blocks[piece.block] = self._open(piece.block)
        table = self._open_blocks[piece.block].read(piece.start, piece.stop)
        if table.num_rows != piece.stop - piece.start:
            reader, index = self._split.blocks[piece.block]
            raise DamagedDataError(
                f"Shard {reader.location} is damaged: block {index} has fewer rows than it should. "
                "Restore it, or write it again."
            )
        self._unread[piece.block].remove(piece)
        if not self._unread[piece.block]:
            self._open_blocks.pop(piece.block).close()
        return table

    def _open(self, block: int) -> "_BlockInMemory | _BlockOnDisk":
        reader, index = self._split.blocks[block]
        is_small = reader.shard.checksum is not None and not self._groups.members
        if is_small or reader.shard.blocks[index].rows <= _PARTS_IN_MEMORY * self._split.layout.part_rows:
            return _BlockInMemory(self._groups.group(reader.read(index, self._groups.names)))
        start = min(piece.start for piece in self._unread[block])
        stop = max(piece.stop for piece in self._unread[block])
        return _BlockOnDisk(start, self._stream(reader, index, start, stop))

    def _stream(self, reader: ShardReader, index: int, start: int, stop: int) -> Iterator[pa.Table]:
        first, size = 0, -(-self._split.layout.part_rows // 2)
        with closing(reader.stream(index, self._groups.names)) as tables:  # type: ignore[type-var]
            for table in tables:
                self._check_running()
                wanted = self._groups.group(table[max(0, start - first) : stop - first])
                for offset in range(0, wanted.num_rows, size):
                    yield wanted.slice(offset, size)
                first += table.num_rows
                if first >= stop:
                    return

    def _check_running(self) -> None:
        if self.stopped:
            raise InterruptedError("The pass was abandoned.")


class _BlockInMemory:
    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def read(self, start: int, stop: int) -> pa.Table:
        return self._table.slice(start, stop - start)

    def close(self) -> None:
        pass


class _BlockOnDisk:
    """The rank's rows of a large row group, decoded once into a temporary file that has no name.

    Parquet decodes a row group only from its top, and a decoder per lane would hold pages of every column.
    """

    def __init__(self, start: int, tables: Iterable[pa.Table]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._rows, self._offsets = [start], [0]
        try:
            for table in tables:
                with pa.ipc.new_stream(self._file, table.schema) as writer:
                    writer.write_table(table)
                self._rows.append(self._rows[-1] + table.num_rows)
                self._offsets.append(self._file.tell())
        except BaseException:
            self.close()
            raise

    def read(self, start: int, stop: int) -> pa.Table:
        first, last = bisect_right(self._rows, start) - 1, bisect_right(self._rows, stop - 1)
        tables = [self._load(index) for index in range(first, min(last, len(self._rows) - 1))]
        return (
            pa.concat_tables(tables).slice(start - self._rows[first], stop - start)
            if tables
            else pa.table({})
        )

    def close(self) -> None:
        self._file.close()

    def _load(self, index: int) -> pa.Table:
        self._file.seek(self._offsets[index])
        return pa.ipc.open_stream(self._file.read(self._offsets[index + 1] - self._offsets[index])).read_all()
