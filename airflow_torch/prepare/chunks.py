"""Cuts a dataset into runs of blocks, one for each task, and reads a run ahead of its use."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeVar

import pyarrow as pa

from airflow_torch.datasets.reader import ShardReader

Item = TypeVar("Item")

# Stored bytes. The cut depends on the data alone, so every machine writes the same shards.
MIN_RUN_BYTES = 1 << 20
_MAX_RUN_BYTES = 64 << 20
_WANTED_RUNS = 64
# Where rows point to files, their own bytes say little about the work.
MIN_RUN_FILES = 2048


@dataclass
class Chunk:
    split: str
    number: int
    blocks: list[tuple[ShardReader, int]] = field(default_factory=list)
    size: int = 0
    part: range | None = None  # of the blocks' rows; by default all

    @classmethod
    def of_shard(cls, split: str, number: int, reader: ShardReader) -> "Chunk":
        blocks = [(reader, index) for index in range(len(reader.shard.blocks))]
        return cls(split, number, blocks, reader.shard.size)

    def batches(self, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        """The rows in order. A thread fetches the next piece while the caller works on this one."""
        for table in one_ahead(self._read(columns)):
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


def one_ahead(items: Generator[Item, None, None], stop: Callable[[], None] = lambda: None) -> Iterator[Item]:
    """A thread makes the next item while the caller has this one. `stop` tells it to hurry to its end."""
    with closing(items), ThreadPoolExecutor(1, "prepare-fetch") as fetcher:
        try:
            coming = fetcher.submit(next, items, None)
            while (item := coming.result()) is not None:
                coming = fetcher.submit(next, items, None)
                yield item
        finally:
            stop()


def plan_runs(splits: Mapping[str, list[ShardReader]], *, has_files: bool = False) -> list[Chunk]:
    total = sum(reader.shard.size for readers in splits.values() for reader in readers)
    target = min(max(total // _WANTED_RUNS, MIN_RUN_BYTES), _MAX_RUN_BYTES)
    runs = [run for split, readers in splits.items() for run in _cut(split, readers, target)]
    if not has_files:
        return runs
    parts = [part for run in runs for part in _divide(run, _WANTED_RUNS // len(runs))]
    return [replace(part, number=number) for number, part in enumerate(parts)]


def _divide(run: Chunk, most: int) -> list[Chunk]:
    rows = sum(reader.shard.blocks[index].rows for reader, index in run.blocks)
    count = min(most, rows // MIN_RUN_FILES)
    if count < 2:
        return [run]
    cuts = [rows * number // count for number in range(count + 1)]
    return [replace(run, size=run.size // count, part=range(*ends)) for ends in pairwise(cuts)]


def _cut(split: str, readers: Iterable[ShardReader], target: int) -> list[Chunk]:
    runs: list[Chunk] = []
    for reader in readers:
        for index, block in enumerate(reader.shard.blocks):
            if not block.rows:
                continue
            if not runs or runs[-1].size >= target:
                runs.append(Chunk(split, len(runs)))
            runs[-1].blocks.append((reader, index))
            runs[-1].size += block.size
    return runs
