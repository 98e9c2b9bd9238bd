"""The Spark task that writes one partition as shards, and reports them."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import itemgetter

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext

from airflow_torch.spark.columns import parquet_type
from airflow_torch.spark.errors import forward_errors_to_driver
from airflow_torch.spark.repartition.parts import PartRows
from airflow_torch.spark.repartition.shard_sizing import write_shards
from airflow_torch.storage.location import Location

REPORT_SCHEMA = "report binary"


@dataclass
class WrittenPartition:
    """All that the driver sees of a partition."""

    partition: int
    schema: pa.Schema
    parts: dict[int, PartRows] = field(default_factory=dict)


@dataclass(frozen=True)
class PartitionWriter:
    folders: list[Location]  # of each part
    columns: list[str]
    splits: tuple[str, ...]
    shard_bytes: int | None  # None: one shard for each split
    shuffled: bool

    def write(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Takes the user's columns, then SLOT, by which the rows are sorted."""
        with forward_errors_to_driver():
            report = self._write(iter(batches))
        if report is not None:
            yield pa.record_batch({"report": [pickle.dumps(report)]})

    def _write(self, batches: Iterator[pa.RecordBatch]) -> WrittenPartition | None:
        first, task = next(batches, None), TaskContext.get()
        if first is None:
            return None
        report = WrittenPartition(task.partitionId() if task else 0, self._schema(first.schema))
        for slot, runs in groupby(_runs(chain([first], batches), report.schema), key=itemgetter(0)):
            (part, index), rows = divmod(slot, len(self.splits) + 1), map(itemgetter(1), runs)
            written = report.parts.setdefault(part, PartRows({}))
            if index == len(self.splits):
                written.unmatched += sum(map(len, rows))
                continue
            name = self.splits[index]
            written.shards.setdefault(name, []).extend(
                write_shards(
                    self.folders[part], name, report.partition, rows, self.shard_bytes, uniform=self.shuffled
                )
            )
        return report

    def _schema(self, received: pa.Schema) -> pa.Schema:
        return pa.schema(zip(self.columns, map(parquet_type, received.types[:-1]), strict=True))


def _runs(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in batches:
        rows = pa.RecordBatch.from_arrays(batch.columns[:-1], schema=schema)
        runs, start = pc.run_end_encode(batch.columns[-1]), 0
        for index, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
            yield index, rows.slice(start, end - start)
            start = end
