"""A frame of the rows that Python tasks read from a split's files, with their partition columns."""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.file_reader import ReadPiece
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.partitions import partition_types
from airflow_torch.sources.pieces import Piece
from airflow_torch.spark.arrow_types import from_arrow_type
from airflow_torch.spark.failures import carrying_errors
from airflow_torch.spark.mapping import map_on_spark
from airflow_torch.spark.sources.pruning import PartitionTexts, prunable_frame

FrameBuilder = Callable[[list[Listing]], DataFrame]  # gives the rows in the order of the listings

METADATA = "_metadata"
# Up to here, starting a Spark job takes longer than a first pass does.
SMALL_BYTES = 1 << 20
_FEW_FILES = 200

_METADATA_TYPE = from_arrow_type(
    pa.struct({"file_path": "string", "file_name": "string", "file_size": "int64"})
)
_SAFE_IN_PATHS = "/:=@+,&$;!*'()"  # as in Hadoop's paths


def parse_source_schema(source: Source) -> T.StructType | None:
    schema = None if source.schema is None else T.DataType.fromDDL(source.schema)
    if schema is None or isinstance(schema, T.StructType):
        return schema
    raise ConfigurationError(f"source_schema must be like 'id BIGINT, name STRING', not {source.schema!r}.")


def partition_columns(files: Sequence[Piece], source: Source) -> dict[str, T.DataType]:
    """The columns that these files' paths give, in types that suit every split."""
    given = {field.name.lower(): field.dataType for field in parse_source_schema(source) or ()}
    types = partition_types(
        p.partition for one in source.all_listings if not one.snapshot for p in one.pieces
    )
    names = dict.fromkeys(name for piece in files for name in piece.partition)
    columns = {name: given.get(name.lower()) or from_arrow_type(types[name]) for name in names}
    return columns | metadata_column(source)


def metadata_column(source: Source) -> dict[str, T.DataType]:
    return {METADATA: _METADATA_TYPE} if source.has_metadata else {}


def map_tasks(
    session: SparkSession, function: Callable[[list[Piece]], Any], tasks: list[list[Piece]]
) -> list[Any]:
    sizes = [piece.size for task in tasks for piece in task]
    is_small = len(sizes) <= _FEW_FILES and sum(sizes) <= SMALL_BYTES
    return list(map(function, tasks)) if is_small else map_on_spark(session, function, tasks, code=None)


def task_frame(
    session: SparkSession,
    tasks: list[list[Piece]],
    read: ReadPiece,
    schema: T.StructType,
    partitions: dict[str, T.DataType],
    *,
    prunes: bool = False,
) -> DataFrame:
    """`read` gives the columns of `schema`, and those of `partitions` follow.

    With `prunes`, a later filter on `partitions` spares the reading of files. Credentials travel inside a
    function, of which a plan shows only the name.
    """
    # Spark takes a dot in a name for a struct's field.
    plain = T.StructType([T.StructField(f"c{at}", field.dataType) for at, field in enumerate(schema)])
    text_columns = [f"__airflow_torch_partition_{at}" for at in range(len(partitions))]
    can_prune = prunes and partitions.keys() - {METADATA} and hasattr(F, "arrow_udf")  # since Spark 4.1
    texts = partial(_partition_texts, list(partitions))
    frame = (prunable_frame if can_prune else _mapped_frame)(
        session, tasks or [[]], read, plain, text_columns, texts
    )
    values = {
        name: _cast_text(one, kind)
        for one, (name, kind) in zip(text_columns, partitions.items(), strict=True)
    }
    frame = frame.toDF(*schema.names, *text_columns)
    return frame.withColumns(values).drop(*text_columns) if values else frame


def _partition_texts(names: list[str], piece: Piece) -> list[str | None]:
    values = piece.partition
    if METADATA in names:
        path = quote(piece.spark_path, _SAFE_IN_PATHS)
        described = {"file_path": path, "file_name": path.rpartition("/")[2], "file_size": piece.size}
        values = values | {METADATA: json.dumps(described)}
    return [None if values.get(name) is None else str(values[name]) for name in names]


def _cast_text(column: str, kind: T.DataType) -> Column:
    return F.from_json(column, kind) if isinstance(kind, T.StructType) else F.col(column).cast(kind)


def _mapped_frame(
    session: SparkSession,
    tasks: list[list[Piece]],
    read: ReadPiece,
    schema: T.StructType,
    text_columns: list[str],
    texts: PartitionTexts,
) -> DataFrame:
    whole = T.StructType([*schema, *(T.StructField(name, T.StringType()) for name in text_columns)])
    pickled_tasks, names = [pickle.dumps(pieces) for pieces in tasks], whole.names

    def fetch(numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with carrying_errors():
            for number in (number for batch in numbers for number in batch.column(0).to_pylist()):
                for piece in pickle.loads(pickled_tasks[number]):
                    values = [pa.scalar(text, pa.string()) for text in texts(piece)]
                    for columns in read(piece):
                        columns += [pa.repeat(value, len(columns[0])) for value in values]
                        yield pa.record_batch(columns, names)

    return session.range(0, len(tasks), numPartitions=len(tasks)).mapInArrow(fetch, whole)
