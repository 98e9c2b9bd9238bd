"""Cuts a dataset into runs of blocks, one for each task, and reads a run ahead of its use."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

import pyarrow as pa

from airflow_torch.datasets.reader import ShardReader

# Stored bytes. The cut depends on the data alone, so every machine writes the same shards.
MIN_RUN_BYTES = 1 << 20
_MAX_RUN_BYTES = 64 << 20
_WANTED_RUNS = 64


@dataclass
class Run:
    split: str
    number: int
    blocks: list[tuple[ShardReader, int]] = field(default_factory=list)
    size: int = 0

    @classmethod
    def of_shard(cls, split: str, number: int, reader: ShardReader) -> "Run":
        blocks = [(reader, index) for index in range(len(reader.shard.blocks))]
        return cls(split, number, blocks, reader.shard.size)

    def batches(self, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        """The rows in order. A thread fetches the next piece while the caller works on this one."""
        with closing(self._read(columns)) as pieces, ThreadPoolExecutor(1, "prepare-fetch") as fetcher:
            coming = fetcher.submit(next, pieces, None)
            while (table := coming.result()) is not None:
                coming = fetcher.submit(next, pieces, None)
                yield from table.to_batches()

    def _read(self, columns: Sequence[str] | None) -> Generator[pa.Table, None, None]:
        for reader, index in self.blocks:
            yield from reader.stream(index, columns)


def plan_runs(splits: Mapping[str, list[ShardReader]]) -> list[Run]:
    total = sum(reader.shard.size for readers in splits.values() for reader in readers)
    target = min(max(total // _WANTED_RUNS, MIN_RUN_BYTES), _MAX_RUN_BYTES)
    return [run for split, readers in splits.items() for run in _cut(split, readers, target)]


def _cut(split: str, readers: Iterable[ShardReader], target: int) -> list[Run]:
    runs: list[Run] = []
    for reader in readers:
        for index, block in enumerate(reader.shard.blocks):
            if not block.rows:
                continue
            if not runs or runs[-1].size >= target:
                runs.append(Run(split, len(runs)))
            runs[-1].blocks.append((reader, index))
            runs[-1].size += block.size
    return runs
