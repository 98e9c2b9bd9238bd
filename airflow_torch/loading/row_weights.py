"""How often each row comes under `balance` or `weights`, and the draw of a block's rows."""

import io
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.prefetch import Prefetcher
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import DataError
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.hashing import checksum, digest

MAX_CLASSES = 1_000_000
_THREADS = 8


class RowWeights:
    """Making it reads the column of every shard. `sums` then has the weight of each block."""

    def __init__(self, readers: list[ShardReader], column: str, *, by_class: bool) -> None:
        self.column, self._by_class = column, by_class
        with closing(Prefetcher(_THREADS, "airflow-torch-weights")) as pool:
            shards = list(pool.results((partial(self._cached_summary, one) for one in readers), _THREADS))
        if by_class:
            self._classes, which = np.unique(np.concatenate([one[1] for one in shards]), return_inverse=True)
            self._check_classes(len(self._classes))
            self._class_weights = 1 / np.bincount(which, np.concatenate([one[2] for one in shards]))
        self.sums: list[float] = []
        for reader, (blocks, values, counts) in zip(readers, shards, strict=True):
            weights = self._weights(values) * counts
            self.sums += np.bincount(blocks.astype(int), weights, len(reader.shard.blocks)).tolist()
        if not sum(self.sums):
            raise DataError(f"Every weight in column {column!r} is 0, so no row could be drawn.")

    def of(self, table: pa.Table) -> np.ndarray:
        return self._weights(self._values(table))

    def _weights(self, values: np.ndarray) -> np.ndarray:
        return self._class_weights[self._classes.searchsorted(values)] if self._by_class else values

    def _cached_summary(self, reader: ShardReader) -> np.ndarray:
        """A node's cache keeps the summary, and not the blocks: most of them are other nodes'."""
        uncached = reader.without_cache()
        if reader.cache is None:
            return self._summary(uncached)

        def fetch() -> bytes:
            np.save(stream := io.BytesIO(), self._summary(uncached))
            return stream.getvalue()

        key = digest([reader.location.uri, repr(reader.shard), reader.shard.deleted.hex(), self.column])
        return np.load(io.BytesIO(reader.cache.get(f"{key}-{self._by_class}", fetch)))

    def _summary(self, reader: ShardReader) -> np.ndarray:
        """Three rows: a block's index, a class or a weight, and how often it has that."""
        found = [np.empty((3, 0))]
        for index in range(len(reader.shard.blocks)):
            values = self._values(reader.read(index, [self.column]))
            values, counts = np.unique(values if self._by_class else values.sum(), return_counts=True)
            self._check_classes(len(values))
            found.append(np.array([np.full(len(values), index), values, counts], float))
            rank_status.progress_count += 1
        return np.concatenate(found, axis=1)

    def _values(self, table: pa.Table) -> np.ndarray:
        column = table[self.column]
        values = column.to_numpy()
        if column.null_count:
            values = np.where(column.is_null().to_numpy(), np.nan, 0)
        elif values.dtype == object:  # text, which every rank must number alike
            numbers = {text: int(checksum(text.encode()), 16) >> 11 for text in set(values)}
            values = np.array([numbers[text] for text in values])
        values = values.astype(float)
        if (
            is_bad := ~np.isfinite(values) | (values != values.round() if self._by_class else values < 0)
        ).any():
            needs = "a class, as text or a whole number" if self._by_class else "a finite weight of 0 or more"
            raise DataError(
                f"Every row needs {needs}, and column {self.column!r} has "
                f"{column[is_bad.argmax()]}. Fill or filter such rows."
            )
        return values

    def _check_classes(self, count: int) -> None:
        if count > MAX_CLASSES:
            raise DataError(f"Column {self.column!r} has over {MAX_CLASSES:,} classes, too many to balance.")


def draw_rows(weights: np.ndarray, draws: range, random: np.random.RandomState) -> np.ndarray:
    """In random order. Over all draws, each row and each class comes as its weight says, but for rounding."""
    rows = random.permutation(weights.nonzero()[0])
    rows = rows[weights[rows].argsort(kind="stable")]
    ends = weights[rows].cumsum()
    points = (np.arange(draws.start, draws.stop, draws.step) + random.random_sample()) * (
        ends[-1] / draws.stop
    )
    found = rows[ends[:-1].searchsorted(points, side="right")]
    # Each read of the block has an order of its own, or a batch would get one row from them all.
    return np.random.RandomState([random.randint(2**31), draws.start]).permutation(found)
