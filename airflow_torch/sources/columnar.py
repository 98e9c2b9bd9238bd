"""Reads Parquet and ORC with Arrow, into the types that Spark's own readers would give."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import orc

from airflow_torch.errors import AirflowTorchError, DataError
from airflow_torch.sources.pieces import Piece

_BATCH_BYTES = 8 << 20
_LARGEST_BUFFERED_GROUP = 256 << 20
_SPARK_HAS = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    **dict.fromkeys((pa.large_string(), pa.string_view()), pa.string()),
    **dict.fromkeys((pa.large_binary(), pa.binary_view()), pa.binary()),
}


def merged_schema(format_name: str, files: Sequence[Piece]) -> pa.Schema:
    """Every column of every file. Only their footers are read."""
    with ThreadPoolExecutor(16) as pool:
        schemas = list(pool.map(partial(_schema, format_name), files))
    merged = schemas[0]
    for piece, schema in zip(files, schemas, strict=True):
        try:
            merged = merged if schema == merged else pa.unify_schemas([merged, schema])
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise DataError(
                f"{piece.file} differs from the files before it: {error}. Rewrite it, or pass source_schema."
            ) from error
    return merged


def batches(format_name: str, piece: Piece, schema: pa.Schema) -> Iterator[list[pa.Array]]:
    """The columns of `schema`, some rows at a time. One that the file lacks is null."""
    read = _parquet_batches if format_name == "parquet" else _orc_batches
    with _naming(piece, format_name), piece.open() as stream:
        for batch in read(stream, piece, {name.lower() for name in schema.names}):
            found = {
                name.lower(): column for name, column in zip(batch.schema.names, batch.columns, strict=True)
            }
            yield [
                _cast(found[field.name.lower()], field, piece, truncates=format_name == "orc")
                if field.name.lower() in found
                else pa.nulls(batch.num_rows, field.type)
                for field in schema
            ]


def _cast(values: pa.Array, field: pa.Field, piece: Piece, *, truncates: bool) -> pa.Array:
    """Spark's own reader cuts ORC's nanoseconds, and takes none from Parquet."""
    try:
        return pc.cast(values, options=pc.CastOptions(field.type, allow_time_truncate=truncates))
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {field.name!r} of {piece.file} has a value that {field.type} cannot hold ({error}). "
            "Give it another type in source_schema, such as BIGINT for nanoseconds."
        ) from None


def _parquet_batches(stream: Any, piece: Piece, wanted: set[str]) -> Iterator[pa.RecordBatch]:
    footer = pq.read_metadata(stream)
    for index in piece.share(footer.num_row_groups):
        group = footer.row_group(index)
        file = pq.ParquetFile(
            stream,
            metadata=footer,
            pre_buffer=group.total_byte_size < _LARGEST_BUFFERED_GROUP,
            buffer_size=1 << 20,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )
        rows = max(1, min(65_536, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))
        yield from file.iter_batches(rows, [index], _among(file.schema_arrow, wanted), use_threads=False)


def _orc_batches(stream: Any, piece: Piece, wanted: set[str]) -> Iterator[pa.RecordBatch]:
    file = orc.ORCFile(stream)
    for index in piece.share(file.nstripes):
        stripe = file.read_stripe(index, _among(file.schema, wanted))
        rows = max(1, _BATCH_BYTES * stripe.num_rows // max(stripe.nbytes, 1))
        yield from (stripe.slice(start, rows) for start in range(0, stripe.num_rows, rows))


def _among(schema: pa.Schema, wanted: set[str]) -> list[str]:
    return [name for name in schema.names if name.lower() in wanted] or schema.names[:1]


def _schema(format_name: str, piece: Piece) -> pa.Schema:
    with _naming(piece, format_name), piece.file.open() as stream:
        if format_name == "orc":
            schema, has_instants = orc.ORCFile(stream).schema, True
        else:
            file = pq.ParquetFile(stream)
            schema, has_instants = file.schema_arrow, any(c.physical_type == "INT96" for c in file.schema)
    return pa.schema([(field.name, _spark_type(field.type, has_instants)) for field in schema])


def _spark_type(kind: pa.DataType, has_instants: bool) -> pa.DataType:
    """Arrow gives Hive's timestamps in nanoseconds with no zone, and Spark takes them for instants."""
    inner = partial(_spark_type, has_instants=has_instants)
    if isinstance(kind, pa.BaseExtensionType):
        return inner(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return inner(kind.value_type)
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_type), inner(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, inner(field.type)) for field in kind])
    if hasattr(kind, "value_field"):  # any kind of list
        return pa.list_(inner(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", "UTC" if kind.tz or (has_instants and kind.unit == "ns") else None)
    return pa.binary() if pa.types.is_fixed_size_binary(kind) else _SPARK_HAS.get(kind, kind)


@contextmanager
def _naming(piece: Piece, format_name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OSError) as error:
        # Arrow reports bad pages as an OSError with no errno.
        if isinstance(error, AirflowTorchError) or getattr(error, "errno", None):
            raise
        raise DataError(
            f"{piece.file} cannot be read as {format_name}: {error} "
            "Restore or remove it, or check source_schema."
        ) from error
