"""A snapshot of a Delta or Iceberg table as a DataFrame."""

from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.pieces import group_into_tasks
from airflow_torch.sources.tables.snapshot import Snapshot
from airflow_torch.spark.internals import to_arrow_type
from airflow_torch.spark.sources.columnar_files import read_columns, spark_schema
from airflow_torch.spark.sources.task_frames import NUMBER, ReadContext


def table_frame(context: ReadContext, snapshot: Snapshot) -> DataFrame:
    if context.source.schema is not None:
        raise ConfigurationError(
            "A table has its own columns. Leave source_schema out, and change them in refine."
        )
    schema, metadata = spark_schema(snapshot.schema, frozenset()), context.partitions([])
    # Spark gets a partition's value as text.
    partitions = {
        f.name: f.dataType for f in schema if f.name in snapshot.partitions and f.dataType != T.BinaryType()
    }
    stored = T.StructType([field for field in schema if field.name not in partitions] or schema.fields[:1])
    partitions = {name: kind for name, kind in partitions.items() if name not in stored.names}
    own = pa.schema([snapshot.schema.field(name) for name in stored.names])
    read = partial(read_columns, "parquet", own, snapshot.stored, pa.schema(to_arrow_type(stored)))
    tasks = group_into_tasks(snapshot.files, lambda _: True)
    frame = context.frame(tasks, read, stored, partitions | metadata, prunes=True)
    added = [*metadata, *([] if context.numbers is None else [NUMBER])]
    return frame.select(*(frame[f"`{name.replace('`', '``')}`"] for name in (*schema.names, *added)))
