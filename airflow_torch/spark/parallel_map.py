"""Runs a Python function over a list, one Spark task to an item."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import SparkSession

from airflow_torch.packaging import pickling
from airflow_torch.packaging.imports import importable
from airflow_torch.spark.artifacts import ship_code, ship_package
from airflow_torch.spark.errors import forward_errors_to_driver, translate_spark_errors

Item = TypeVar("Item")
Result = TypeVar("Result")

# A task unpacks only the chunk that holds its item.
_CHUNK_ITEMS = 64


def map_on_spark(
    session: SparkSession, function: Callable[[Item], Result], items: Iterable[Item], *, code: Path | None
) -> list[Result]:
    """`function(item)` for each item, in order. Spark may run a task twice; one result of it is kept.

    This package's errors, raised in a task, are raised here with the same type and message.
    """
    inputs = list(items)
    if not inputs:
        return []
    ship_package(session)
    shipped = ship_code(session, code)
    packed_function = pickling.dumps(function, code=code)
    chunks = [
        pickling.dumps(inputs[start : start + _CHUNK_ITEMS], code=code)
        for start in range(0, len(inputs), _CHUNK_ITEMS)
    ]

    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for index in batch.column(0).to_pylist():
                chunk, offset = divmod(index, _CHUNK_ITEMS)
                with (
                    forward_errors_to_driver(),
                    importable(here := shipped.local_path() if shipped else None),
                ):
                    result = pickling.loads(packed_function)(pickling.loads(chunks[chunk])[offset])
                    packed_result = pickling.dumps(result, code=here)
                yield pa.record_batch({"index": [index], "result": [packed_result]})

    with translate_spark_errors("run its tasks"):
        indexes = session.range(0, len(inputs), numPartitions=len(inputs))
        results = dict(map(tuple, indexes.mapInArrow(run, "index long, result binary").collect()))
    with importable(code):
        return [pickling.loads(results[index]) for index in range(len(inputs))]
