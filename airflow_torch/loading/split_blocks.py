"""A split as the plan sees it: numbered blocks, and the size of a row in memory."""

from collections.abc import Sequence
from statistics import median_high

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.columns.fields import field_of
from airflow_torch.datasets.columns.to_numpy import has_fixed_size, least_row_bytes
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.datasets.writer import BLOCK_BYTES
from airflow_torch.errors import DamagedDataError, DataError
from airflow_torch.loading.block_layout import BlockLayout
from airflow_torch.loading.cache.node_cache import NodeCache
from airflow_torch.loading.plan import Sampling
from airflow_torch.loading.row_weights import RowWeights

_PARQUET_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # any other is taken as 8


class SplitBlocks:
    """The blocks of a split in one dataset or several, end to end, and the node's cache if any is remote.

    `layout` has them all. `layouts` is what a plan takes: each dataset's in a mix, and with the weights.
    """

    def __init__(self, datasets: Sequence[Dataset], name: str, schema: pa.Schema, sampling: Sampling) -> None:
        self.cache = None if all(dataset.folder.is_local for dataset in datasets) else NodeCache()
        self.blocks: list[tuple[ShardReader, int]] = []
        self._schema = schema if len(datasets) > 1 else None
        self._weights: list[RowWeights | None] = []
        readers = [self._readers(dataset, name) for dataset in datasets]
        row_bytes = [max(1, _row_bytes(*one)) for one in zip(datasets, readers, strict=True)]
        parts = list(zip(readers, row_bytes, strict=True))
        together = [reader for own in readers for reader in own], max(row_bytes)
        self.layouts = [self._add(*part, sampling) for part in (parts if sampling.mix else [together])]
        rows = {block: count for layout in self.layouts for block, count in layout.rows_by_block.items()}
        self.layout = BlockLayout(rows, max(row_bytes))

    def weights_of(self, block: int) -> RowWeights | None:
        return self._weights[block]

    def in_common_types(self, table: pa.Table) -> pa.Table:
        """Datasets may store the same integers in different widths."""
        if self._schema is None:
            return table
        return table.cast(pa.schema(field_of(self._schema, name) for name in table.schema.names))

    def _readers(self, dataset: Dataset, name: str) -> list[ShardReader]:
        readers = dataset.readers(name)
        if not any(reader.shard.rows for reader in readers):
            raise DataError(
                f"Split {name!r} of {dataset.uri} is empty: it has no rows. Check its source, its filter and "
                "the splits."
            )
        for reader in readers:
            reader.cache = None if dataset.folder.is_local else self.cache
        return readers

    def _add(self, readers: list[ShardReader], row_bytes: int, sampling: Sampling) -> BlockLayout:
        column, first = sampling.balance or sampling.weights, len(self.blocks)
        weights = RowWeights(readers, column, by_class=bool(sampling.balance)) if column else None
        rows = [block.rows for reader in readers for block in reader.shard.blocks]
        self.blocks += [(reader, index) for reader in readers for index in range(len(reader.shard.blocks))]
        self._weights += [weights] * len(rows)
        return BlockLayout(dict(enumerate(rows, first)), row_bytes, weights.sums if weights else ())


def _row_bytes(dataset: Dataset, readers: list[ShardReader]) -> int:
    """Of all columns, so that choosing some leaves the order of rows alone."""
    block_rows = [block.rows for reader in readers for block in reader.shard.blocks]
    stored = sum(block.size for reader in readers for block in reader.shard.blocks)
    least = max(least_row_bytes(dataset.schema), stored // sum(block_rows))
    if all(has_fixed_size(field.type) for field in dataset.schema):
        return least
    # Sparse lists can compress a thousandfold, so the stored size says little about them.
    if readers[0].shard.checksum is not None:
        return max(least, BLOCK_BYTES[dataset.manifest.kind] // median_high(block_rows))
    return max(least, _decoded_row_bytes(max(readers, key=lambda reader: reader.shard.rows)))


def _decoded_row_bytes(reader: ShardReader) -> int:
    try:
        with reader.location.open() as stream:
            footer = pq.read_metadata(stream)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise DamagedDataError(f"Shard {reader.location} cannot be read ({error}). Restore it.") from error
    groups = map(footer.row_group, range(footer.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return sum(c.num_values * _PARQUET_VALUE_BYTES.get(c.physical_type, 8) for c in chunks) // footer.num_rows
