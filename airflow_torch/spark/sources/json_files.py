"""Reads JSON files. Arrow makes the columns where the records have one shape, and else Spark does."""

import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from airflow_torch.contracts.arguments import as_choice, nearest
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.formats import HADOOP_CODECS
from airflow_torch.sources.json.records import LINES, JsonReader
from airflow_torch.sources.json.types import Survey, parse
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.sources.text import given_encoding
from airflow_torch.spark.failures import data_error
from airflow_torch.spark.mapping import map_on_spark
from airflow_torch.spark.sources.spark_readers import spark_frame
from airflow_torch.spark.sources.task_frames import (
    files_of,
    given_schema,
    partitions_of,
    task_frame,
)

log = logging.getLogger(__name__)

_RECORDS = T.StructType([T.StructField(name, T.StringType()) for name in ("record", "file")])
_BAD = "__airflow_torch_bad_record"
_FOR_FILES = ("basepath", "ignoredpathsegmentregex", "encoding", "charset", "linesep", "multiline")
_FOR_LISTING = ("pathglobfilter", "recursivefilelookup", "modifiedbefore", "modifiedafter")
_FOR_INFERENCE = ("primitivesasstring", "prefersdecimal", "infertimestamp", "dropfieldifallnull")
_DESCRIBED_FILES = 10
_SMALLEST_CUT_BYTES = 1 << 20
_DRIVER_BYTES = 1 << 18  # so little is surveyed sooner than a job starts


def json_frame(session: SparkSession, listings: list[Listing], source: Source, *, ordered: bool) -> DataFrame:
    options, files, given = source.options, files_of(listings), given_schema(source)
    if reason := _why_sparks_reader(listings, options):
        if any(listing.must_be_fetched for listing in listings):
            raise ConfigurationError(
                f"Only Spark's own reader takes {reason}, and it has no jar for {listings[0].location}. "
                "Do without it, or copy the files to HDFS or a shared disk."
            )
        log.warning(
            "Only Spark's own reader takes %s. It reads a record to a line, or with multiLine only the "
            "first record or array of a file, and it rounds large integers beside floats.",
            reason,
        )
        return spark_frame(session, listings, source, ordered=ordered)
    mode = as_choice("mode", options.get("mode", "failfast"), ("failfast", "dropmalformed", "permissive"))
    reader = JsonReader(
        given_encoding(options), mode != "failfast", has_limits=given is None and not _infers(options)
    )
    for piece in files[:_DESCRIBED_FILES]:
        layout = source.layouts[str(piece.file)] = f"JSON: {reader.layout(piece)}"
        log.info("%s is %s.", piece.file, layout)
    partitions, tasks = partitions_of(files, source), _tasks(files, reader, options)
    schema, survey = _inferred(session, source, reader) if given is None else (given, Survey())
    stored = T.StructType([f for f in schema if f.name.lower() not in map(str.lower, partitions)])
    if given is not None:
        _check_names(stored.names, reader, files[0])
    elif survey.suits_arrow() and len(stored) and not _parser_options(options):
        read = partial(_columns, reader, survey, survey.schema(), stored.names)
        return task_frame(session, tasks, read, stored, partitions=partitions)
    column = _rows(stored, _parser_options(options), mode)

    def parsed(records: DataFrame, kept: Sequence[str]) -> DataFrame:
        return records.select(F.inline(column), *kept).drop(_BAD)

    return task_frame(
        session, tasks, partial(_records, reader, survey), _RECORDS, partitions=partitions, parse=parsed
    )


def _why_sparks_reader(listings: list[Listing], options: Mapping[str, str]) -> str | None:
    for name, value in options.items():
        is_lenient = name.startswith("allow") and name != "allownonnumericnumbers" and _is_on(options, name)
        if is_lenient or name in _FOR_LISTING or (name == "linesep" and value.strip("\r\n")):
            return f"the option {name}"
    if unlisted := [listing.location for listing in listings if listing.files is None]:
        return f"the store of {unlisted[0]}"
    packed = (piece.file for piece in files_of(listings) if piece.file.name.endswith(HADOOP_CODECS))
    return next((f"the packing of {file}" for file in packed), None)


def _is_on(options: Mapping[str, str], name: str) -> bool:
    return options.get(name, "").lower() == "true"


def _infers(options: Mapping[str, str]) -> bool:
    """Whether Spark does, by its own rules."""
    return any(_is_on(options, name) for name in _FOR_INFERENCE)


def _parser_options(options: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if name not in _FOR_FILES}


def _tasks(files: list[Piece], reader: JsonReader, options: Mapping[str, str]) -> list[list[Piece]]:
    is_whole = _is_on(options, "multiline") or not (reader.encoding or "utf-8").startswith("utf-8")
    large = [] if is_whole else [p for p in files if p.size > _SMALLEST_CUT_BYTES]
    with ThreadPoolExecutor(16) as pool:
        layouts = list(pool.map(reader.layout, large))
    cut = {piece.file for piece, layout in zip(large, layouts, strict=True) if layout == LINES}
    return into_tasks(files, cut.__contains__)


