"""The Spark task that scores one partition and writes it as a shard. The model outlives it."""

import pickle
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa
from pyspark import TaskContext

from airflow_torch.datasets.manifest import Shard
from airflow_torch.datasets.writer import write_shard
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.report import ScoringReport
from airflow_torch.packaging import pickling
from airflow_torch.packaging.imports import importable
from airflow_torch.spark.artifacts import ShippedCode
from airflow_torch.spark.columns import parquet_type
from airflow_torch.spark.errors import forward_errors_to_driver
from airflow_torch.spark.predict.config import SPLIT
from airflow_torch.storage.location import Location

if TYPE_CHECKING:
    import torch

    from airflow_torch.inference.predictor import Predictor

RESULT_SCHEMA = "result binary"

# Spark keeps a Python worker for the next task. At most one model, by its job and its GPU.
_loaded: dict[tuple[str, str | None], "Predictor"] = {}


@dataclass(frozen=True)
class ScoredPartition:
    """All that the driver sees of a partition."""

    partition: int
    schema: pa.Schema
    shard: Shard
    report: ScoringReport


@dataclass(frozen=True)
class GpuAllocation:
    min_memory: int | None
    leased: list[str] | None  # None where Spark allocates them


@dataclass(frozen=True)
class PredictTask:
    folder: Location  # it is new for each job
    scoring: bytes = field(repr=False)
    code: ShippedCode | None
    columns: list[str]
    unread: list[str]
    keys: list[str]
    gpus: GpuAllocation | None

    def run(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with forward_errors_to_driver(), importable(self.code.local_path() if self.code else None):
            scored = self._score(batch for batch in batches if batch.num_rows)
        if scored is not None:
            yield pa.record_batch({"result": [pickle.dumps(scored)]})

    def _score(self, batches: Iterator[pa.RecordBatch]) -> ScoredPartition | None:
        first, context, report = next(batches, None), TaskContext.get(), ScoringReport()
        if first is None or context is None:
            return None
        schema = pa.schema(zip(self.columns, map(parquet_type, first.schema.types), strict=True))
        rows = (pa.record_batch(batch.columns, schema=schema) for batch in chain([first], batches))
        scored = self._scorer(context).score(rows, self.keys, report)
        head, number = next(scored), context.partitionId()
        shard = write_shard(
            self.folder, SPLIT, number, chain([head], scored), kind="parquet", compression="snappy"
        )
        assert shard is not None
        return ScoredPartition(number, head.schema, shard, report)

    def _scorer(self, context: TaskContext) -> "Predictor":
        import torch  # the driver does without it

        from airflow_torch.inference.predictor import Predictor

        address = self._gpu_address(context)
        if (key := (self.folder.uri, address)) not in _loaded:
            _loaded.clear()
            torch.cuda.empty_cache()
            # By itself, each worker of a host would start a thread for every core.
            torch.set_num_threads(context.cpus())
            if self.gpus and address is not None:
                torch.cuda.set_device(device := _checked_device(address, self.gpus))
            else:
                device = torch.device("cpu")
            _loaded[key] = Predictor(pickling.loads(self.scoring), device, self.unread)
        return _loaded[key]

    def _gpu_address(self, context: TaskContext) -> str | None:
        if self.gpus is None:
            return None
        if leased := self.gpus.leased:
            return leased[context.partitionId() % len(leased)]
        granted = context.resources().get("gpu")
        if not granted or not granted.addresses:
            raise ConfigurationError(
                f"gpus_per_node is set, and Spark gave the task on {socket.gethostname()} no GPU. Set "
                "spark.task.resource.gpu.amount and spark.executor.resource.gpu.amount; with Spark Connect, "
                "on its server."
            )
        return granted.addresses[0]


def _checked_device(address: str, gpus: GpuAllocation) -> "torch.device":
    from airflow_torch.gpu.allocated import check_allocated_gpus
    from airflow_torch.inference.devices import cuda_device

    return cuda_device(address if gpus.leased else check_allocated_gpus([address], gpus.min_memory)[0])
