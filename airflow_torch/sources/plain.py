"""Describes Parquet files that we did not write as a dataset with one split, `train`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.contracts.digests import digest
from airflow_torch.datasets.limits import check_schema
from airflow_torch.datasets.manifest import Block, Manifest, Shard, content_fingerprint
from airflow_torch.datasets.reader import INT96_UNIT
from airflow_torch.datasets.writer import row_group_extents
from airflow_torch.errors import ConfigurationError, DamagedDataError, DataError
from airflow_torch.sources.partitions import common_folder, is_hidden, partition_values
from airflow_torch.storage.location import FileEntry, Location
from airflow_torch.usage.holding import ours_around


def describe_plain(source: Location) -> tuple[Location, Manifest]:
    """The folder that the files lie under, and a manifest made from their footers."""
    entries = source.files()
    folder = common_folder(source, entries)
    entries = [entry for entry in entries if entry.location == source or not _is_hidden(entry, folder)]
    if not entries:
        raise ConfigurationError(
            f"There is no dataset at {source}: it has no manifest and no Parquet file. "
            "Pass an operator's result, its uri, or a path to Parquet."
        )
    with ThreadPoolExecutor(8) as pool:
        footers = list(pool.map(_read_footer, entries))
    paths = [entry.location.relative_to(folder) for entry in entries]
    schema = _common_schema(entries, [file_schema for file_schema, _ in footers])
    partitions = _partition_columns(paths, schema.names)
    shards = [
        Shard(path, entry.size, None, blocks, partition=_row(partitions, index), revision=entry.revision)
        for index, (path, entry, (_, blocks)) in enumerate(zip(paths, entries, footers, strict=True))
        if any(block.rows for block in blocks)
    ]
    schema = pa.schema([*schema, *(pa.field(name, values.type) for name, values in partitions.items())])
    listing = [[entry.location.uri, entry.size, entry.revision] for entry in entries]
    own = as_own_split(source, entries)
    fingerprint, details = (own.fingerprint, own.details) if own else (digest(listing), {})
    return folder, Manifest("parquet", fingerprint, schema, {"train": shards}, details=details)


def as_own_split(folder: Location, entries: list[FileEntry]) -> Manifest | None:
    """The manifest of these files alone, if they are a whole split of an operator's, as predictions are."""
    if folder.parent not in (dataset for _, dataset in ours_around(folder)):
        return None
    try:
        manifest = Manifest.read(folder.parent)
    except (FileNotFoundError, DamagedDataError):
        return None
    shards = sorted(manifest.splits.get(folder.name, ()), key=attrgetter("path"))
    is_whole = [(entry.location, entry.size) for entry in entries] == [
        (folder.parent / shard.path, shard.size) for shard in shards
    ]
    if not (is_whole and manifest.goes_by_content):
        return None
    splits = {"train": shards}
    return replace(manifest, fingerprint=content_fingerprint(splits, {}), splits=splits)


def _row(columns: dict[str, pa.Array], index: int) -> dict[str, object]:
    return {name: values[index].as_py() for name, values in columns.items()}


def _is_hidden(entry: FileEntry, folder: Location) -> bool:
    return any(map(is_hidden, entry.location.relative_to(folder).split("/")))


def _read_footer(entry: FileEntry) -> tuple[pa.Schema, tuple[Block, ...]]:
    try:
        with entry.location.open() as stream:
            file = pq.ParquetFile(stream, coerce_int96_timestamp_unit=INT96_UNIT)
            check_schema(file.schema_arrow, str(entry.location))
            blocks = tuple(Block(*extent, None) for extent in row_group_extents(file.metadata))
            return file.schema_arrow, blocks
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{entry.location} is not a whole Parquet file ({error}) "
            "Move it away, or read other formats with RepartitionOperator."
        ) from error


def _common_schema(entries: list[FileEntry], schemas: list[pa.Schema]) -> pa.Schema:
    common = schemas[0]
    for entry, schema in zip(entries, schemas, strict=True):
        clash = f"{entry.location} and {entries[0].location} differ"
        cure = "Rewrite them with one schema."
        if odd := sorted(set(schema.names) ^ set(common.names)):
            raise DataError(f"{clash}: only one has the columns {odd}. {cure}")
        try:
            common = pa.unify_schemas([common, schema], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise DataError(f"{clash}: {error}. {cure}") from error
    return common.remove_metadata()


def _partition_columns(paths: list[str], stored: list[str]) -> dict[str, pa.Array]:
    """A value per file for each `name=value` folder: integers or dates if that loses nothing, else text."""
    by_file = list(map(partition_values, paths))
    return {
        name: _typed_if_exact(pa.array([values.get(name) for values in by_file], pa.string()))
        for name in dict.fromkeys(name for values in by_file for name in values)
        if name not in stored
    }


def _typed_if_exact(values: pa.Array) -> pa.Array:
    for kind in pa.int64(), pa.date32():
        with suppress(pa.ArrowInvalid, OverflowError, ValueError):  # Python has no year 0
            typed = values.cast(kind)
            if [None if value is None else str(value) for value in typed.to_pylist()] == values.to_pylist():
                return typed
    return values
