"""Reads a snapshot of an Iceberg table. The only module that uses pyiceberg's readers of metadata."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import FileScanTask, StaticTable, Table
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import ListType, MapType, NestedField

from airflow_torch.datasets.schema_alignment import ColumnMapping, deletion_bitmap
from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError
from airflow_torch.settings.arguments import as_int
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.tables.iceberg_io import LocationIO
from airflow_torch.sources.tables.snapshot import (
    USE_SPARK_CATALOG,
    Snapshot,
    check_options,
    locate_table_file,
    parse_time,
)
from airflow_torch.storage.location import Location

_OPTIONS = ("snapshot-id", "as-of-timestamp", "branch", "tag", "versionAsOf", "timestampAsOf")


def read_snapshot(metadata_file: Location, options: Mapping[str, str]) -> Snapshot:
    check_options(options, _OPTIONS, "Iceberg")
    try:
        return _read_snapshot(metadata_file, options)
    except AirflowTorchError:
        raise
    except FileNotFoundError as error:
        raise DataError(f"The Iceberg table of {metadata_file} lacks a file: {error}.") from None
    except (ValueError, NotImplementedError) as error:  # as for equality deletes
        raise ConfigurationError(
            f"The Iceberg table of {metadata_file} cannot be read here: {error}. {USE_SPARK_CATALOG}"
        ) from None


def _read_snapshot(metadata_file: Location, options: Mapping[str, str]) -> Snapshot:
    io = LocationIO({LocationIO.LOCATE: lambda uri: locate_table_file(metadata_file, uri)})
    metadata = FromInputFile.table_metadata(io.new_input(metadata_file.uri))
    # Not StaticTable.from_metadata, with which the table's own properties choose the class that opens files.
    table = StaticTable(("static",), metadata, metadata_file.uri, io, NoopCatalog("static"))
    scan = table.scan(snapshot_id=_choose_snapshot_id(table, options))
    columns, tasks, snapshot = scan.projection(), list(scan.plan_files()), scan.snapshot()
    schema = schema_to_pyarrow(columns, include_field_ids=False)
    if odd := next((task.file for task in tasks if task.file.file_format != FileFormat.PARQUET), None):
        raise NotImplementedError(f"it has {odd.file_format.value} files")
    names = {field.field_id: field.name for field in columns.fields}
    defaults = {
        field.name: field.initial_default for field in columns.fields if field.initial_default is not None
    }
    partitions = [dict(_partition(table, task.file, names, schema)) for task in tasks]
    deleted = _deleted_rows_by_task(metadata_file, tasks)
    files = [
        Piece(
            locate_table_file(metadata_file, task.file.file_path),
            task.file.file_size_in_bytes,
            defaults | values,
            deleted=gone,
            stored_rows=task.file.record_count,
        )
        for task, values, gone in zip(tasks, partitions, deleted, strict=True)
    ]
    aliases = dict(_aliases(table.name_mapping() or ()))
    return Snapshot(
        described={
            "format": "iceberg",
            "table": metadata.location,
            "snapshot_id": snapshot and snapshot.snapshot_id,
        },
        table_version={"metadata": metadata_file.uri, **options},
        schema=schema,
        stored={field.name: _stored_column(field, aliases) for field in columns.fields},
        partitions=[name for name in schema.names if tasks and all(name in values for values in partitions)],
        files=sorted(files, key=lambda piece: piece.file.uri),
    )


def _choose_snapshot_id(table: Table, options: Mapping[str, str]) -> int | None:
    for name, value in options.items():
        if name == "timestampasof":
            found = table.snapshot_as_of_timestamp(int(parse_time(value).timestamp() * 1000))
        elif name == "as-of-timestamp":
            found = table.snapshot_as_of_timestamp(as_int(name, value))
        elif name == "snapshot-id" or (name == "versionasof" and value.isdigit()):
            found = table.snapshot_by_id(as_int(name, value))
        else:
            found = table.snapshot_by_name(value)
        if found is None:
            raise ConfigurationError(
                f"The Iceberg table {table.location()} has no snapshot for {name}={value!r}. Its branches "
                f"and tags are {list(table.refs())}, and its newest ids "
                f"{[one.snapshot_id for one in table.snapshots()[-3:]]}."
            )
        return found.snapshot_id
    return None


def _partition(
    table: Table, file: DataFile, names: Mapping[int, str], schema: pa.Schema
) -> Iterator[tuple[str, Any]]:
    for index, field in enumerate(table.specs()[file.spec_id].fields):
        if isinstance(field.transform, IdentityTransform) and (name := names.get(field.source_id)):
            kind, value = schema.field(name).type, file.partition[index]
            yield name, pa.scalar(value, kind).as_py() if pa.types.is_temporal(kind) else value


def _deleted_rows_by_task(table: Location, tasks: list[FileScanTask]) -> list[bytes]:
    files = {file.file_path: file for task in tasks for file in task.delete_files}
    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(files, pool.map(partial(_read_deletes, table), files.values()), strict=True))
    nothing = np.empty(0, np.int64)

    def deleted_in(task: FileScanTask) -> bytes:
        positions = (found[one.file_path].get(task.file.file_path, nothing) for one in task.delete_files)
        return deletion_bitmap(np.concatenate([nothing, *positions]))

    return list(map(deleted_in, tasks))


def _read_deletes(table: Location, deletes: DataFile) -> dict[str, np.ndarray]:
    """The positions of the deleted rows, by the path of their data file."""
    content = locate_table_file(table, deletes.file_path).read_bytes()
    if deletes.file_format == FileFormat.PUFFIN:
        vectors = deletion_vectors_from_puffin_file(PuffinFile(content))
        return {one.referenced_data_file: one.to_vector().to_numpy() for one in vectors}
    rows = pq.read_table(
        pa.BufferReader(content), columns=["file_path", "pos"], read_dictionary=["file_path"]
    )
    groups = rows.unify_dictionaries().group_by("file_path").aggregate([("pos", "list")])
    return {
        path.as_py(): found.values.to_numpy()
        for path, found in zip(groups["file_path"], groups["pos_list"], strict=True)
    }


def _aliases(fields: Iterable[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    """The names that files without ids may have for each id."""
    for field in fields:
        yield field.field_id, field.names
        yield from _aliases(field.fields)


def _stored_column(field: NestedField, aliases: Mapping[int | None, list[str]]) -> ColumnMapping:
    kind = field.field_type
    if isinstance(kind, ListType):
        inner = [kind.element_field]
    else:
        inner = (
            [kind.key_field, kind.value_field] if isinstance(kind, MapType) else getattr(kind, "fields", [])
        )
    names = tuple(aliases.get(field.field_id, ()) if aliases else [field.name])
    return ColumnMapping(field.field_id, names, tuple(_stored_column(one, aliases) for one in inner))
