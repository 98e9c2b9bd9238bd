"""CSV as DataFrames. Spark's tasks read twice: to check each row and find the types, then to convert."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited.columns import choose_columns
from airflow_torch.sources.delimited.options import OWN_OPTIONS, needs_spark, parse_options
from airflow_torch.sources.delimited.report import CsvReport
from airflow_torch.sources.delimited.survey import Mapper, survey
from airflow_torch.sources.delimited.table import TableReader
from airflow_torch.sources.formats import HADOOP_CODECS
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.spark.columns import arrow_type
from airflow_torch.spark.mapping import map_on_spark
from airflow_torch.spark.sources.task_frames import files_of, partitions_of, task_frame

# Up to here, starting a Spark job takes longer than the first pass does.
SMALL_BYTES = 1 << 20
_FEW_FILES = 200


def why_sparks_reader(listings: Sequence[Listing], source: Source, report: CsvReport) -> str | None:
    """None where these CSV files can be read with detection."""
    files = [entry.location for listing in listings for entry in listing.files or ()]
    if any(listing.files is None for listing in listings):
        reason = "only Spark can reach the store"
    elif option := needs_spark(source.options):
        reason = f"only Spark knows the option {option}"
    elif packed := next((file for file in files if file.name.endswith(HADOOP_CODECS)), None):
        reason = f"only Spark can unpack {packed}"
    else:
        return None
    if any(listing.must_be_fetched for listing in listings):
        raise ConfigurationError(
            f"The source cannot be read: {reason}, and Spark cannot reach {listings[0].location}. "
            "Do without it, or copy the files to HDFS or a shared disk."
        )
    ours = [name for name in OWN_OPTIONS if name.lower() in source.options]
    if ours := ours + ["max_bad_rows"] * bool(report.max_bad_rows):
        raise ConfigurationError(f"{ours[0]} cannot be used here, since {reason}. Leave it out.")
    if source.schema is None and "inferschema" not in source.options:
        raise ConfigurationError(
            f"Spark's own reader must take the CSV files, since {reason}, and it would read 00123 as 123. "
            "State the types in source_schema, or pass options={'inferSchema': True} to accept its guesses."
        )
    return reason


class CsvFiles:
    """All CSV files of a source, so that every split gets the same types."""

    def __init__(
        self,
        session: SparkSession,
        listings: Sequence[Listing],
        source: Source,
        schema: T.StructType | None,
        report: CsvReport,
    ) -> None:
        self._session = session
        options = replace(
            parse_options(source.options, report.max_bad_rows),
            session_zone=session.conf.get("spark.sql.session.timeZone") or "UTC",
            declared=None if schema is None else tuple((f.name, _arrow_type(f.dataType)) for f in schema),
        )
        files = list({piece.file: piece for piece in files_of(listings)}.values())
        is_small = len(files) <= _FEW_FILES and sum(piece.size for piece in files) <= SMALL_BYTES
        on_spark: Mapper = partial(map_on_spark, session, code=None)
        surveyed = survey(files, options, map if is_small else on_spark)
        if not surveyed:
            raise DataError(f"The source is empty: {files[0].file} has no rows. Check what fills it.")
        columns = choose_columns(surveyed, options)
        report.record(surveyed, columns, options)
        self._reader = TableReader(surveyed, columns, options)
        self._partitions = partitions_of(files, source)

    def frame(self, listings: Sequence[Listing]) -> DataFrame:
        """The rows are in the order of the listings."""
        schema = from_arrow_schema(self._reader.schema, prefer_timestamp_ntz=True)
        tasks = self._reader.tasks(files_of(listings))
        return task_frame(self._session, tasks, self._reader.read, schema, partitions=self._partitions)


def _arrow_type(kind: T.DataType) -> pa.DataType:
    return pa.string() if isinstance(kind, T.CharType | T.VarcharType) else arrow_type(kind)
