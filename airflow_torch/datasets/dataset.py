"""A dataset: a folder, and the manifest of its shards."""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from airflow_torch.datasets.manifest import Manifest, Shard
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import suggest
from airflow_torch.storage.location import Location


class Dataset:
    """What `open_dataset` returns. Only `uri`, `rows`, `schema`, `files` and `to_arrow` are public."""

    def __init__(self, uri: str, folder: Location, manifest: Manifest) -> None:
        self.uri = uri
        self.folder = folder
        self.manifest = manifest
        self.table_version: Mapping[str, str] = {}  # of a table: what opens this version again

    def __repr__(self) -> str:
        return f"Dataset({self.uri!r}, rows={self.rows})"

    @property
    def rows(self) -> dict[str, int]:
        """The number of rows in each split."""
        return self.manifest.rows

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the stored columns."""
        return self.manifest.schema

    def files(self, split: str = "train") -> list[str]:
        """The paths or URIs of a split's shards, in order.

        :param split: its name
        """
        return [shard.file(self.folder).uri for shard in self.shards(split)]

    def to_arrow(self, split: str = "train") -> pa.Table:
        """A whole split in memory, in stored order, as a `pyarrow.Table`.

        :param split: its name
        """
        blocks = [reader.read(index) for reader, index in self.blocks(split)]
        return pa.concat_tables(blocks) if blocks else self.schema.empty_table()

    def shards(self, split: str) -> list[Shard]:
        if split not in self.manifest.splits:
            raise ConfigurationError(
                f"The dataset at {self.uri} has no split {split!r}. {suggest(split, self.manifest.splits)}"
            )
        return self.manifest.splits[split]

    def parts(self) -> list[dict[str, list[Shard]]]:
        """The shards of each part that has rows, by split. A dataset that shares nothing is one part."""
        found: dict[str, dict[str, list[Shard]]] = {name: {} for name in self.manifest.parts}
        for split, shards in self.manifest.splits.items():
            for shard in shards:
                found.setdefault(shard.part, {}).setdefault(split, []).append(shard)
        return [part for part in found.values() if part]

    def readers(self, split: str) -> list[ShardReader]:
        return [ShardReader(self.folder, s, self.manifest.kind, self.schema) for s in self.shards(split)]

    def blocks(self, *splits: str) -> Iterator[tuple[ShardReader, int]]:
        """Each block's reader and index, in stored order. By default of every split."""
        for split in splits or self.rows:
            for reader in self.readers(split):
                yield from ((reader, index) for index in range(len(reader.shard.blocks)))
