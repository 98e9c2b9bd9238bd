"""Reads Parquet and ORC where Spark cannot: each task fetches its own pieces in Python."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources import columnar
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.spark.columns import arrow_type
from airflow_torch.spark.sources.task_frames import partitions_of, task_frame

_UNSUPPORTED = ("pathglobfilter", "modifiedbefore", "modifiedafter", "recursivefilelookup")


def fetched_frame(
    session: SparkSession,
    format_name: str,
    files: Sequence[Piece],
    options: dict[str, str],
    schema: T.StructType | None,
) -> DataFrame:
    """What Spark's reader would give for Parquet or ORC, with the rows in the order of `files`."""
    if unsupported := [name for name in _UNSUPPORTED if name in options]:
        raise ConfigurationError(
            f"The option {unsupported[0]} has no effect on {files[0].file}. Choose the files with a glob."
        )
    partitions = partitions_of(files, schema)
    if schema is None:
        schema = from_arrow_schema(columnar.merged_schema(format_name, files), prefer_timestamp_ntz=True)
    stored = _stored(schema, list(partitions))
    read = partial(columnar.batches, format_name, schema=pa.schema(arrow_type(stored)))
    return task_frame(session, into_tasks(files, lambda _: True), read, stored, partitions=partitions)


def _stored(schema: T.StructType, partitions: list[str]) -> T.StructType:
    """A partition's value wins over a stored column of its name."""
    skipped = {name.lower() for name in partitions}
    return T.StructType([T.StructField(f.name, f.dataType) for f in schema if f.name.lower() not in skipped])
