"""Turns a source into DataFrames. Files that differ in layout are read apart, and joined by column name."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.spark.sources import text
from airflow_torch.spark.sources.fetching import fetched_frame
from airflow_torch.spark.sources.jdbc import read_database
from airflow_torch.spark.sources.listing import TABLE_FORMATS, Listing, Source
from airflow_torch.spark.sources.order import in_listed_order, with_position
from airflow_torch.spark.sources.pieces import Piece, whole_file
from airflow_torch.storage.location import FileEntry, Location

MOST_LAYOUTS = 200

# Otherwise a ragged row passes whenever its odd part is not needed, or a filter misreads it.
READ_CONF = {
    "spark.sql.csv.parser.columnPruning.enabled": "false",
    "spark.sql.csv.filterPushdown.enabled": "false",
}

_LAYOUTS = {"csv": text.csv_layout, "json": text.json_layout}
_NUMBERS = (T.IntegerType(), T.LongType(), T.DoubleType())  # each holds the ones before


@dataclass
class _Group:
    """Files that one call of Spark's reader can take."""

    split: str | None
    format: str
    options: dict[str, str]
    paths: list[str] = field(default_factory=list)
    fetched: list[Piece] = field(default_factory=list)  # the same files, where Python reads them for Spark

    def load(self, session: SparkSession, schema: T.StructType | None = None, **options: str) -> DataFrame:
        if self.fetched:
            return fetched_frame(session, self.format, self.fetched, self.options | options, schema)
        checked = {"enforceschema": "false"} if self.format == "csv" else {}  # compare each file's header
        reader = session.read.format(self.format).options(**(checked | self.options | options))
        return (reader if schema is None else reader.schema(schema)).load(self.paths)


def read_source(session: SparkSession, source: Source, *, ordered: bool) -> dict[str | None, DataFrame]:
    """A frame for each part of the source. With `ordered`, its rows are in the order of the listing."""
    if source.jdbc:
        return {None: read_database(session, source.jdbc)}
    if source.table is not None:
        return {None: session.read.options(**source.options).table(source.table)}
    if source.sql is not None:
        return {None: session.sql(source.sql)}
    groups = _groups(source, ordered)
    frames = _load(session, groups, source)
    return {
        split: _join(
            [frame for group, frame in zip(groups, frames, strict=True) if group.split == split],
            _files_to_order(listings) if ordered and not _is_fetched(listings) else [],
        )
        for split, listings in source.listings.items()
    }


def _is_fetched(listings: list[Listing]) -> bool:
    return any(listing.must_be_fetched for listing in listings)


def _groups(source: Source, ordered: bool) -> list[_Group]:
    groups: dict[tuple[object, ...], _Group] = {}
    for split, listings in source.listings.items():
        is_fetched, run, last = _is_fetched(listings), 0, None
        for listing in listings:
            files = listing.files if is_fetched and listing.can_be_fetched else None
            for index, (path, options, header) in enumerate(_layouts(listing, source.options)):
                key = (split, listing.format, header, bool(files), *sorted(options.items()))
                key += (path,) if listing.format in TABLE_FORMATS else ()
                # Fetched files keep their order only within a group, so then only neighbours share one.
                run, last = run + (ordered and is_fetched and key != last), key
                group = groups.setdefault((run, *key), _Group(split, listing.format, options))
                group.paths.append(path)
                group.fetched += [whole_file(files[index], listing.folder)] if files else []
    if len(groups) > MOST_LAYOUTS:
        raise ConfigurationError(
            f"The source's files have {len(groups)} different headers or base folders, and at most "
            f"{MOST_LAYOUTS} are allowed. If they have no header, pass options={{'header': False}}."
        )
    return list(groups.values())


def _layouts(listing: Listing, given: dict[str, str]) -> list[tuple[str, dict[str, str], bytes]]:
    options = text.STRICT_OPTIONS.get(listing.format, {}) | given
    if listing.format in ("parquet", "orc") and len(listing.files or ()) != 1:
        options = {"mergeschema": "true", **options}  # otherwise one file decides which columns exist
    if listing.files is None or listing.format in TABLE_FORMATS:
        return [(listing.location.uri, options, b"")]
    files = [entry.location for entry in listing.files]
    options = {"ignoredpathsegmentregex": "", **options}
    if any("=" in file.relative_to(listing.folder).rpartition("/")[0] for file in files):
        options = {"basepath": _spark_uri(listing.folder), **options}
    layout = _LAYOUTS.get(listing.format, lambda _, options: (options, b""))
    with ThreadPoolExecutor(16) as pool:
        layouts = list(pool.map(lambda file: layout(file, options), files))
    paths = [_unglobbed(_spark_uri(file)) for file in files]
    return [(path, chosen, header) for path, (chosen, header) in zip(paths, layouts, strict=True)]


