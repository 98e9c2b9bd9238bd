"""CSV as DataFrames. Spark's tasks read twice: to check each row and find the types, then to convert."""

import logging
from dataclasses import replace
from functools import partial

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited.columns import choose_columns
from airflow_torch.sources.delimited.options import OWN_OPTIONS, needs_spark, parse_options
from airflow_torch.sources.delimited.scan import scan_piece
from airflow_torch.sources.delimited.table import TableReader
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.read_report import ReadReport
from airflow_torch.spark.columns import arrow_type
from airflow_torch.spark.sources.spark_readers import why_only_spark
from airflow_torch.spark.sources.task_frames import (
    Framer,
    files_of,
    first_pass,
    given_schema,
    partitions_of,
    task_frame,
)

log = logging.getLogger(__name__)


def is_for_spark(listings: list[Listing], source: Source, report: ReadReport) -> bool:
    """Whether Spark's own reader must take these files, and the user has accepted what that means."""
    if (reason := why_only_spark(listings, needs_spark(source.options))) is None:
        return False
    ours = [name for name in OWN_OPTIONS if name.lower() in source.options]
    if ours := ours + ["max_bad_rows"] * bool(report.max_bad_rows):
        raise ConfigurationError(f"{ours[0]} cannot be used here, since {reason}. Leave it out.")
    if source.schema is None and "inferschema" not in source.options:
        raise ConfigurationError(
            f"Spark's own reader must take the CSV files, since {reason}, and it would read 00123 as 123. "
            "State the types in source_schema, or pass options={'inferSchema': True} to accept its guesses."
        )
    log.warning(
        "Spark's own reader takes the CSV files, since %s. It detects no dialect, and reads 00123 as 123: "
        "state the dialect in options, and the types in source_schema.",
        reason,
    )
    return True


def csv_framer(
    session: SparkSession, listings: list[Listing], source: Source, report: ReadReport
) -> Framer | None:
    if is_for_spark(listings, source, report):
        return None
    files, given = files_of(listings), given_schema(source)
    options = replace(
        parse_options(source.options, report.max_bad_rows),
        session_zone=session.conf.get("spark.sql.session.timeZone") or "UTC",
        declared=None if given is None else tuple((f.name, _arrow_type(f.dataType)) for f in given),
    )
    if not (surveyed := scan_piece(files, options, partial(first_pass, session))):
        raise DataError(f"The source is empty: {files[0].file} has no rows. Check what fills it.")
    columns = choose_columns(surveyed, options)
    report.record_csv(surveyed, columns, options)
    reader, partitions = TableReader(surveyed, columns, options), partitions_of(files, source)
    schema = from_arrow_schema(reader.schema, prefer_timestamp_ntz=True)
    return lambda part: task_frame(session, reader.tasks(files_of(part)), reader.read, schema, partitions)


def _arrow_type(kind: T.DataType) -> pa.DataType:
    return pa.string() if isinstance(kind, T.CharType | T.VarcharType) else arrow_type(kind)
