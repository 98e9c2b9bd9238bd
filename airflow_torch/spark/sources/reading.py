"""Turns a source into DataFrames. Listings of different formats are read apart, and joined by name."""

import logging
from itertools import groupby

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.delimited.report import CsvReport
from airflow_torch.sources.formats import BINARY, COLUMNAR
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.tables.snapshot import Snapshot
from airflow_torch.spark.sources.binary_files import binary_frame
from airflow_torch.spark.sources.columnar_files import columnar_frame, table_frame
from airflow_torch.spark.sources.conll_files import conll_frame
from airflow_torch.spark.sources.csv_files import CsvFiles, why_sparks_reader
from airflow_torch.spark.sources.jdbc import read_database
from airflow_torch.spark.sources.json_files import json_frame
from airflow_torch.spark.sources.spark_readers import spark_frame, united
from airflow_torch.spark.sources.task_frames import given_schema

log = logging.getLogger(__name__)

# Otherwise, in Spark's own reader, a ragged row passes whenever its odd part is not needed.
READ_CONF = {
    "spark.sql.csv.parser.columnPruning.enabled": "false",
    "spark.sql.csv.filterPushdown.enabled": "false",
}

_READERS = {"columnar": columnar_frame, "json": json_frame, "conll": conll_frame, BINARY: binary_frame}


def read_source(
    session: SparkSession, source: Source, *, ordered: bool, report: CsvReport | None = None
) -> dict[str | None, DataFrame]:
    """A frame for each part of the source. With `ordered`, its rows are in the order of the listing."""
    report = report or CsvReport()
    tables = [listing for listing in source.all_listings if listing.format == "csv"]
    if report.max_bad_rows and not tables:
        raise ConfigurationError("max_bad_rows has an effect only on CSV. Leave it out.")
    if source.jdbc:
        return {None: read_database(session, source.jdbc)}
    if source.table is not None:
        return {None: session.read.options(**source.options).table(source.table)}
    if source.sql is not None:
        return {None: session.sql(source.sql)}
    schema = given_schema(source)
    csv = _csv_files(session, tables, source, schema, report)

    def frame(reader: str | Snapshot, listings: list[Listing]) -> DataFrame:
        if isinstance(reader, Snapshot):
            return table_frame(session, reader, source)
        if reader == "csv" and csv:
            return csv.frame(listings)
        return _READERS.get(reader, spark_frame)(session, listings, source, ordered=ordered)

    return {
        split: united(frame(reader, list(alike)) for reader, alike in groupby(listings, _reader))
        for split, listings in source.listings.items()
    }


def _reader(listing: Listing) -> str | Snapshot:
    return listing.snapshot or ("columnar" if listing.format in COLUMNAR else listing.format)


def _csv_files(
    session: SparkSession,
    tables: list[Listing],
    source: Source,
    schema: T.StructType | None,
    report: CsvReport,
) -> CsvFiles | None:
    if not tables:
        return None
    if reason := why_sparks_reader(tables, source, report):
        log.warning(
            "Spark's own reader takes the CSV files, since %s. It detects no dialect, and reads 00123 as "
            "123: state the dialect in options, and the types in source_schema.",
            reason,
        )
        return None
    return CsvFiles(session, tables, source, schema, report)
