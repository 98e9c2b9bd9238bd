"""Splits a stream of rows into shards by the bytes that they take as Parquet."""

from collections import deque
from collections.abc import Iterable, Iterator

import pyarrow as pa

from airflow_torch.datasets.manifest import Shard
from airflow_torch.datasets.writer import default_block_bytes, parquet_writer, write_shard
from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location

COMPRESSION = "snappy"

_FULL = 0.9  # of the target
_OVERSHOOT = 1.25  # of the room that is left


def write_shards(
    folder: Location,
    split: str,
    number: int,
    rows: Iterable[pa.RecordBatch],
    target: int | None,
    *,
    uniform: bool,
) -> Iterator[Shard]:
    """Without a target, one shard."""
    try:
        for batches in [rows] if target is None else split_into_shards(rows, target, uniform=uniform):
            if shard := write_shard(folder, split, number, batches, kind="parquet", compression=COMPRESSION):
                yield shard
    except pa.ArrowNotImplementedError as error:
        raise ConfigurationError(
            f"A column has a type that Parquet cannot store ({error}). Cast or drop it in refine."
        ) from error


def split_into_shards(
    batches: Iterable[pa.RecordBatch], target: int, *, uniform: bool
) -> Iterator[Iterator[pa.RecordBatch]]:
    """The batches of each shard in turn; read each to its end before the next.

    :param uniform: whether the rows are shuffled, so that one block tells how well a shard compresses
    """
    splitter = _ShardSplitter(iter(batches), target, uniform)
    while splitter.has_rows():
        yield splitter.shard()


class _ShardSplitter:
    def __init__(self, batches: Iterator[pa.RecordBatch], target: int, uniform: bool) -> None:
        self._batches = (batch for batch in batches if batch.num_rows)
        self._held: deque[pa.RecordBatch] = deque()
        self._target = target
        self._uniform = uniform
        self._ratio = 1.0  # stored bytes to a byte in memory

    def has_rows(self) -> bool:
        if not self._held and (batch := next(self._batches, None)) is not None:
            self._held.append(batch)
        return bool(self._held)

    def shard(self) -> Iterator[pa.RecordBatch]:
        stored, trusted = 0.0, False
        while stored < _FULL * self._target and self.has_rows():
            room, whole = self._target - stored, default_block_bytes("parquet", self._held[0].num_columns)
            wanted = min(room / self._ratio, whole)
            block = self._take(wanted)
            if not trusted:
                self._ratio = _stored_bytes(block) / _memory_bytes(block)
            size = _memory_bytes(block) * self._ratio
            if size > room * _OVERSHOOT and (stored or sum(map(len, block)) > 1):
                self._held.extendleft(reversed(block))
                if stored:
                    return
                self._ratio = max(self._ratio, room / wanted * _OVERSHOOT)  # the next try is smaller
                continue
            # A small block says little about a large one.
            trusted = self._uniform and (trusted or wanted == whole)
            stored += size
            yield from block

    def _take(self, wanted: float) -> list[pa.RecordBatch]:
        """At least one row, and beyond it no more than `wanted` bytes in memory."""
        block: list[pa.RecordBatch] = []
        while self.has_rows():
            batch = self._held[0]
            rows = _rows_within(batch, wanted) or (0 if block else 1)
            if rows:
                block.append(self._held.popleft().slice(0, rows))
                wanted -= block[-1].nbytes
            if rows < batch.num_rows:
                if rows:
                    self._held.appendleft(batch.slice(rows))
                break
        return block


def _rows_within(batch: pa.RecordBatch, size: float) -> int:
    rows = batch.num_rows
    while rows and (found := batch.slice(0, rows).nbytes) > size:
        rows = max(0, int(rows * size / found)) if found else 0
    return rows


def _memory_bytes(block: list[pa.RecordBatch]) -> int:
    return max(1, sum(batch.nbytes for batch in block))


def _stored_bytes(block: list[pa.RecordBatch]) -> int:
    """Without the footer, which a shard has only once."""
    sink, table = pa.MockOutputStream(), pa.Table.from_batches(block)
    with parquet_writer(sink, table, COMPRESSION) as writer:
        writer.write_table(table)
        return sink.size()
