"""Cuts a dataset into chunks of blocks, one for each task, and reads them."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise

import pyarrow as pa

from airflow_torch.datasets.prefetch import prefetch
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.storage.location import Location

# Stored bytes. The cut depends on the data alone, so every machine writes the same shards.
MIN_CHUNK_BYTES = 1 << 20
_MAX_CHUNK_BYTES = 64 << 20
_WANTED_CHUNKS = 64
# Where rows point to files, their own bytes say little about the work.
MIN_CHUNK_FILES = 2048


@dataclass
class Chunk:
    split: str
    number: int
    blocks: list[tuple[ShardReader, int]] = field(default_factory=list)
    size: int = 0
    part: range | None = None  # of the blocks' rows; by default all
    first_row: int = 0  # of its first block, in the split
    unit: int = field(default=0, kw_only=True)  # its place among those that were planned together
    folder: Location | None = field(default=None, kw_only=True)  # for its shards; by default the task's

    @classmethod
    def of_shard(
        cls, split: str, number: int, reader: ShardReader, folder: Location | None = None
    ) -> "Chunk":
        blocks = [(reader, index) for index in range(len(reader.shard.blocks))]
        return cls(split, number, blocks, reader.shard.size, folder=folder)

    def batches(self, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        """The rows in order. A thread fetches the next piece while the caller works on this one."""
        for table in prefetch(self._read(columns), "prepare-read"):
            yield from table.to_batches()

    def _read(self, columns: Sequence[str] | None) -> Generator[pa.Table, None, None]:
        first = 0
        for reader, index in self.blocks:
            for table in reader.stream(index, columns):
                if self.part is None:
                    yield table
                    continue
                if first + table.num_rows > self.part.start:
                    yield table[max(0, self.part.start - first) : self.part.stop - first]
                first += table.num_rows
                if first >= self.part.stop:
                    return


def plan_chunks(*units: Mapping[str, list[ShardReader]], has_files: bool = False) -> list[Chunk]:
    """Each of `units` has readers by split. No chunk spans two, and `first_row` counts within one."""
    total = sum(one.shard.size for splits in units for readers in splits.values() for one in readers)
    target = min(max(total // _WANTED_CHUNKS, MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
    numbers = defaultdict[str, Iterator[int]](count)
    chunks = [
        replace(chunk, unit=unit, number=next(numbers[split]))
        for unit, splits in enumerate(units)
        for split, readers in splits.items()
        for chunk in _cut(split, readers, target)
    ]
    if not has_files:
        return chunks
    parts = [part for chunk in chunks for part in _split_by_rows(chunk, _WANTED_CHUNKS // len(chunks))]
    return [replace(part, number=number) for number, part in enumerate(parts)]


def _split_by_rows(chunk: Chunk, most: int) -> list[Chunk]:
    rows = sum(reader.shard.blocks[index].rows for reader, index in chunk.blocks)
    pieces = min(most, rows // MIN_CHUNK_FILES)
    if pieces < 2:
        return [chunk]
    cuts = [rows * number // pieces for number in range(pieces + 1)]
    return [replace(chunk, size=chunk.size // pieces, part=range(*ends)) for ends in pairwise(cuts)]


def _cut(split: str, readers: Iterable[ShardReader], target: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    rows = 0
    for reader in readers:
        for index, block in enumerate(reader.shard.blocks):
            if not block.rows:
                continue
            if not chunks or chunks[-1].size >= target:
                chunks.append(Chunk(split, len(chunks), first_row=rows))
            chunks[-1].blocks.append((reader, index))
            chunks[-1].size += block.size
            rows += block.rows
    return chunks
