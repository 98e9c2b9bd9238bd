"""Copies a node's share of a dataset to its disk, for scripts that read files themselves."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.integrity import download_shard
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.datasets.writer import write_shard
from airflow_torch.errors import DataError
from airflow_torch.storage.location import Location


def stage_share(dataset: Dataset, node: int, nodes: int, target: Path, check_stop: Callable[[], None]) -> int:
    """Write `<split>/part-*` under the target, and count the rows. Shares differ by one row at most."""
    pieces = []
    for split, rows in dataset.rows.items():
        if rows < nodes:
            raise DataError(
                f"The split {split!r} has {rows} rows, too few to give each of {nodes} nodes a share."
            )
        pieces += [(split, *piece) for piece in _share(dataset.readers(split), node, nodes)]

    def stage(piece: tuple[str, int, ShardReader, range]) -> int:
        split, number, reader, wanted = piece
        check_stop()
        kind = dataset.manifest.kind
        if len(wanted) == reader.shard.rows and reader.shard.checksum:
            download_shard(dataset.folder, reader.shard, target / split / f"part-{number:05d}.{kind}")
        else:
            write_shard(Location.parse(target), split, number, _rows(reader, wanted), kind=kind)
        return len(wanted)

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(stage, pieces))


def _share(readers: list[ShardReader], node: int, nodes: int) -> Iterator[tuple[int, ShardReader, range]]:
    """A range of each part, since a part is often one day or one class."""
    before = 0
    for _, group in groupby(enumerate(readers), lambda pair: pair[1].shard.part):
        part = list(group)
        rows = sum(reader.shard.rows for _, reader in part)
        # As if the split's rows were dealt in turn, so that the parts' remainders do not add up.
        counts = [len(range((one - before) % nodes, rows, nodes)) for one in range(node + 1)]
        start, stop, before = sum(counts[:-1]), sum(counts), before + rows
        for number, reader in part:
            if wanted := range(max(start, 0), min(stop, reader.shard.rows)):
                yield number, reader, wanted
            start, stop = start - reader.shard.rows, stop - reader.shard.rows


def _rows(reader: ShardReader, wanted: range) -> Iterator[pa.RecordBatch]:
    first = 0
    for index, block in enumerate(reader.shard.blocks):
        if first < wanted.stop and first + block.rows > wanted.start:
            offset = first
            for table in reader.stream(index):
                yield from table[max(wanted.start - offset, 0) : max(wanted.stop - offset, 0)].to_batches()
                offset += table.num_rows
        first += block.rows
