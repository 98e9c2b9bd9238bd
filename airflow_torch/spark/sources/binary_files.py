"""A row for each file, from Spark's binaryFile source. Python fetches where Spark has no jar."""

from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.spark.sources.spark_readers import spark_frame
from airflow_torch.spark.sources.task_frames import files_of, given_schema, partitions_of, task_frame

LARGEST_FILE = 1 << 30

_SCHEMA = (
    T.StructType()
    .add("path", T.StringType())
    .add("modificationTime", T.TimestampType())
    .add("length", T.LongType())
    .add("content", T.BinaryType())
)


def binary_frame(
    session: SparkSession, listings: list[Listing], source: Source, *, ordered: bool
) -> DataFrame:
    if not all(listing.must_be_fetched for listing in listings):
        return spark_frame(session, listings, source, given_schema(source), ordered=ordered)
    files = files_of(listings)
    is_flat = source.options.get("recursivefilelookup", "").lower() == "true"
    unused = sorted(source.options.keys() - {"recursivefilelookup"})
    if unused or source.schema is not None:
        raise ConfigurationError(
            f"{unused[0] if unused else 'source_schema'} has no effect on {files[0].file}. "
            "Choose the files with a glob, and the columns in refine."
        )
    if large := next((piece for piece in files if piece.size > LARGEST_FILE), None):
        raise DataError(
            f"A binary file becomes one row, so it may have {LARGEST_FILE >> 30} GiB, and {large.file} has "
            f"{large.size:,} bytes. Leave it out with a glob."
        )
    partitions = {} if is_flat else partitions_of(files)
    return task_frame(session, into_tasks(files, lambda _: False), _row, _SCHEMA, partitions=partitions)


def _row(piece: Piece) -> Iterator[list[pa.Array]]:
    with piece.open() as stream:
        content = stream.read()
    time = pa.nulls(1, pa.timestamp("us", "UTC"))  # not every store tells it
    yield [pa.array([str(piece.file)]), time, pa.array([len(content)]), pa.array([content], pa.binary())]
