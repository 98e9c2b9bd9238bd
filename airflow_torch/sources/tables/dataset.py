"""Describes a table's snapshot as a dataset with one split, `train`."""

from collections.abc import Mapping
from itertools import accumulate

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import Block, Manifest, Shard
from airflow_torch.datasets.schema_alignment import live_mask
from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.columnar import Footer, read_footers
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.tables.snapshot import Snapshot
from airflow_torch.storage.location import Location


class TableDataset(Dataset):
    def __init__(
        self, uri: str, folder: Location, manifest: Manifest, table_version: Mapping[str, str]
    ) -> None:
        super().__init__(uri, folder, manifest)
        self.table_version = dict(table_version)

    def files(self, split: str = "train") -> list[str]:
        raise ConfigurationError(
            f"{self.uri} is a table, whose files may hold deleted rows and other column names. Read it "
            "with to_arrow or a Loader, or pass it through RepartitionOperator."
        )


def table_dataset(uri: str, folder: Location, snapshot: Snapshot) -> Dataset:
    footers = read_footers("parquet", snapshot.files, with_extents=True)
    shards = [
        Shard(
            piece.file.relative_to(folder),
            piece.size,
            None,
            _blocks(piece, footer),
            partition=piece.partition,
            revision="",
            deleted=piece.deleted,
            stored=snapshot.stored,
        )
        for piece, footer in zip(snapshot.files, footers, strict=True)
    ]
    splits, details = {"train": [one for one in shards if one.rows]}, {"tables": [snapshot.described]}
    manifest = Manifest("parquet", snapshot.fingerprint, snapshot.schema, splits, details=details)
    return TableDataset(uri, folder, manifest, snapshot.table_version)


def _blocks(piece: Piece, footer: Footer) -> tuple[Block, ...]:
    """Each counts only the rows that are not deleted."""
    firsts = accumulate((rows for rows, _, _ in footer.extents), initial=0)
    return tuple(
        Block(int(live_mask(piece.deleted, first, rows).sum()) if piece.deleted else rows, offset, size, None)
        for first, (rows, offset, size) in zip(firsts, footer.extents, strict=False)
    )
