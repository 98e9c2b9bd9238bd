"""Which of a frame's columns can go into Parquet, and as which types."""

from collections import Counter

import pyarrow as pa
from pyspark.sql import types as T

from airflow_torch.datasets.limits import check_column_count, check_nesting
from airflow_torch.errors import ConfigurationError, DataError


def check_column_names(columns: list[str]) -> None:
    if not columns:
        raise DataError("The source is empty: it has no columns. Check the source, and what refine selects.")
    check_column_count(len(columns), "The source")
    counts = Counter(name.lower() for name in columns)
    if repeated := [name for name in columns if counts[name.lower()] > 1]:
        raise ConfigurationError(
            f"Each column needs a name of its own, and {repeated[0]!r} is used {counts[repeated[0].lower()]} "
            "times. Rename or drop the others in refine."
        )


def check_column_type(name: str, kind: T.DataType, levels: int = 0) -> None:
    check_nesting(name, levels, "The source")
    inner: list[T.DataType] = []
    if isinstance(kind, T.UserDefinedType):
        check_column_type(name, kind.sqlType(), levels)
    elif isinstance(kind, T.YearMonthIntervalType | T.CalendarIntervalType) or kind == T.StructType():
        raise ConfigurationError(
            f"Column {name!r} holds the type {kind.simpleString()}, which Parquet cannot store. "
            "Turn it into numbers or drop it, in refine."
        )
    elif isinstance(kind, T.StructType):
        inner = [field.dataType for field in kind]
    elif isinstance(kind, T.ArrayType):
        inner = [kind.elementType]
    elif isinstance(kind, T.MapType):
        inner = [kind.keyType, kind.valueType]
    for child in inner:
        check_column_type(name, child, levels + 1)


def parquet_type(kind: pa.DataType) -> pa.DataType:
    """In UTC, whatever the session's zone, and nullable: Spark puts nulls in the fields of a null struct."""
    if pa.types.is_timestamp(kind) and kind.tz:
        return pa.timestamp(kind.unit, "UTC")
    if pa.types.is_struct(kind):
        return pa.struct([_storable_field(member) for member in kind])
    if pa.types.is_map(kind):
        return pa.map_(parquet_type(kind.key_type), _storable_field(kind.item_field))
    return pa.list_(_storable_field(kind.value_field)) if pa.types.is_list(kind) else kind


def _storable_field(member: pa.Field) -> pa.Field:
    return member.with_type(parquet_type(member.type)).with_nullable(True)
