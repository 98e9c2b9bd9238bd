"""A split as the plan sees it: numbered blocks, and the size of a row in memory."""

from statistics import median_high

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.columns.to_numpy import has_fixed_size, least_row_bytes
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.datasets.writer import BLOCK_BYTES
from airflow_torch.errors import DamagedDataError
from airflow_torch.loading.block_layout import BlockLayout
from airflow_torch.loading.cache.node_cache import NodeCache

_PARQUET_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # any other is taken as 8


class SplitBlocks:
    """The readers of a split's blocks, their layout, and the node's cache if they are remote."""

    def __init__(self, dataset: Dataset, name: str) -> None:
        readers = dataset.readers(name)
        self.cache = None if dataset.folder.is_local else NodeCache()
        for reader in readers:
            reader.cache = self.cache
        self.blocks = [(reader, index) for reader in readers for index in range(len(reader.shard.blocks))]
        rows = [block.rows for reader in readers for block in reader.shard.blocks]
        self.layout = BlockLayout(rows, max(_row_bytes(dataset, readers, rows), 1) if any(rows) else 1)


def _row_bytes(dataset: Dataset, readers: list[ShardReader], block_rows: list[int]) -> int:
    """Of all columns, so that choosing some leaves the order of rows alone."""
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
