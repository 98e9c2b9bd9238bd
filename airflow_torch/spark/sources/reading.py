"""Turns a source into DataFrames. Listings of different formats are read apart, and joined by name."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.sources.formats import BINARY, COLUMNAR, FORMATS, TEXT
from airflow_torch.sources.listing import Listing, Source, unique_files
from airflow_torch.sources.tables.snapshot import Snapshot
from airflow_torch.spark.internals import from_arrow_schema, to_arrow_type
from airflow_torch.spark.sources.columnar_files import columnar_frame
from airflow_torch.spark.sources.jdbc import read_database
from airflow_torch.spark.sources.json_files import open_json
from airflow_torch.spark.sources.own_readers import open_own_reader, reading_tasks
from airflow_torch.spark.sources.spark_readers import can_open, needs_spark_reader, spark_frame, union_frames
from airflow_torch.spark.sources.tables import table_frame
from airflow_torch.spark.sources.task_frames import METADATA, NUMBER, FrameBuilder, ReadContext
from airflow_torch.storage.location import Location

# By split, as in `ReadContext.numbers`.
FileNumbers = Mapping[str | None, Mapping[Location, int]]

# Otherwise, in Spark's own reader, a ragged row passes whenever its odd part is not needed.
READ_CONF = {
    "spark.sql.csv.parser.columnPruning.enabled": "false",
    "spark.sql.csv.filterPushdown.enabled": "false",
}


def read_source(
    session: SparkSession, source: Source, *, ordered: bool, report: ReadReport | None = None
) -> dict[str | None, DataFrame]:
    """A frame for each part of the source. With `ordered`, its rows are in the order of the listing."""
    return SourceReader(ReadContext(session, source, report or ReadReport(), ordered)).frames()


class SourceReader:
    """Makes the first pass over text files once, and then any number of frames."""

    def __init__(self, context: ReadContext) -> None:
        self.context, source = context, context.source
        texts = {name: [one for one in source.all_listings if one.format == name] for name in TEXT}
        if source.max_bad_rows and not texts["csv"]:
            raise ConfigurationError("max_bad_rows has an effect only on CSV. Leave it out.")
        self._text_builders = {
            name: (open_json if name == "json" else _open_format)(context, listings)
            for name, listings in texts.items()
            if listings and not needs_spark_reader(name, listings, source)
        }
        self._other_builders: dict[tuple[int, ...], FrameBuilder] = {}

    def frames(
        self, numbers: FileNumbers | None = None, *, has_metadata: bool = False
    ) -> dict[str | None, DataFrame]:
        frames, details = self._frames(numbers, has_metadata), self.context.report.details
        formats = {one.format for one in self.context.source.all_listings}
        if frames and "csv" not in details and not formats & {*COLUMNAR}:  # nothing else tells them later
            columns = next(iter(frames.values())).dtypes
            details["source_columns"] = {
                name: kind for name, kind in columns if name not in (METADATA, NUMBER)
            }
        return frames

    def _frames(self, numbers: FileNumbers | None, has_metadata: bool) -> dict[str | None, DataFrame]:
        session, source = self.context.session, self.context.source
        if source.jdbc:
            return {None: read_database(session, source.jdbc)}
        if source.table is not None:
            return {None: session.read.options(**source.options).table(source.table)}
        if source.sql is not None:
            return {None: session.sql(source.sql)}
        frames, source = {}, replace(source, has_metadata=has_metadata)
        for split, listings in source.listings.items():
            own = None if numbers is None else numbers.get(split, {})
            context = replace(self.context, source=source, numbers=own)
            frames[split] = union_frames(
                self._frame(context, kind, list(alike)) for kind, alike in groupby(listings, _kind)
            )
        return frames

    def _frame(self, context: ReadContext, kind: str | Snapshot, listings: list[Listing]) -> DataFrame:
        if isinstance(kind, Snapshot):
            return table_frame(context, kind)
        if kind in self._text_builders:
            return self._text_builders[kind](context, listings)
        if kind == "columnar":
            return columnar_frame(context, listings)
        if kind not in FORMATS or kind in TEXT or (kind == BINARY and can_open(listings)):
            return spark_frame(context, listings)
        if (key := tuple(map(id, listings))) not in self._other_builders:
            self._other_builders[key] = _open_format(context, listings)
        return self._other_builders[key](context, listings)


def _kind(listing: Listing) -> str | Snapshot:
    return listing.snapshot or ("columnar" if listing.format in COLUMNAR else listing.format)


def _open_format(context: ReadContext, listings: list[Listing]) -> FrameBuilder:
    """Runs the format's own reader, from the table of formats, in Spark's tasks."""
    files, given = unique_files(listings), context.schema
    declared = None if given is None else pa.schema([(f.name, _declared_type(f.dataType)) for f in given])
    zone = context.session.conf.get("spark.sql.session.timeZone") or "UTC"
    reader = open_own_reader(context.source, listings, context.report, context.map_tasks, declared, zone)
    schema, read, counts, has_partitions = reader

    def frame(context: ReadContext, part: list[Listing]) -> DataFrame:
        partitions = context.partitions([one for one in files if has_partitions and one.file in counts])
        return context.frame(reading_tasks(reader, part), read, from_arrow_schema(schema), partitions)

    return frame


def _declared_type(kind: T.DataType) -> pa.DataType:
    return pa.string() if isinstance(kind, T.CharType | T.VarcharType) else to_arrow_type(kind)
