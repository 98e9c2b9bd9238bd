"""Describes Parquet files that we did not write, or a table's, as a dataset with one split, `train`."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import pyarrow as pa

from airflow_torch.contracts.digests import digest
from airflow_torch.datasets.alignment import live_mask
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import Block, Manifest, Shard
from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.columnar import Footer, check_same_columns, merged_schema, read_footers
from airflow_torch.sources.listing import EmptySourceError, Listing, list_files
from airflow_torch.sources.partitions import partition_types
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.tables.finding import Tables
from airflow_torch.storage.location import Location


def open_plain(source: Location, pin: Mapping[str, str]) -> Dataset:
    """`pin` chooses a table's snapshot."""
    source.check_client()
    try:
        listing = list_files(source, "parquet", pin, Tables())
    except EmptySourceError:
        raise ConfigurationError(
            f"There is no dataset at {source}: it has no manifest and no Parquet file. Pass an operator's "
            "result, its uri, or a path to Parquet or to a table."
        ) from None
    files, snapshot = listing.pieces, listing.snapshot
    footers = read_footers("parquet", files, with_extents=True)
    if snapshot:
        schema, constants = snapshot.schema, [piece.partition for piece in files]
    else:
        check_same_columns(files, footers)
        schema, constants = _with_partitions(merged_schema("parquet", files, footers), files)
    shards = [
        Shard(
            entry.location.relative_to(listing.folder),
            entry.size,
            None,
            _blocks(piece, footer),
            partition=values,
            revision=entry.revision,
            deleted=piece.deleted,
            stored=snapshot.stored if snapshot else {},
        )
        for entry, piece, footer, values in zip(listing.files or (), files, footers, constants, strict=True)
    ]
    fingerprint, details = _identity(listing)
    manifest = Manifest(
        "parquet", fingerprint, schema, {"train": [one for one in shards if one.rows]}, details=details
    )
    return Dataset(source.uri, listing.folder, manifest, snapshot.pin if snapshot else {})


def _identity(listing: Listing) -> tuple[str, dict[str, Any]]:
    if listing.snapshot:
        return listing.snapshot.fingerprint, {"tables": [listing.snapshot.described]}
    if listing.manifest:
        return listing.manifest.fingerprint, listing.manifest.details
    return digest([[entry.location.uri, entry.size, entry.revision] for entry in listing.files or ()]), {}


def _blocks(piece: Piece, footer: Footer) -> tuple[Block, ...]:
    firsts = accumulate((rows for rows, _, _ in footer.extents), initial=0)
    return tuple(
        Block(int(live_mask(piece.deleted, first, rows).sum()) if piece.deleted else rows, offset, size, None)
        for first, (rows, offset, size) in zip(firsts, footer.extents, strict=False)
    )


def _with_partitions(schema: pa.Schema, files: list[Piece]) -> tuple[pa.Schema, list[dict[str, Any]]]:
    """The columns of `name=value` folders follow the files' own, with each file's values."""
    stored, columns = set(map(str.lower, schema.names)), {}
    for name, kind in partition_types(piece.partition for piece in files).items():
        if name.lower() not in stored:
            texts = pa.array([piece.partition.get(name) for piece in files], pa.string())
            columns[name] = texts.cast(pa.int64() if kind == pa.int32() else kind)  # as torch takes ids
    values = pa.table(columns)
    return pa.schema([*schema, *values.schema]), values.to_pylist() or [{} for _ in files]
