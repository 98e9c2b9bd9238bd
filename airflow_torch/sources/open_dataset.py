"""Opens what an operator wrote, plain Parquet or a table as a `Dataset`."""

import json
import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import MANIFEST_NAME, Block, Manifest, Shard
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.settings.environment import DATASET, SNAPSHOT, task_credentials, task_datasets
from airflow_torch.sources.columnar import check_same_columns, merge_schemas, read_footers
from airflow_torch.sources.listing import EmptySourceError, list_files
from airflow_torch.sources.partitions import partition_types
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.tables.dataset import table_dataset
from airflow_torch.sources.tables.detect import TableFinder
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location, protocol_of
from airflow_torch.workspace.layout import UNFINISHED_MARKER


def dataset_uri(reference: Any) -> str:
    """The URI in an operator's result, a path or a Dataset."""
    if isinstance(reference, Dataset):
        return reference.uri
    uri = reference.get("uri") if isinstance(reference, Mapping) else reference
    if not isinstance(uri, str | os.PathLike) or not os.fspath(uri).strip():
        raise ConfigurationError(
            f"dataset must be an operator's result, its uri, or a path to Parquet, not {reference!r}."
        )
    if os.fspath(uri).startswith("{"):
        raise ConfigurationError(
            "dataset is a result that a template turned into text. Pass task.output, or the result's 'uri'."
        )
    return os.fspath(uri)


def open_dataset(result_or_uri: Any, storage_options: Mapping[str, Any] | None = None) -> Dataset:
    """Open what an operator wrote, plain Parquet (a file, a folder or a glob), or a Delta or Iceberg table.

    :param result_or_uri: an operator's result, its `uri`, or a path
    :param storage_options: passed to fsspec; in a rank, for the task's own datasets, by default the task's
    """
    if isinstance(result_or_uri, Dataset):
        return result_or_uri
    uri = dataset_uri(result_or_uri)
    if storage_options is None and uri in task_datasets().values():
        location = locate(uri, task_credentials())
    else:
        location = Location.parse(uri, storage_options)
    return open_location(location, json.loads(os.environ.get(SNAPSHOT, "{}")).get(location.uri, {}))


def open_location(location: Location, table_version: Mapping[str, str]) -> Dataset:
    """`table_version` is that of a table which was opened before, or empty for its newest snapshot."""
    if protocol_of(location.uri) == "iceberg":
        raise ConfigurationError(
            f"Only an operator can ask the catalog for {location}. Pass it as the task's dataset, and open "
            f"{DATASET} here; or name the table's metadata file."
        )
    if (location / MANIFEST_NAME).exists():
        return Dataset(location.uri, location, Manifest.read(location))
    if (location / UNFINISHED_MARKER).exists():
        raise DamagedDataError(
            f"{location} has no {MANIFEST_NAME}: the task that wrote it did not finish, or a cleanup has "
            "removed it. Run that task again."
        )
    return _open_plain(location, table_version)


def _open_plain(source: Location, table_version: Mapping[str, str]) -> Dataset:
    """Parquet files that we did not write, or a table's, as a dataset with one split, `train`."""
    try:
        listing = list_files(source, "parquet", table_version, TableFinder())
    except EmptySourceError:
        raise ConfigurationError(
            f"There is no dataset at {source}: it has no manifest and no Parquet file. Pass an operator's "
            "result, its uri, or a path to Parquet or to a table."
        ) from None
    if listing.snapshot:
        return table_dataset(source.uri, listing.folder, listing.snapshot)
    entries, files = listing.files or [], listing.pieces
    footers = read_footers("parquet", files, with_extents=True)
    check_same_columns(files, footers)
    schema, constants = _with_partitions(merge_schemas("parquet", files, footers), files)
    shards = []
    for entry, footer, values in zip(entries, footers, constants, strict=True):
        path = entry.location.relative_to(listing.folder)
        blocks = tuple(Block(*extent, None) for extent in footer.extents)
        shards.append(Shard(path, entry.size, None, blocks, partition=values, revision=entry.revision))
    if listing.manifest:
        fingerprint, details = listing.manifest.fingerprint, listing.manifest.details
    else:
        fingerprint, details = digest([[one.location.uri, one.size, one.revision] for one in entries]), {}
    splits = {"train": [shard for shard in shards if shard.rows]}
    manifest = Manifest("parquet", fingerprint, schema, splits, details=details)
    return Dataset(source.uri, listing.folder, manifest)


def _with_partitions(schema: pa.Schema, files: list[Piece]) -> tuple[pa.Schema, list[dict[str, Any]]]:
    """The columns of `name=value` folders follow the files' own, with each file's values."""
    stored, columns = set(map(str.lower, schema.names)), {}
    for name, kind in partition_types(piece.partition for piece in files).items():
        if name.lower() not in stored:
            texts = pa.array([piece.partition.get(name) for piece in files], pa.string())
            columns[name] = texts.cast(pa.int64() if kind == pa.int32() else kind)  # as torch takes ids
    values = pa.table(columns)
    return pa.schema([*schema, *values.schema]), values.to_pylist() or [{} for _ in files]
