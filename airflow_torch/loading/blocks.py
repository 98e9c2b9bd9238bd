"""Opens a block for the streams that read it: in memory, or if it is large in a file under TMPDIR."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.prefetch import Prefetcher
from airflow_torch.errors import DamagedDataError
from airflow_torch.loading.block_layout import MAX_BLOCKS, BlockSlice
from airflow_torch.loading.cache_warmer import CacheWarmer
from airflow_torch.loading.column_groups import ColumnGroups
from airflow_torch.loading.cores import reader_threads
from airflow_torch.loading.orders import DRAWN_ROWS
from airflow_torch.loading.passes import Pass
from airflow_torch.loading.plan import OPEN_BYTES
from airflow_torch.loading.row_weights import draw_rows
from airflow_torch.loading.split_blocks import SplitBlocks
from airflow_torch.storage.retries import stop_retrying_when

# Its streams would hold nearly all of such a dataset anyway.
KEPT_BYTES = OPEN_BYTES


class WholeBlock(NamedTuple):
    rows: pa.RecordBatch
    weights: np.ndarray | None = None

    def read(self, piece: BlockSlice) -> pa.RecordBatch:
        return self.rows.slice(piece.start, piece.stop - piece.start)

    def close(self) -> None:
        pass


class BlockOnDisk:
    """The rank's pieces of a large row group, decoded once into a temporary file that has no name.

    Parquet decodes a row group only from its top, and a decoder per stream would take too much memory.
    """

    def __init__(self, pieces: Iterable[tuple[BlockSlice, pa.Table]]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._extents: dict[BlockSlice, tuple[int, int]] = {}
        try:
            for piece, table in pieces:
                start = self._file.tell()
                with pa.ipc.new_stream(self._file, table.schema) as writer:
                    writer.write_batch(_as_batch(table))
                self._extents[piece] = start, self._file.tell() - start
        except BaseException:
            self.close()
            raise

    def read(self, piece: BlockSlice) -> pa.RecordBatch:
        start, size = self._extents[piece]
        self._file.seek(start)
        return pa.ipc.open_stream(self._file.read(size)).read_next_batch()

    def close(self) -> None:
        self._file.close()


OpenBlock = WholeBlock | BlockOnDisk


class BlockOpener:
    """For one loop. The blocks of a small dataset go into `kept`, and are not read again."""

    def __init__(
        self, split: SplitBlocks, groups: ColumnGroups, kept: dict[int, WholeBlock], *, prefetch: bool
    ) -> None:
        self.stopped = False
        self.threads = Prefetcher(reader_threads() if prefetch else 0, "airflow-torch-read")
        self._split, self._groups, self._kept, self._prefetch = split, groups, kept, prefetch

    def warmer_for(self, pieces: list[list[BlockSlice]]) -> CacheWarmer | None:
        if not (self._prefetch and self._split.cache):
            return None
        stored = [[one._replace(block=one.block % MAX_BLOCKS) for one in stream] for stream in pieces]
        if all(piece.block in self._kept for stream in stored for piece in stream):
            return None
        return CacheWarmer(self._split, self._split.cache, self._groups.names, stored, lambda: self.stopped)

    def open(self, of: Pass, number: int, pieces: list[BlockSlice]) -> OpenBlock:
        """`pieces` are those that will be read, in order. Any thread may call this."""
        self.check_running()
        block, layout = number % MAX_BLOCKS, of.layout
        is_kept = layout.rows * layout.row_bytes <= KEPT_BYTES
        reader, _ = self._split.blocks[block]
        is_small = reader.shard.checksum is not None and not self._groups.members
        is_small = is_small or is_kept or not layout.is_large(layout.rows_by_block[number])
        with stop_retrying_when(lambda: self.stopped):
            if not (is_small or of.is_drawn):
                return BlockOnDisk(self._stream(block, pieces))
            whole = self._kept.get(block) or self._read(block)
        if is_kept:
            self._kept[block] = whole
        if of.is_drawn and whole.weights is not None:
            random = of.random.for_thread()(DRAWN_ROWS, block)
            whole = WholeBlock(whole.rows.take(draw_rows(whole.weights, layout.draws_of(number), random)))
        return whole if is_small else BlockOnDisk((one, pa.table(whole.read(one))) for one in pieces)

    def check_running(self) -> None:
        if self.stopped:
            raise InterruptedError("The pass was abandoned.")

    def _read(self, block: int) -> WholeBlock:
        (reader, index), names = self._split.blocks[block], self._groups.names
        weights = self._split.weights_of(block)
        table = reader.read(
            index, names if weights is None else list(dict.fromkeys([*names, weights.column]))
        )
        if table.num_rows != reader.shard.blocks[index].rows:
            raise self._too_short(block)
        if weights is None:
            return WholeBlock(_as_batch(self._conform(table)))
        return WholeBlock(_as_batch(self._conform(table.select(names))), weights.of(table))

    def _stream(self, block: int, pieces: list[BlockSlice]) -> Iterator[tuple[BlockSlice, pa.Table]]:
        reader, index = self._split.blocks[block]
        with closing(reader.stream(index, self._groups.names)) as tables:  # type: ignore[type-var]
            held: list[pa.Table] = []
            stop = 0  # the row after those
            for piece in pieces:
                while stop < piece.stop:
                    self.check_running()
                    if (table := next(tables, None)) is None:
                        raise self._too_short(block)
                    stop += table.num_rows
                    held = [*held, self._conform(table)] if stop > piece.start else []
                rest = pa.concat_tables(held)
                rest = rest.slice(rest.num_rows - (stop - piece.start))
                yield piece, rest.slice(0, piece.stop - piece.start)
                held = [rest.slice(piece.stop - piece.start)] if stop > piece.stop else []

    def _conform(self, table: pa.Table) -> pa.Table:
        return self._groups.group(self._split.in_common_types(table))

    def _too_short(self, block: int) -> DamagedDataError:
        reader, index = self._split.blocks[block]
        return DamagedDataError(
            f"Shard {reader.location} is damaged: block {index} has fewer rows than it should. "
            "Restore it, or write it again."
        )


def _as_batch(table: pa.Table) -> pa.RecordBatch:
    batches = table.to_batches()
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
