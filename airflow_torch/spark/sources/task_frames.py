"""A frame of the rows that Python tasks read from a split's files, with their partition columns."""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar
from urllib.parse import quote

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.partitions import partition_types
from airflow_torch.sources.pieces import Piece
from airflow_torch.spark.failures import carrying_errors
from airflow_torch.spark.sources.pruning import Reader, Texts, prunable_frame

Row = TypeVar("Row")

METADATA = "_metadata"

_METADATA_TYPE = (
    T.StructType()
    .add("file_path", T.StringType())
    .add("file_name", T.StringType())
    .add("file_size", T.LongType())
)
_BATCH_BYTES = 4 << 20
_UNQUOTED = "/:=@+,&$;!*'()"  # as in Hadoop's paths


def files_of(listings: Iterable[Listing]) -> list[Piece]:
    return [piece for listing in listings for piece in listing.pieces]


def given_schema(source: Source) -> T.StructType | None:
    schema = None if source.schema is None else T.DataType.fromDDL(source.schema)
    if schema is None or isinstance(schema, T.StructType):
        return schema
    raise ConfigurationError(f"source_schema must be like 'id BIGINT, name STRING', not {source.schema!r}.")


def partitions_of(files: Sequence[Piece], source: Source) -> dict[str, T.DataType]:
    """The columns that these files' paths give, in types that suit every split."""
    given = {field.name.lower(): field.dataType for field in given_schema(source) or ()}
    plain = files_of(one for one in source.all_listings if not one.snapshot)
    types = partition_types(piece.partition for piece in plain)
    names = dict.fromkeys(name for piece in files for name in piece.partition)
    return {name: given.get(name.lower()) or from_arrow_type(types[name]) for name in names} | metadata_of(
        source
    )


def metadata_of(source: Source) -> dict[str, T.DataType]:
    return {METADATA: _METADATA_TYPE} if source.has_metadata else {}


def spark_path(piece: Piece) -> str:
    return f"file:{piece.file}" if piece.file.is_local else str(piece.file)


def in_batches(rows: Iterable[Row], size_of: Callable[[Row], int]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        if (size := size + size_of(row)) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def task_frame(
    session: SparkSession,
    tasks: list[list[Piece]],
    read: Reader,
    schema: T.StructType,
    *,
    partitions: dict[str, T.DataType],
    parse: Callable[[DataFrame, Sequence[str]], DataFrame] = lambda frame, _: frame,
    prunes: bool = False,
) -> DataFrame:
    """`read` gives the columns of `schema`. `parse` makes others of them, and keeps those it is named.

    With `prunes`, a later filter on `partitions` spares the reading of files. Credentials travel inside a
    function, of which a plan shows only the name.
    """
    # Spark takes a dot in a name for a struct's field.
    plain = T.StructType([T.StructField(f"c{at}", field.dataType) for at, field in enumerate(schema)])
    carriers = [f"__airflow_torch_partition_{at}" for at in range(len(partitions))]
    can_prune = prunes and partitions.keys() - {METADATA} and hasattr(F, "arrow_udf")  # since Spark 4.1
    texts = partial(_texts, list(partitions))
    frame = (prunable_frame if can_prune else _mapped_frame)(session, tasks, read, plain, carriers, texts)
    frame = parse(frame.toDF(*schema.names, *carriers), carriers)
    values = {name: _typed(one, kind) for one, (name, kind) in zip(carriers, partitions.items(), strict=True)}
    return frame.withColumns(values).drop(*carriers) if values else frame


def _texts(names: list[str], piece: Piece) -> list[str | None]:
    values = piece.partition
    if METADATA in names:
        path = quote(spark_path(piece), _UNQUOTED)
        described = {"file_path": path, "file_name": path.rpartition("/")[2], "file_size": piece.size}
        values = values | {METADATA: json.dumps(described)}
    return [None if values.get(name) is None else str(values[name]) for name in names]


def _typed(carrier: str, kind: T.DataType) -> Column:
    return F.from_json(carrier, kind) if isinstance(kind, T.StructType) else F.col(carrier).cast(kind)


def _mapped_frame(
    session: SparkSession,
    tasks: list[list[Piece]],
    read: Reader,
    schema: T.StructType,
    carriers: list[str],
    texts: Texts,
) -> DataFrame:
    whole = T.StructType([*schema, *(T.StructField(name, T.StringType()) for name in carriers)])
    parcels, names = [pickle.dumps(pieces) for pieces in tasks], whole.names

    def fetch(numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with carrying_errors():
            for number in (number for batch in numbers for number in batch.column(0).to_pylist()):
                for piece in pickle.loads(parcels[number]):
                    values = [pa.scalar(text, pa.string()) for text in texts(piece)]
                    for columns in read(piece):
                        columns += [pa.repeat(value, len(columns[0])) for value in values]
                        yield pa.record_batch(columns, names)

    return session.range(0, len(tasks), numPartitions=len(tasks)).mapInArrow(fetch, whole)