def _spark_uri(location: Location) -> str:
    # A bare path would be looked up on the cluster's default file system.
    return f"file://{location}" if location.is_local else location.uri


def _unglobbed(uri: str) -> str:
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", uri)


def _load(session: SparkSession, groups: list[_Group], source: Source) -> list[DataFrame]:
    if (ddl := source.schema) is not None:
        schema = T.DataType.fromDDL(ddl)
        if not isinstance(schema, T.StructType):
            raise ConfigurationError(f"source_schema must be like 'id BIGINT, name STRING', not {ddl!r}.")
        if text.is_on(source.options, "enforceschema"):
            return [group.load(session, schema) for group in groups]
        return [group.load(session, _in_header_order(session, group, schema)) for group in groups]
    frames = [group.load(session) for group in groups]
    _check_columns(groups, frames)
    types: dict[str, T.DataType] = {}
    for group, frame in zip(groups, frames, strict=True):
        for column in frame.schema if group.format in _LAYOUTS else ():
            name = column.name.lower()
            types[name] = _wider(types.get(name, column.dataType), column.dataType)
    return [_retyped(session, group, frame, types) for group, frame in zip(groups, frames, strict=True)]


def _in_header_order(session: SparkSession, group: _Group, schema: T.StructType) -> T.StructType:
    """Spark applies a schema to CSV by position, whatever the header says."""
    if group.format != "csv" or not text.is_on(group.options, "header"):
        return schema
    header = group.load(session, inferschema="false").columns
    columns = {column.name.lower(): column for column in schema}
    partitions = {name.lower() for name in re.findall(r"/([^/=]+)=", group.paths[0])} - columns.keys()
    names = [name.lower() for name in header if name.lower() not in partitions]
    if sorted(names) != sorted(columns):
        raise DataError(
            f"source_schema has the columns {schema.names}, and {group.paths[0]} has {header}. Make them "
            "agree, or pass options={'enforceSchema': True} to go by position, or {'header': False}."
        )
    return T.StructType([columns[name] for name in names])


def _check_columns(groups: list[_Group], frames: list[DataFrame]) -> None:
    """A CSV file with other columns is more often the wrong file, or lacks its header, than a new version."""
    tables = [(g.paths[0], f.columns) for g, f in zip(groups, frames, strict=True) if g.format == "csv"]
    for path, columns in tables[1:]:
        if sorted(map(str.lower, columns)) != sorted(map(str.lower, tables[0][1])):
            raise DataError(
                f"CSV files must have the same columns, but {tables[0][0]} has {tables[0][1]} and {path} has "
                f"{columns}. Leave one out, or pass options={{'header': False}} if they have no header."
            )


def _wider(one: T.DataType, other: T.DataType) -> T.DataType:
    if one == other:
        return one
    if one in _NUMBERS and other in _NUMBERS:
        return max(one, other, key=_NUMBERS.index)
    return T.StringType()


def _retyped(
    session: SparkSession, group: _Group, frame: DataFrame, types: dict[str, T.DataType]
) -> DataFrame:
    """Read again rather than cast: a cast from a guessed type does not give the file's text back."""
    if group.format not in _LAYOUTS or all(types[c.name.lower()] == c.dataType for c in frame.schema):
        return frame
    schema = T.StructType([T.StructField(name, types[name.lower()]) for name in frame.columns])
    return group.load(session, schema)


def _files_to_order(listings: list[Listing]) -> list[FileEntry]:
    """Empty where Spark's own order is the listing's, or where there is no listing to follow."""
    if any(listing.files is None or listing.format in TABLE_FORMATS for listing in listings):
        return []
    files = [entry for listing in listings for entry in listing.files or ()]
    return files if len(files) > 1 else []


def _join(frames: Sequence[DataFrame], order: list[FileEntry]) -> DataFrame:
    if order:
        frames = [with_position(frame) for frame in frames]
    joined = reduce(lambda one, other: one.unionByName(other, allowMissingColumns=True), frames)
    return in_listed_order(joined, order) if order else joined