def _columns(
    reader: JsonReader, survey: Survey, schema: pa.Schema, names: list[str], piece: Piece
) -> Iterator[list[pa.Array]]:
    for lines, rows in reader.blocks(piece, survey):
        try:
            whole = parse(lines, schema) if rows is None or rows.schema != schema else rows
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{piece.file} was changed while it was being read ({error}). Run the task again."
            ) from None
        yield from (batch.columns for batch in whole.select(names).to_batches())


def _records(reader: JsonReader, survey: Survey, piece: Piece) -> Iterator[list[pa.Array]]:
    for block in reader.blocks(piece, survey):
        texts = pc.split_pattern(pa.array([block.lines]), "\n").flatten()
        yield [texts, pa.repeat(str(piece.file), len(texts))]


def _rows(schema: T.StructType, options: dict[str, str], mode: str) -> Column:
    """An array of at most one row. The check is inside it, so that no filter or select can pass it by."""
    if mode == "permissive":
        return F.array(F.from_json("record", schema, options | {"mode": mode}))
    marked = T.StructType([*schema, T.StructField(_BAD, T.StringType())])
    marking = {"mode": "permissive", "columnnameofcorruptrecord": _BAD}
    parsed = F.array(F.from_json("record", marked, options | marking))
    if mode == "dropmalformed":
        return F.filter(parsed, lambda row: row[_BAD].isNull())
    message = F.format_string(
        "A JSON record in %s does not fit the columns %s: %s. Repair it, or change source_schema or options.",
        "file",
        F.lit(schema.simpleString()[len("struct<") : -1][:1000]),
        F.substring("record", 1, 500),
    )
    return F.transform(parsed, lambda row: F.when(row[_BAD].isNull(), row).otherwise(data_error(message)))


def _check_names(names: list[str], reader: JsonReader, piece: Piece) -> None:
    """Spark fills a column with nulls unless a key has exactly its name."""
    next(reader.blocks(piece, survey := Survey()), None)
    keys = {str(path[0]) for path in survey.seen if path}
    spellings = {key.lower(): key for key in keys - set(names)}
    for name in (name for name in names if keys and name not in keys):
        if name.lower() in spellings:
            raise DataError(
                f"source_schema has the column {name!r}, and {piece.file} spells it "
                f"{spellings[name.lower()]!r}. JSON keys must match in case."
            )
        if near := difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.75):
            raise DataError(
                f"source_schema has the column {name!r}, and the first records of {piece.file} have only "
                f"{spellings[near[0]]!r}. Correct the name, or list both if they are different keys."
            )
        log.warning("The first records of %s have no %r. %s", piece.file, name, nearest(name, sorted(keys)))


def _inferred(session: SparkSession, source: Source, reader: JsonReader) -> tuple[T.StructType, Survey]:
    """From every record of every split, since all splits need the same columns."""
    if "json" not in source.inferred:
        listings = source.all_listings
        ours = [one for one in listings if one.format == "json" and not _why_sparks_reader([one], {})]
        files = list({piece.file: piece for piece in files_of(ours)}.values())
        tasks = _tasks(files, reader, source.options)
        if _infers(source.options):
            read = partial(_records, reader, survey := Survey())
            records = task_frame(session, tasks, read, _RECORDS, partitions={})
            options = {"mode": "failfast"} | _parser_options(source.options)
            schema = session.read.options(**options).json(records.select("record")).schema
        else:
            schema, survey = _surveyed(session, tasks, reader, source.options)
        if not len(schema):
            raise DataError(f"The source is empty: {files[0].file} has no JSON record with a key. Check it.")
        source.inferred["json"] = schema, survey
        log.info("The JSON records have the columns %s.", schema.simpleString()[:2000])
    return source.inferred["json"]


def _surveyed(
    session: SparkSession, tasks: list[list[Piece]], reader: JsonReader, options: Mapping[str, str]
) -> tuple[T.StructType, Survey]:
    sizes = [piece.size for task in tasks for piece in task]
    if sum(sizes) < _DRIVER_BYTES and len(sizes) <= 100:
        surveys = list(map(reader.survey, tasks))
    else:
        surveys = map_on_spark(session, reader.survey, tasks, code=None)
    survey = Survey()
    for part in surveys:
        survey.merge(part)
    if mixed := survey.mixed():
        log.warning(
            "These JSON columns hold several kinds of value, and are text: %s.", ", ".join(mixed[:20])
        )
    schema = from_arrow_schema(survey.schema())
    if survey.bad_lines:
        log.warning("%s lines are not JSON records (mode is %s).", f"{survey.bad_lines:,}", options["mode"])
        name = options.get("columnnameofcorruptrecord", "_corrupt_record")
        if options["mode"].lower() == "permissive" and name not in schema.names:
            schema.add(name, T.StringType())
    return schema, survey
