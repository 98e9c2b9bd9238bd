"""Files that Spark reads itself: Parquet, ORC, binary files, and text that only Spark can open."""

import logging
import re
from collections.abc import Iterable, Mapping
from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.delimited.options import OWN_OPTIONS, find_spark_csv_option
from airflow_torch.sources.formats import COLUMNAR, HADOOP_CODECS
from airflow_torch.sources.listing import Listing, Source, unique_files
from airflow_torch.sources.partitions import is_hidden
from airflow_torch.spark.sources.order import in_listed_order, number_files, with_file, with_position
from airflow_torch.spark.sources.task_frames import METADATA, NUMBER, ReadContext
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

MOST_GROUPS = 200
LISTING_OPTIONS = ("pathglobfilter", "recursivefilelookup", "modifiedbefore", "modifiedafter")

_IGNORED = "ignoredpathsegmentregex"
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
_CAVEATS = {
    "csv": "It detects no dialect, and reads 00123 as 123: state the dialect in options, and the types in "
    "source_schema.",
    "json": "It reads a record to a line, or with multiLine only the first record or array of a file, and it "
    "rounds large integers beside floats.",
}


def can_open(listings: Iterable[Listing]) -> bool:
    """Whether Spark itself reaches every file. Hadoop takes what stands before a colon for a scheme."""
    return not any(
        listing.must_be_fetched
        or any(":" in _spark_uri(one.location).split("/", 3)[3] for one in listing.files or ())
        for listing in listings
    )


def why_spark_reader(name: str, listings: list[Listing], source: Source) -> str | None:
    """None where our own reader takes these files."""
    find_option = {"csv": find_spark_csv_option, "json": _find_spark_json_option}.get(name)
    option = find_option and find_option(source.options)
    if unlisted := [listing.location for listing in listings if listing.files is None]:
        return f"only Spark can reach {unlisted[0]}"
    if option:
        return f"only Spark knows the option {option}"
    packed = [one.file for one in unique_files(listings) if one.file.name.endswith(HADOOP_CODECS)]
    return f"only Spark can unpack {packed[0]}" if packed else None


def needs_spark_reader(name: str, listings: list[Listing], source: Source) -> bool:
    """Whether only Spark's own reader can take these text files. Fails if it cannot either."""
    if not (reason := why_spark_reader(name, listings, source)):
        return False
    if name not in _CAVEATS:
        raise ConfigurationError(
            f"The source cannot be read: {reason}, and Spark has no reader of {name}. Install the "
            "store's fsspec package, or copy the files, unpacked, to another store."
        )
    if any(listing.must_be_fetched for listing in listings):
        raise ConfigurationError(
            f"The source cannot be read: {reason}, and Spark cannot reach {listings[0].location}. "
            "Do without it, or copy the files to HDFS or a shared disk."
        )
    if name == "csv":
        _check_csv_arguments(source, reason)
    log.warning("Spark's own reader takes the %s files, since %s. %s", name.upper(), reason, _CAVEATS[name])
    return True


def _check_csv_arguments(source: Source, reason: str) -> None:
    ours = [name for name in OWN_OPTIONS if name.lower() in source.options]
    if ours := ours + ["max_bad_rows"] * bool(source.max_bad_rows):
        raise ConfigurationError(f"{ours[0]} cannot be used here, since {reason}. Leave it out.")
    if source.schema is None and "inferschema" not in source.options:
        raise ConfigurationError(
            f"Spark's own reader must take the CSV files, since {reason}, and it would read 00123 as 123. "
            "State the types in source_schema, or pass options={'inferSchema': True} to accept its guesses."
        )


def _find_spark_json_option(options: Mapping[str, str]) -> str | None:
    for name, value in options.items():
        is_lenient = name.startswith("allow") and name != "allownonnumericnumbers" and value.lower() == "true"
        if is_lenient or name in LISTING_OPTIONS or (name == "linesep" and value.strip("\r\n")):
            return name
    return None


