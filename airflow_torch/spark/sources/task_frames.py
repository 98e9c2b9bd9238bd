"""A frame of the rows that Python tasks read from a split's files, with its partition columns."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.pieces import Piece, partition_types, whole_file
from airflow_torch.spark.failures import carrying_errors

Row = TypeVar("Row")
_Reader = Callable[[Piece], Iterator[list[pa.Array]]]

_BATCH_BYTES = 4 << 20


def files_of(listings: Iterable[Listing]) -> list[Piece]:
    return [whole_file(entry, listing.folder) for listing in listings for entry in listing.files or ()]


def given_schema(source: Source) -> T.StructType | None:
    schema = None if source.schema is None else T.DataType.fromDDL(source.schema)
    if schema is None or isinstance(schema, T.StructType):
        return schema
    raise ConfigurationError(f"source_schema must be like 'id BIGINT, name STRING', not {source.schema!r}.")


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
    read: _Reader,
    schema: T.StructType,
    *,
    partitions: dict[str, T.DataType | str],
    parse: Callable[[DataFrame, Sequence[str]], DataFrame] = lambda frame, _: frame,
) -> DataFrame:
    """`read` gives the columns of `schema`. `parse` makes others of them, and keeps those it is named."""
    frame = _run_tasks(session, tasks, read, schema, list(partitions))
    carriers = _carriers(len(partitions))
    values = {
        name: F.col(carrier).cast(kind)
        for (name, kind), carrier in zip(partitions.items(), carriers, strict=True)
    }
    frame = parse(frame, carriers)
    return frame.withColumns(values).drop(*carriers) if values else frame


def partitions_of(files: Sequence[Piece], given: T.StructType | None = None) -> dict[str, T.DataType | str]:
    types = {field.name.lower(): field.dataType for field in given or ()}
    return {name: types.get(name.lower(), kind) for name, kind in partition_types(files).items()}


def _carriers(count: int) -> list[str]:
    """The columns that bring the partitions' values out of the tasks, as text."""
    return [f"__airflow_torch_partition_{index}" for index in range(count)]


def _run_tasks(
    session: SparkSession,
    tasks: list[list[Piece]],
    read: _Reader,
    schema: T.StructType,
    partitions: list[str],
) -> DataFrame:
    """Credentials travel inside the function, of which a plan shows only the name."""
    names = [*schema.names, *_carriers(len(partitions))]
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
