"""Rows that Python reads, in a plan where a later filter on their partitions spares whole files.

Spark moves no filter past mapInArrow, and gives a Python data source the filters of another scan of the same
frame. It does move one past `inline`. So each piece gets some rows, its slots, and a function fills each slot
with a batch of rows.
"""

import pickle
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.sources.file_reader import ReadPiece
from airflow_torch.sources.pieces import Piece
from airflow_torch.spark.errors import forward_errors_to_driver
from airflow_torch.spark.internals import to_arrow_type

PartitionTexts = Callable[[Piece], list[str | None]]  # its values of the partition columns

_SLOT_BYTES = 1 << 16  # of a file. Where they hold more than a batch, the last slot takes the rest


def prunable_frame(
    session: SparkSession,
    tasks: list[list[Piece]],
    read: ReadPiece,
    schema: T.StructType,
    text_columns: list[str],
    texts: PartitionTexts,
) -> DataFrame:
    """The columns of `schema`, and then `text_columns`, which hold each piece's `texts`."""
    rows = [
        (task, at, piece.size // piece.count // _SLOT_BYTES + 1, *texts(piece))
        for task, pieces in enumerate(tasks)
        for at, piece in enumerate(pieces)
    ]
    columns = pa.schema(
        [
            *((name, pa.int64()) for name in ("id", "piece", "slots")),
            *((name, pa.string()) for name in text_columns),
        ]
    )
    listing = pa.Table.from_pylist([dict(zip(columns.names, row, strict=True)) for row in rows], columns)
    pickled_tasks, fields = [pickle.dumps(pieces) for pieces in tasks], list(to_arrow_type(schema))

    def fill(slots: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        with forward_errors_to_driver():
            numbers = (zip(*(column.to_pylist() for column in batch), strict=True) for batch in slots)
            yield from _fill_slots((slot for batch in numbers for slot in batch), pickled_tasks, read, fields)

    fill_slots = F.arrow_udf(fill, T.ArrayType(schema))  # type: ignore[call-overload]
    return (
        session.range(0, len(tasks), numPartitions=len(tasks))
        .join(F.broadcast(session.createDataFrame(listing)), "id")
        .sortWithinPartitions("id", "piece")
        .withColumn("left", F.explode(F.sequence("slots", F.lit(1))))
        .select(F.inline(fill_slots("id", "piece", "slots", "left")), *text_columns)
    )


def _fill_slots(
    slots: Iterator[tuple[int, ...]], pickled_tasks: list[bytes], read: ReadPiece, fields: list[pa.Field]
) -> Iterator[pa.Array]:
    nothing = pa.array([], pa.struct(fields))
    load_task = lru_cache(1)(lambda task: pickle.loads(pickled_tasks[task]))
    batches: Iterator[list[pa.Array]] = iter(())
    for task, at, count, left in slots:
        if left == count:
            batches = read(load_task(task)[at])
        taken = [
            pa.StructArray.from_arrays(one, fields=fields) for one in islice(batches, 1 if left > 1 else None)
        ]
        rows = pa.concat_arrays(taken) if taken else nothing
        yield pa.ListArray.from_arrays([0, len(rows)], rows)
