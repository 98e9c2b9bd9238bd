"""Files that Spark reads itself: Parquet, ORC, table formats, and text that only Spark can open."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.formats import COLUMNAR
from airflow_torch.sources.listing import TABLE_FORMATS, Listing, Source
from airflow_torch.sources.pieces import Piece, partition_types
from airflow_torch.spark.failures import SPARK_ERRORS, reasons
from airflow_torch.spark.sources.fetching import fetched_frame
from airflow_torch.spark.sources.order import in_listed_order, with_position
from airflow_torch.spark.sources.task_frames import files_of
from airflow_torch.storage.location import FileEntry, Location

MOST_GROUPS = 200

_IGNORED = "ignoredpathsegmentregex"
_HIDDEN_FROM_SPARK = re.compile(r"/(_[^/=]*|\.[^/]*)$")
_STRICT_OPTIONS = {
    "csv": {
        "header": "true",
        "inferschema": "true",
        "enforceschema": "false",  # compare each file's header
        "mode": "FAILFAST",
        "escape": '"',  # a doubled quote is a quote, and a backslash is a backslash
        "unescapedquotehandling": "RAISE_ERROR",
    },
    "json": {"mode": "FAILFAST"},
}


@dataclass
class _Group:
    """Files that one call of Spark's reader can take."""

    format: str
    options: dict[str, str]
    paths: list[str] = field(default_factory=list)
    fetched: list[Piece] = field(default_factory=list)  # the same files, where Python reads them for Spark

    def load(
        self, session: SparkSession, schema: T.StructType | None, text_partitions: set[str]
    ) -> DataFrame:
        if self.fetched:
            return fetched_frame(session, self.format, self.fetched, self.options, schema)
        if _IGNORED in self.options:
            _check_names(session, self.paths)
        reader = session.read.format(self.format).options(**self.options)
        frame = (reader if schema is None else reader.schema(schema)).load(self.paths)
        # Spark takes the folder zip=00123 for the number 123, unless it is told the type.
        guessed = text_partitions - {name.lower() for name in (schema.names if schema else ())}
        fields = [
            T.StructField(f.name, T.StringType()) if f.name.lower() in guessed else f for f in frame.schema
        ]
        is_right = [f.dataType for f in fields] == [f.dataType for f in frame.schema]
        return frame if is_right else reader.schema(T.StructType(fields)).load(self.paths)


def spark_frame(
    session: SparkSession,
    listings: list[Listing],
    source: Source,
    schema: T.StructType | None,
    *,
    ordered: bool,
) -> DataFrame:
    is_fetched = any(listing.must_be_fetched for listing in listings)
    plain = (one for one in source.all_listings if one.format not in TABLE_FORMATS)
    texts = {name.lower() for name, kind in partition_types(files_of(plain)).items() if kind == "string"}

    def read(*, is_fetched: bool) -> DataFrame:
        groups = _groups(listings, source.options, is_fetched=is_fetched, ordered=ordered)
        frames = [group.load(session, schema, texts) for group in groups]
        return _join(frames, _files_to_order(listings) if ordered and not is_fetched else [])

    try:
        return read(is_fetched=is_fetched)
    except SPARK_ERRORS as error:
        if "PARQUET_TYPE_ILLEGAL" not in reasons(error) or not all(one.can_be_fetched for one in listings):
            raise
    # Arrow reads what Spark refuses: float16, and the nanosecond timestamps that pandas writes.
    return read(is_fetched=True)


def _groups(
    listings: list[Listing], given: dict[str, str], *, is_fetched: bool, ordered: bool
) -> list[_Group]:
    groups: dict[tuple[object, ...], _Group] = {}
    run, last = 0, None
    for listing in listings:
        options, paths = _options_and_paths(listing, given)
        fetched = files_of([listing]) if is_fetched and listing.format in COLUMNAR else []
        key: tuple[object, ...] = (listing.format, bool(fetched), *sorted(options.items()))
        key += (*paths,) if listing.format in TABLE_FORMATS else ()
        # Fetched files keep their order only within a group, so then only neighbours share one.
        run, last = run + (ordered and is_fetched and key != last), key
        group = groups.setdefault((run, *key), _Group(listing.format, options))
        group.paths += paths
        group.fetched += fetched
    if len(groups) > MOST_GROUPS:
        raise ConfigurationError(
            f"The source names {len(groups)} partitioned folders, and at most {MOST_GROUPS} are allowed. "
            "Name the folder above them, or use a glob."
        )
    return list(groups.values())


def _options_and_paths(listing: Listing, given: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    options = _STRICT_OPTIONS.get(listing.format, {}) | given
    if listing.format in COLUMNAR and len(listing.files or ()) != 1:
        options = {"mergeschema": "true", **options}  # otherwise one file decides which columns exist
    if listing.files is None or listing.format in TABLE_FORMATS:
        return options, [listing.location.uri]
    files = [entry.location for entry in listing.files]
    options = {_IGNORED: "", **options}
    if any("=" in file.relative_to(listing.folder).rpartition("/")[0] for file in files):
        options = {"basepath": _spark_uri(listing.folder), **options}
    return options, [_unglobbed(_spark_uri(file)) for file in files]


def _check_names(session: SparkSession, files: list[str]) -> None:
    """An older Spark cannot be told to read such a file, and would leave it out without a word."""
    hidden = next(filter(_HIDDEN_FROM_SPARK.search, files), None)
    if hidden and tuple(map(int, session.version.split(".")[:2])) < (4, 3):
        raise ConfigurationError(
            f"Spark {session.version} skips a file whose name starts with _ or a dot, such as {hidden}. "
            "Rename it, leave it out with a glob, or use Spark 4.3 or later."
        )


def _spark_uri(location: Location) -> str:
    # A bare path would be looked up on the cluster's default file system.
    return f"file://{location}" if location.is_local else location.uri


def _unglobbed(uri: str) -> str:
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", uri)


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
