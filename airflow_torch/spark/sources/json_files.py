"""Reads JSON files. Arrow makes the columns where the records have one shape, and else Spark does."""

import difflib
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.errors import DataError
from airflow_torch.settings.arguments import as_choice, suggest
from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.sources.json.records import LINES, JsonReader
from airflow_torch.sources.json.types import JsonScan, parse_json_lines
from airflow_torch.sources.listing import Listing, unique_files
from airflow_torch.sources.pieces import Piece, group_into_tasks
from airflow_torch.sources.text import parse_encoding
from airflow_torch.spark.errors import data_error
from airflow_torch.spark.internals import from_arrow_schema
from airflow_torch.spark.sources.own_readers import MapTasks
from airflow_torch.spark.sources.task_frames import FrameBuilder, ReadContext
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_RECORD, _FILE, _BAD = (f"__airflow_torch_{name}" for name in ("record", "file", "bad_record"))
_RECORDS = T.StructType([T.StructField(name, T.StringType()) for name in (_RECORD, _FILE)])
_FOR_FILES = ("basepath", "ignoredpathsegmentregex", "encoding", "charset", "linesep", "multiline")
_FOR_INFERENCE = ("primitivesasstring", "prefersdecimal", "infertimestamp", "dropfieldifallnull")
_SMALLEST_CUT_BYTES = 1 << 20


def open_json(context: ReadContext, listings: list[Listing]) -> FrameBuilder:
    options, files, given = context.source.options, unique_files(listings), context.schema
    mode = as_choice("mode", options.get("mode", "failfast"), ("failfast", "dropmalformed", "permissive"))
    reader, can_cut = open_json_reader(files, options, context.report, keeps_bad_lines=mode != "failfast")
    if given is None:
        schema, scan = _infer_schema(context, group_into_tasks(files, can_cut), reader)
        if mode == "dropmalformed":
            context.report.details.setdefault("left_out", {})["not JSON"] = scan.bad_lines
    else:
        schema, scan = given, JsonScan()

    def frame(context: ReadContext, part: list[Listing]) -> DataFrame:
        own = unique_files(part)
        tasks, partitions = group_into_tasks(own, can_cut), context.partitions(own)
        stored = T.StructType([f for f in schema if f.name.lower() not in map(str.lower, partitions)])
        if given is not None:
            _check_names(stored.names, reader, own[0])
        elif scan.can_use_arrow() and len(stored) and not parser_options(options):
            read = partial(read_columns, reader, scan, scan.schema(), stored.names)
            return context.frame(tasks, read, stored, partitions)
        records = context.frame(tasks, partial(_read_records, reader, scan), _RECORDS, partitions)
        rows = _parse_records(stored, parser_options(options), mode)
        return records.select(F.inline(rows), "*").drop(_RECORD, _FILE, _BAD)

    return frame


def open_json_reader(
    files: list[Piece], options: Mapping[str, str], report: ReadReport, *, keeps_bad_lines: bool = False
) -> tuple[JsonReader, Callable[[Location], bool]]:
    """And whether a file can be cut among tasks."""
    reader = JsonReader(parse_encoding(options), keeps_bad_lines)
    report.record_layouts(files, lambda piece: f"JSON: {reader.layout(piece)}")
    return reader, _files_of_lines(files, reader, options).__contains__


def scan_json(reader: JsonReader, tasks: list[list[Piece]], map_tasks: MapTasks) -> JsonScan:
    """The first pass."""
    scan = JsonScan()
    for part in map_tasks(reader.scan, tasks):
        scan.merge(part)
    return scan


def _is_on(options: Mapping[str, str], name: str) -> bool:
    return options.get(name, "").lower() == "true"


def parser_options(options: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if name not in _FOR_FILES}


def _files_of_lines(files: list[Piece], reader: JsonReader, options: Mapping[str, str]) -> set[Location]:
    """The large ones that can be cut among tasks."""
    is_whole = _is_on(options, "multiline") or reader.encoding != "utf-8"
    large = [] if is_whole else [piece for piece in files if piece.size > _SMALLEST_CUT_BYTES]
    with ThreadPoolExecutor(16) as pool:
        layouts = pool.map(reader.layout, large)
        return {piece.file for piece, layout in zip(large, layouts, strict=True) if layout == LINES}


