"""The Spark task that writes one partition as shards, and reports them."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import itemgetter

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext

from airflow_torch.datasets.manifest import Shard
from airflow_torch.datasets.writer import write_shard
from airflow_torch.errors import ConfigurationError
from airflow_torch.spark.columns import parquet_type
from airflow_torch.spark.errors import forward_errors_to_driver
from airflow_torch.spark.repartition.shard_sizing import COMPRESSION, split_into_shards
from airflow_torch.storage.location import Location

REPORT_SCHEMA = "report binary"


@dataclass
class WrittenPartition:
    """All that the driver sees of a partition."""

    partition: int
    schema: pa.Schema
    shards: dict[str, list[Shard]] = field(default_factory=dict)
    unmatched_rows: int = 0


@dataclass(frozen=True)
class PartitionWriter:
    folder: Location
    columns: list[str]
    splits: tuple[str, ...]
    shard_bytes: int | None  # None: one shard for each split
    shuffled: bool

    def write(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Takes the user's columns, then the split's index, by which the rows are sorted."""
        with forward_errors_to_driver():
            report = self._write(iter(batches))
        if report is not None:
            yield pa.record_batch({"report": [pickle.dumps(report)]})

    def _write(self, batches: Iterator[pa.RecordBatch]) -> WrittenPartition | None:
        first, task = next(batches, None), TaskContext.get()
        if first is None:
            return None
        report = WrittenPartition(task.partitionId() if task else 0, self._schema(first.schema))
        for index, runs in groupby(_runs(chain([first], batches), report.schema), key=itemgetter(0)):
            rows = map(itemgetter(1), runs)
            if index == len(self.splits):
                report.unmatched_rows += sum(map(len, rows))
            else:
                name = self.splits[index]
                report.shards.setdefault(name, []).extend(self._shards(name, report.partition, rows))
        return report

    def _schema(self, received: pa.Schema) -> pa.Schema:
        return pa.schema(zip(self.columns, map(parquet_type, received.types[:-1]), strict=True))

    def _shards(self, split: str, number: int, rows: Iterator[pa.RecordBatch]) -> Iterator[Shard]:
        parts = (
            [rows]
            if self.shard_bytes is None
            else split_into_shards(rows, self.shard_bytes, uniform=self.shuffled)
        )
        try:
            for part in parts:
                if shard := write_shard(
                    self.folder, split, number, part, kind="parquet", compression=COMPRESSION
                ):
                    yield shard
        except pa.ArrowNotImplementedError as error:
            raise ConfigurationError(
                f"A column has a type that Parquet cannot store ({error}). Cast or drop it in refine."
            ) from error


def _runs(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in batches:
        rows = pa.RecordBatch.from_arrays(batch.columns[:-1], schema=schema)
        runs, start = pc.run_end_encode(batch.columns[-1]), 0
        for index, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
            yield index, rows.slice(start, end - start)
            start = end
