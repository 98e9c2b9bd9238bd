"""A snapshot of a Delta table, from deltalake."""

import json
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from airflow_torch.datasets.schema_alignment import ColumnMapping, deletion_bitmap
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.settings.arguments import as_int
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.tables.snapshot import (
    USE_SPARK_CATALOG,
    Snapshot,
    check_options,
    locate_table_file,
    parse_time,
)
from airflow_torch.storage.deltalake_options import deltalake_uri_and_options
from airflow_torch.storage.location import Location

# The protocol binds a reader to refuse a table with any other.
_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}


def read_snapshot(root: Location, options: Mapping[str, str]) -> Snapshot:
    check_options(options, ("versionAsOf", "timestampAsOf"), "Delta")
    try:
        table = _load_table(root, options)
        if unknown := sorted(set(table.protocol().reader_features or ()) - _FEATURES):
            raise ConfigurationError(f"The Delta table {root} uses {', '.join(unknown)}. {USE_SPARK_CATALOG}")
        files = _list_files(table, root)
    except DeltaError as error:
        raise DataError(f"The Delta table {root} cannot be read{_as_of(options)}: {error}") from None
    metadata, schema = table.metadata(), pa.schema(table.schema().to_arrow())
    mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    stored = {field.name: _stored_column(field, mode) for field in schema} if mode != "none" else {}
    described = {"format": "delta", "table": str(root), "version": table.version()}
    table_version = {"versionasof": str(table.version())}
    return Snapshot(
        described,
        table_version,
        pa.schema(map(_without_metadata, schema)),
        stored,
        metadata.partition_columns,
        files,
    )


def _as_of(options: Mapping[str, str]) -> str:
    return "".join(f" as of {value}" for value in options.values())


def _load_table(root: Location, options: Mapping[str, str]) -> DeltaTable:
    uri, storage = deltalake_uri_and_options(root)
    version = as_int("versionAsOf", options["versionasof"], minimum=0) if "versionasof" in options else None
    table = DeltaTable(uri, version, storage)
    if "timestampasof" in options:
        table.load_as_version(time := parse_time(options["timestampasof"]))
        # For a time before the first version, deltalake gives that one: rows from the future.
        commit = (root / f"_delta_log/{table.version():020}.json").read_bytes()
        made = (json.loads(line).get("commitInfo", {}).get("timestamp", 0) for line in commit.splitlines())
        if max(made) > time.timestamp() * 1000:
            raise ConfigurationError(
                f"The Delta table {root} has no version as old as {time}. Pass a later time."
            )
    return table


def _list_files(table: DeltaTable, root: Location) -> list[Piece]:
    actions = pa.table(table.get_add_actions())
    wanted = [
        name for name in ("path", "size_bytes", "num_records", "partition") if name in actions.column_names
    ]
    deleted = {
        _path(uri.as_py()): deletion_bitmap(np.flatnonzero(~np.asarray(kept.values)))
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
    }
    files, home = [], _path(table.table_uri).rstrip("/")
    for action in actions.select(wanted).to_pylist():
        path, is_absolute = unquote(action["path"]), ":/" in action["path"] or action["path"].startswith("/")
        gone = deleted.pop(_path(action["path"]) if is_absolute else f"{home}/{path}", b"")
        file = locate_table_file(root, path) if is_absolute else root / path
        partition, rows = action.get("partition") or {}, action.get("num_records")
        files.append(Piece(file, action["size_bytes"], partition, deleted=gone, stored_rows=rows))
    if deleted:
        raise DeltaError(
            f"it deletes rows of {min(deleted)}, which is not among its files. {USE_SPARK_CATALOG}"
        )
    return sorted(files, key=lambda piece: piece.file.uri)


def _path(uri: str) -> str:
    return unquote(urlsplit(uri).path)


def _stored_column(field: pa.Field, mode: str) -> ColumnMapping:
    metadata = field.metadata or {}
    number = metadata.get(b"delta.columnMapping.id") if mode == "id" else None
    name = metadata.get(b"delta.columnMapping.physicalName", b"").decode()
    return ColumnMapping(
        number and int(number), (name,), tuple(_stored_column(one, mode) for one in _children(field.type))
    )


def _children(kind: pa.DataType) -> list[pa.Field]:
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(index) for index in range(kind.num_fields)]


def _without_metadata(field: pa.Field) -> pa.Field:
    """Without the mapping, which would be wrong in a file of ours."""
    kind, inner = field.type, list(map(_without_metadata, _children(field.type)))
    if pa.types.is_struct(kind):
        kind = pa.struct(inner)
    elif inner:
        kind = pa.map_(*inner) if pa.types.is_map(kind) else pa.list_(*inner)
    return pa.field(field.name, kind, field.nullable)
