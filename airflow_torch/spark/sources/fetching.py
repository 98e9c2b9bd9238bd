"""Reads files from a store for which Spark has no jar: each task fetches its own pieces in Python."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.spark.failures import carrying_errors
from airflow_torch.spark.sources import columnar
from airflow_torch.spark.sources.pieces import Piece, into_tasks, partition_types
from airflow_torch.spark.sources.records import TextFormat
from airflow_torch.spark.sources.text import is_on

_Reader = Callable[[Piece], Iterator[list[pa.Array]]]

_RECORD = T.StructType([T.StructField("record", T.StringType())])
_FOR_FILES = ("basepath", "ignoredpathsegmentregex", "encoding", "charset", "linesep", "multiline")
_UNSUPPORTED = ("pathglobfilter", "modifiedbefore", "modifiedafter", "recursivefilelookup")


def fetched_frame(
    session: SparkSession,
    format_name: str,
    files: Sequence[Piece],
    options: dict[str, str],
    schema: T.StructType | None,
) -> DataFrame:
    """What Spark's reader would give, with the rows in the order of `files`."""
    if unsupported := [name for name in _UNSUPPORTED if name in options]:
        raise ConfigurationError(
            f"The option {unsupported[0]} has no effect on {files[0].file}. Choose the files with a glob."
        )
    given = {field.name.lower(): field.dataType for field in schema or ()}
    partitions = {name: given.get(name.lower(), kind) for name, kind in partition_types(files).items()}
    if format_name in ("parquet", "orc"):
        frame = _columnar_frame(session, format_name, files, schema, list(partitions))
    else:
        frame = _text_frame(session, TextFormat(format_name, options), files, schema, list(partitions))
    # A partition's value wins over a stored column of its name.
    values = {name: F.col(_carrier(i)).cast(kind) for i, (name, kind) in enumerate(partitions.items())}
    return frame.withColumns(values).drop(*map(_carrier, range(len(values)))) if values else frame


def _carrier(index: int) -> str:
    return f"__airflow_torch_partition_{index}"


def _stored(schema: T.StructType, partitions: list[str]) -> T.StructType:
    skipped = {name.lower() for name in partitions}
    return T.StructType([T.StructField(f.name, f.dataType) for f in schema if f.name.lower() not in skipped])


def _columnar_frame(
    session: SparkSession,
    format_name: str,
    files: Sequence[Piece],
    schema: T.StructType | None,
    partitions: list[str],
) -> DataFrame:
    if schema is None:
        schema = from_arrow_schema(columnar.merged_schema(format_name, files), prefer_timestamp_ntz=True)
    stored = _stored(schema, partitions)
    read = partial(columnar.batches, format_name, schema=to_arrow_schema(stored, timezone="UTC"))
    return _run(session, into_tasks(files, lambda _: True), read, stored, partitions)


def _text_frame(
    session: SparkSession,
    text: TextFormat,
    files: Sequence[Piece],
    schema: T.StructType | None,
    partitions: list[str],
) -> DataFrame:
    text.check(files)
    tasks = into_tasks(files, text.can_cut)
    header = next(chain.from_iterable(text.records(files[0])), None) if text.has_header else None
    options = {name: value for name, value in text.options.items() if name not in _FOR_FILES}
    if schema is None:
        sample = _run(session, tasks, partial(_records, text, header, tasks[0][0]), _RECORD, [])
        schema = getattr(session.read.options(**options), text.format)(sample).schema
    else:
        schema = _stored(schema, partitions)
    records = _run(session, tasks, partial(_records, text, header, None), _RECORD, partitions)
    options |= {"header": "false"}
    if options.get("mode", "").upper() != "DROPMALFORMED":
        return records.select(F.inline(_parsed(text.format, schema, options)), *records.columns[1:])
    if partitions:
        raise ConfigurationError(
            f"DROPMALFORMED does not work on partition folders such as that of {files[0].file}. "
            "Use the mode PERMISSIVE, and filter in refine."
        )
    return getattr(session.read.options(**options).schema(schema), text.format)(records)


def _parsed(format_name: str, schema: T.StructType, options: dict[str, str]) -> Column:
    """An array of rows, since a JSON record may be one."""
    if format_name == "csv":
        return F.array(F.from_csv("record", _ddl(schema), options))
    return F.coalesce(F.from_json("record", T.ArrayType(schema), options), F.array(F.lit(None).cast(schema)))


def _ddl(schema: T.StructType) -> str:
    return ", ".join(f"`{f.name.replace('`', '``')}` {f.dataType.simpleString()}" for f in schema)


def _records(
    text: TextFormat, header: str | None, keeps_header: Piece | None, piece: Piece
) -> Iterator[list[pa.Array]]:
    at_header = text.has_header and piece.index == 0 and piece != keeps_header
    for records in text.records(piece):
        if at_header and records:
            at_header, found = False, records.pop(0)
            if found != header and not is_on(text.options, "enforceschema"):
                raise DataError(
                    f"CSV files need the same header, but {piece.file} has {found[:200]!r} and the first "
                    f"has {(header or '')[:200]!r}. Leave one out, or pass options={{'header': False}}."
                )
        yield [pa.array(records, pa.string())]


def _run(
    session: SparkSession,
    tasks: list[list[Piece]],
    read: _Reader,
    schema: T.StructType,
    partitions: list[str],
) -> DataFrame:
    """Credentials travel inside the function, of which a plan shows only the name."""
    names = [*schema.names, *map(_carrier, range(len(partitions)))]
    types = [*(field.dataType for field in schema), *(T.StringType() for _ in partitions)]
    # mapInArrow takes a dot in a name for a struct's field.
    plain = T.StructType([T.StructField(f"c{index}", kind) for index, kind in enumerate(types)])
    parcels, plain_names = [pickle.dumps(pieces) for pieces in tasks], plain.names

    def fetch(numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with carrying_errors():
            for number in (number for batch in numbers for number in batch.column(0).to_pylist()):
                for piece in pickle.loads(parcels[number]):
                    values = [pa.scalar(piece.partition.get(name), pa.string()) for name in partitions]
                    for columns in read(piece):
                        columns += [pa.repeat(value, len(columns[0])) for value in values]
                        yield pa.record_batch(columns, plain_names)

    return session.range(0, len(tasks), numPartitions=len(tasks)).mapInArrow(fetch, plain).toDF(*names)
