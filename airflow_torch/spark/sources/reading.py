"""Turns a source into DataFrames. Listings of different formats are read apart, and joined by name."""

from itertools import groupby

from pyspark.sql import DataFrame, SparkSession

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.formats import BINARY, COLUMNAR
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.read_report import ReadReport
from airflow_torch.sources.tables.snapshot import Snapshot
from airflow_torch.spark.sources.binary_files import binary_frame
from airflow_torch.spark.sources.columnar_files import columnar_frame
from airflow_torch.spark.sources.conll_files import conll_framer
from airflow_torch.spark.sources.csv_files import csv_framer
from airflow_torch.spark.sources.jdbc import read_database
from airflow_torch.spark.sources.json_files import json_framer
from airflow_torch.spark.sources.spark_readers import spark_frame, united
from airflow_torch.spark.sources.tables import table_frame

# Otherwise, in Spark's own reader, a ragged row passes whenever its odd part is not needed.
READ_CONF = {
    "spark.sql.csv.parser.columnPruning.enabled": "false",
    "spark.sql.csv.filterPushdown.enabled": "false",
}

# Each sees the files of every split at once, so that all get the same columns. None leaves them to Spark.
_TEXT_READERS = {"csv": csv_framer, "json": json_framer, "conll": conll_framer}
_READERS = {"columnar": columnar_frame, BINARY: binary_frame}


def read_source(
    session: SparkSession, source: Source, *, ordered: bool, report: ReadReport | None = None
) -> dict[str | None, DataFrame]:
    """A frame for each part of the source. With `ordered`, its rows are in the order of the listing."""
    report = report or ReadReport()
    texts = {name: [one for one in source.all_listings if one.format == name] for name in _TEXT_READERS}
    if report.max_bad_rows and not texts["csv"]:
        raise ConfigurationError("max_bad_rows has an effect only on CSV. Leave it out.")
    if source.jdbc:
        return {None: read_database(session, source.jdbc)}
    if source.table is not None:
        return {None: session.read.options(**source.options).table(source.table)}
    if source.sql is not None:
        return {None: session.sql(source.sql)}
    framers = {
        name: _TEXT_READERS[name](session, found, source, report) for name, found in texts.items() if found
    }

    def frame(reader: str | Snapshot, listings: list[Listing]) -> DataFrame:
        if isinstance(reader, Snapshot):
            return table_frame(session, reader, source)
        if framer := framers.get(reader):
            return framer(listings)
        return _READERS.get(reader, spark_frame)(session, listings, source, ordered=ordered)

    return {
        split: united(frame(reader, list(alike)) for reader, alike in groupby(listings, _reader))
        for split, listings in source.listings.items()
    }


def _reader(listing: Listing) -> str | Snapshot:
    return listing.snapshot or ("columnar" if listing.format in COLUMNAR else listing.format)
