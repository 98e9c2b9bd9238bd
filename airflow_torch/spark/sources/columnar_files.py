"""Parquet and ORC as DataFrames. Spark's own reader gets the files that it reads as Arrow would."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from airflow_torch.datasets.schema_alignment import ColumnMapping, align_to_schema
from airflow_torch.errors import ConfigurationError
from airflow_torch.sources import columnar
from airflow_torch.sources.columnar import Footer
from airflow_torch.sources.listing import Listing, unique_files
from airflow_torch.sources.pieces import Piece, group_into_tasks
from airflow_torch.spark.internals import from_arrow_schema, to_arrow_type
from airflow_torch.spark.sources.spark_readers import LISTING_OPTIONS, can_open, spark_frame, union_frames
from airflow_torch.spark.sources.task_frames import ReadContext

# These choose among the files or excuse some, which only Spark does.
_SPARK_OPTIONS = {*LISTING_OPTIONS, "ignorecorruptfiles", "ignoremissingfiles"}
_NEAREST_SPARK_TYPE = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    **dict.fromkeys((pa.null(), pa.large_string(), pa.string_view()), pa.string()),
    **dict.fromkeys((pa.large_binary(), pa.binary_view()), pa.binary()),
}


def columnar_frame(context: ReadContext, listings: list[Listing]) -> DataFrame:
    needs_spark = context.source.options.keys() & _SPARK_OPTIONS
    if any(one.files is None for one in listings) or (needs_spark and can_open(listings)):
        return spark_frame(context, listings)
    if unused := [name for name in LISTING_OPTIONS if name in context.source.options]:
        raise ConfigurationError(
            f"The option {unused[0]} has no effect on {listings[0].location}. Choose the files with a glob."
        )
    parts = [(name, unique_files(alike)) for name, alike in groupby(listings, lambda one: one.format)]
    footers = [context.source.read_footers(name, files) for name, files in parts]
    if can_open(listings) and _are_alike(unique_files(listings), [one for part in footers for one in part]):
        return spark_frame(context, listings)
    return union_frames(
        _files_frame(context, *part, found) for part, found in zip(parts, footers, strict=True)
    )


def _fields(footers: Sequence[Footer]) -> set[tuple[str, pa.DataType]]:
    schemas = {id(one.schema): one.schema for one in footers}  # most files share one, which may be wide
    return {(field.name, field.type) for schema in schemas.values() for field in schema}


def _are_alike(files: Sequence[Piece], footers: Sequence[Footer]) -> bool:
    """Spark widens no type, and prefers a folder's value to a stored column of its name."""
    names = [name.lower() for name, _ in _fields(footers)]
    names += {name.lower() for piece in files for name in piece.partition}
    return len(set(names)) == len(names) and all(one.is_common for one in footers)


def _files_frame(
    context: ReadContext, format_name: str, files: list[Piece], footers: list[Footer]
) -> DataFrame:
    names = {name.lower() for name, _ in _fields(footers)}
    partitions = {name: kind for name, kind in context.partitions(files).items() if name.lower() not in names}
    if (given := context.schema) is None:
        own = columnar.merge_schemas(format_name, files, footers)
        stored = spark_schema(own, columnar.instant_columns(footers))
    else:
        stored = T.StructType([f for f in given if f.name.lower() not in map(str.lower, partitions)])
        own = pa.schema(to_arrow_type(stored))
    read = partial(read_columns, format_name, own, None, pa.schema(to_arrow_type(stored)))
    tasks = group_into_tasks(files, lambda _: True)
    return context.frame(tasks, read, stored, partitions, prunes=True)


def read_columns(
    format_name: str,
    own: pa.Schema,
    stored: Mapping[str, ColumnMapping] | None,
    for_spark: pa.Schema,
    piece: Piece,
) -> Iterator[list[pa.Array]]:
    """First in the types that the loader gives, and then in Spark's."""
    for rows in columnar.read_tables(format_name, piece, own, stored):
        if format_name == "orc":  # Spark's own reader cuts its nanoseconds too
            cuts = (pc.CastOptions(kind, allow_time_truncate=True) for kind in for_spark.types)
            rows = pa.table(
                [one.cast(options=cut) for one, cut in zip(rows.columns, cuts, strict=True)], for_spark.names
            )
        for batch in align_to_schema(rows, for_spark, {}, {}, str(piece.file)).to_batches():
            yield batch.columns


def spark_schema(schema: pa.Schema, instants: frozenset[str]) -> T.StructType:
    fields: list[T.StructField] = []
    for field in schema:
        column = pa.schema([(field.name, _spark_type(field.type, field.name in instants))])
        try:
            fields += from_arrow_schema(column)
        except PySparkException:
            raise ConfigurationError(
                f"Spark has no type for the column {field.name!r}, which is {field.type}. Leave it out of "
                "source_schema, or give it another type there, such as STRING."
            ) from None
    return T.StructType(fields)


def _spark_type(kind: pa.DataType, is_instant: bool) -> pa.DataType:
    inner = partial(_spark_type, is_instant=is_instant)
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
        return pa.timestamp("us", "UTC" if kind.tz or is_instant else None)
    if pa.types.is_decimal(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string()
    return pa.binary() if pa.types.is_fixed_size_binary(kind) else _NEAREST_SPARK_TYPE.get(kind, kind)
