"""A row for each file, from Spark's binaryFile source. Python fetches what Spark cannot open."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.spark.sources.spark_readers import can_open, spark_frame
from airflow_torch.spark.sources.task_frames import files_of, partitions_of, spark_path, task_frame
from airflow_torch.storage.entries import changed_at

LARGEST_FILE = 1 << 30

_TIME = pa.timestamp("us", "UTC")
_SCHEMA = pa.schema({"path": "string", "modificationTime": _TIME, "length": "int64", "content": "binary"})


def binary_frame(
    session: SparkSession, listings: list[Listing], source: Source, *, ordered: bool
) -> DataFrame:
    if can_open(listings):
        return spark_frame(session, listings, source, ordered=ordered)
    patterns = _alternatives(source.options.get("pathglobfilter", "*"))
    files = [one for one in files_of(listings) if any(fnmatchcase(one.file.name, glob) for glob in patterns)]
    is_flat = source.options.get("recursivefilelookup", "").lower() == "true"
    unused = sorted(source.options.keys() - {"recursivefilelookup", "pathglobfilter"})
    if unused or source.schema is not None:
        raise ConfigurationError(
            f"{unused[0] if unused else 'source_schema'} has no effect on {listings[0].location}. "
            "Choose the files with a glob, and the columns in refine."
        )
    if large := next((piece for piece in files if piece.size > LARGEST_FILE), None):
        raise DataError(
            f"A binary file becomes one row, so it may have {LARGEST_FILE >> 30} GiB, and {large.file} has "
            f"{large.size:,} bytes. Leave it out with a glob."
        )
    partitions = partitions_of([] if is_flat else files, source)
    return task_frame(session, into_tasks(files), _row, from_arrow_schema(_SCHEMA), partitions)


def _alternatives(glob: str) -> list[str]:
    """Hadoop's globs know {jpg,png}."""
    if not (found := re.search(r"\{([^{}]*)\}", glob)):
        return [glob]
    return [one for word in found[1].split(",") for one in _alternatives(glob.replace(found[0], word, 1))]


def _row(piece: Piece) -> Iterator[list[pa.Array]]:
    with piece.open() as stream:
        content = stream.read()
    # Not every store tells it.
    changed = int(changed_at(piece.file) * 1e3) * 1000 if piece.file.is_local else None
    yield pa.record_batch([[spark_path(piece)], [changed], [len(content)], [content]], schema=_SCHEMA).columns