def spark_frame(context: ReadContext, listings: list[Listing]) -> DataFrame:
    groups: dict[tuple[str, tuple[tuple[str, str], ...]], list[str]] = {}  # what one call of the reader takes
    for listing in listings:
        options, paths = _options_and_paths(listing, context.source.options)
        groups.setdefault((listing.format, tuple(sorted(options.items()))), []).extend(paths)
    if len(groups) > MOST_GROUPS:
        raise ConfigurationError(
            f"The source names {len(groups)} partitioned folders, and at most {MOST_GROUPS} are allowed. "
            "Name the folder above them, or use a glob."
        )
    types = {name.lower(): kind for name, kind in context.partitions(unique_files(listings)).items()}
    frames = [
        _load_chosen(context, name, dict(options), paths, types) for (name, options), paths in groups.items()
    ]
    if context.source.has_metadata:
        frames = [frame.withColumn(METADATA, frame.metadataColumn(METADATA)) for frame in frames]
    files, numbers = [entry for listing in listings for entry in listing.files or ()], {}
    if context.numbers is not None:
        files = [entry for entry in files if entry.location in context.numbers]
        numbers = {entry.location: context.numbers[entry.location] for entry in files}
    must_order = context.ordered and len(files) > 1 and all(one.files is not None for one in listings)
    if must_order:
        frames = list(map(with_position, frames))
    if len(numbers) > 1:
        rows = number_files(union_frames(map(with_file, frames)), numbers)
    elif context.numbers is not None:
        rows = union_frames(frames).withColumn(NUMBER, F.lit(max(numbers.values(), default=0)).cast("long"))
    else:
        rows = union_frames(frames)
    return in_listed_order(rows, files) if must_order else rows


def union_frames(frames: Iterable[DataFrame]) -> DataFrame:
    return reduce(lambda one, other: one.unionByName(other, allowMissingColumns=True), frames)


def _load_chosen(
    context: ReadContext, name: str, options: dict[str, str], paths: list[str], types: dict[str, T.DataType]
) -> DataFrame:
    if (key := (name, *options.items(), *paths)) not in context.loaded:
        context.loaded[key] = _load(context, name, options, paths, types)
    whole = context.loaded[key]
    wanted = {_escape_glob(_spark_uri(file)) for file in context.numbers or ()}
    if context.numbers is None or wanted.issuperset(paths):
        return whole
    if not (chosen := [path for path in paths if path in wanted]):
        return whole.where(F.lit(False))
    return context.session.read.format(name).options(**options).schema(whole.schema).load(chosen)


def _load(
    context: ReadContext, name: str, options: dict[str, str], paths: list[str], types: dict[str, T.DataType]
) -> DataFrame:
    # An older Spark cannot be told to read such a file, and would leave it out without a word.
    hidden = next((path for path in paths if is_hidden(path.rpartition("/")[2])), None)
    if hidden and _IGNORED in options and tuple(map(int, context.session.version.split(".")[:2])) < (4, 3):
        raise ConfigurationError(
            f"Spark {context.session.version} skips a file whose name starts with _ or a dot, such as "
            f"{hidden}. Rename it, leave it out with a glob, or use Spark 4.3 or later."
        )
    reader = context.session.read.format(name).options(**options)
    frame = (reader if context.schema is None else reader.schema(context.schema)).load(paths)
    # Spark takes the folder zip=00123 for the number 123, unless it is told the type.
    fields = [
        T.StructField(f.name, types[f.name.lower()]) if f.name.lower() in types else f for f in frame.schema
    ]
    is_right = [f.dataType for f in fields] == [f.dataType for f in frame.schema]
    return frame if is_right else reader.schema(T.StructType(fields)).load(paths)


def _options_and_paths(listing: Listing, given: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    options = _STRICT_OPTIONS.get(listing.format, {}) | given
    if listing.format in COLUMNAR and len(listing.files or ()) != 1:
        options = {"mergeschema": "true", **options}  # otherwise one file decides which columns exist
    if listing.files is None:
        return options, [listing.location.uri]
    options = {_IGNORED: "", **options}
    if any(piece.partition for piece in listing.pieces):
        options = {"basepath": _spark_uri(listing.folder), **options}
    return options, [_escape_glob(_spark_uri(piece.file)) for piece in listing.pieces]


def _spark_uri(location: Location) -> str:
    # A bare path would be looked up on the cluster's default file system.
    return f"file://{location}" if location.is_local else location.uri


def _escape_glob(uri: str) -> str:
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", uri)
