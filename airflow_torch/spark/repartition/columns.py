"""Checks a frame's columns, and the names that refer to them, before any row is read."""

from collections import Counter

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.contracts.arguments import nearest
from airflow_torch.datasets.limits import check_column_count, check_nesting
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.spark.failures import reasons
from airflow_torch.spark.repartition.plan import Plan


def check_columns(frame: DataFrame, plan: Plan) -> None:
    _check_names(frame.columns, plan)
    for column in frame.schema:
        _check_type(column.name, column.dataType, 0)
    for split, predicate in zip(plan.splits.names, plan.splits.predicates, strict=False):
        try:
            _ = frame.select(F.expr(predicate)).schema
        except AnalysisException as error:
            raise ConfigurationError(
                f"The predicate of split {split!r}, {predicate!r}, cannot be used: {reasons(error)}"
            ) from None


def _check_names(columns: list[str], plan: Plan) -> None:
    if not columns:
        raise DataError("The source is empty: it has no columns. Check the source, and what refine selects.")
    check_column_count(len(columns), "The source")
    counts = Counter(name.lower() for name in columns)
    if repeated := [name for name in columns if counts[name.lower()] > 1]:
        raise ConfigurationError(
            f"Each column needs a name of its own, and {repeated[0]!r} is used {counts[repeated[0].lower()]} "
            "times. Rename or drop the others in refine."
        )
    for name in plan.key:
        if name.lower() not in counts:
            raise ConfigurationError(f"key names {name!r}, which is not a column. {nearest(name, columns)}")


def _check_type(name: str, kind: T.DataType, levels: int) -> None:
    check_nesting(name, levels, "The source")
    inner: list[T.DataType] = []
    if isinstance(kind, T.UserDefinedType):
        _check_type(name, kind.sqlType(), levels)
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
        _check_type(name, child, levels + 1)