def read_columns(
    reader: JsonReader, scan: JsonScan, schema: pa.Schema, names: list[str], piece: Piece
) -> Iterator[list[pa.Array]]:
    for lines, rows in reader.blocks(piece, scan):
        try:
            whole = parse_json_lines(lines, schema) if rows is None or rows.schema != schema else rows
        except pa.ArrowInvalid as error:
            raise piece.changed_error() from error
        yield from (batch.columns for batch in whole.select(names).to_batches())


def _read_records(reader: JsonReader, scan: JsonScan, piece: Piece) -> Iterator[list[pa.Array]]:
    for lines, _ in reader.blocks(piece, scan):
        texts = pc.split_pattern(pa.array([lines]), "\n").flatten()
        yield [texts, pa.repeat(str(piece.file), len(texts))]


def _parse_records(schema: T.StructType, options: dict[str, str], mode: str) -> Column:
    """An array of at most one row. The check is inside it, so that no filter or select can pass it by."""
    if mode == "permissive":
        return F.array(F.from_json(_RECORD, schema, options | {"mode": mode}))
    with_bad = T.StructType([*schema, T.StructField(_BAD, T.StringType())])
    catch_bad = {"mode": "permissive", "columnnameofcorruptrecord": _BAD}
    parsed = F.array(F.from_json(_RECORD, with_bad, options | catch_bad))
    if mode == "dropmalformed":
        return F.filter(parsed, lambda row: row[_BAD].isNull())
    message = F.format_string(
        "A JSON record in %s does not fit the columns %s: %s. Repair it, or change source_schema or options.",
        _FILE,
        F.lit(schema.simpleString()[len("struct<") : -1][:1000]),
        F.substring(_RECORD, 1, 500),
    )
    return F.transform(parsed, lambda row: F.when(row[_BAD].isNull(), row).otherwise(data_error(message)))


def _check_names(names: list[str], reader: JsonReader, piece: Piece) -> None:
    """Spark fills a column with nulls unless a key has exactly its name."""
    next(reader.blocks(piece, scan := JsonScan()), None)
    keys = {str(path[0]) for path in scan.traits if path}
    by_lower_case = {key.lower(): key for key in keys - set(names)}
    for name in (name for name in names if keys and name not in keys):
        if near := difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.75):
            raise DataError(
                f"source_schema has the column {name!r}, and the first records of {piece.file} have only "
                f"{by_lower_case[near[0]]!r}. Write it alike, in case too, or list both if they differ."
            )
        log.warning("The first records of %s have no %r. %s", piece.file, name, suggest(name, sorted(keys)))


def _infer_schema(
    context: ReadContext, tasks: list[list[Piece]], reader: JsonReader
) -> tuple[T.StructType, JsonScan]:
    scan, options = JsonScan(), context.source.options
    if any(_is_on(options, name) for name in _FOR_INFERENCE):  # Spark infers, by its own rules
        records = context.frame(tasks, partial(_read_records, reader, scan), _RECORDS, {})
        spark_reader = context.session.read.options(**{"mode": "failfast"} | parser_options(options))
        schema = spark_reader.json(records.select(_RECORD)).schema
    else:
        scan = scan_json(reader, tasks, context.map_tasks)
        schema = from_arrow_schema(scan.schema())
        is_dropping = options.get("mode", "").lower() == "dropmalformed"
        context.report.rows["json"] = scan.lines - scan.bad_lines * is_dropping
    if mixed := scan.mixed_paths():
        log.warning(
            "These JSON columns hold several kinds of value, and are text: %s.", ", ".join(mixed[:20])
        )
    if scan.bad_lines:
        log.warning("%s lines are not JSON records (mode is %s).", f"{scan.bad_lines:,}", options["mode"])
        name = options.get("columnnameofcorruptrecord", "_corrupt_record")
        if options["mode"].lower() == "permissive" and name not in schema.names:
            schema.add(name, T.StringType())
    if not len(schema):
        raise DataError(f"The source is empty: {tasks[0][0].file} has no JSON record with a key. Check it.")
    log.info("The JSON records have the columns %s.", schema.simpleString()[:2000])
    return schema, scan
