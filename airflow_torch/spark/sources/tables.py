"""A snapshot of a Delta or Iceberg table as a DataFrame."""

from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.listing import Source
from airflow_torch.sources.pieces import group_into_tasks
from airflow_torch.sources.tables.snapshot import Snapshot
from airflow_torch.spark.arrow_types import to_arrow_type
from airflow_torch.spark.sources.columnar_files import read_columns, spark_schema
from airflow_torch.spark.sources.task_frames import metadata_column, task_frame


def table_frame(session: SparkSession, snapshot: Snapshot, source: Source) -> DataFrame:
    if source.schema is not None:
        raise ConfigurationError(
            "A table has its own columns. Leave source_schema out, and change them in refine."
        )
    schema, metadata = spark_schema(snapshot.schema, frozenset()), metadata_column(source)
    # Spark gets a partition's value as text.
    partitions = {
        f.name: f.dataType for f in schema if f.name in snapshot.partitions and f.dataType != T.BinaryType()
    }
    stored = T.StructType([field for field in schema if field.name not in partitions] or schema.fields[:1])
    partitions = {name: kind for name, kind in partitions.items() if name not in stored.names}
    own = pa.schema([snapshot.schema.field(name) for name in stored.names])
    read = partial(read_columns, "parquet", own, snapshot.stored, pa.schema(to_arrow_type(stored)))
    tasks = group_into_tasks(snapshot.files, lambda _: True)
    frame = task_frame(session, tasks, read, stored, partitions | metadata, prunes=source.is_filtered)
    return frame.select(*(frame[f"`{name.replace('`', '``')}`"] for name in (*schema.names, *metadata)))
