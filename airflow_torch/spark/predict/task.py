"""The Spark task that scores one partition and writes it as a shard. The model outlives it."""

import pickle
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
from pyspark import TaskContext

from airflow_torch.errors import ConfigurationError
from airflow_torch.packaging.imports import importable
from airflow_torch.spark.artifacts import ShippedCode
from airflow_torch.spark.errors import forward_errors_to_driver
from airflow_torch.spark.predict.shards import ShardScorer

RESULT_SCHEMA = "result binary"


@dataclass(frozen=True)
class PredictTask:
    scorer: ShardScorer
    code: ShippedCode | None

    def run(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        assert context is not None
        with forward_errors_to_driver(), importable(self.code.local_path() if self.code else None):
            # By itself, each worker of a host would start a thread for every core.
            scored = self.scorer.write(context.partitionId(), batches, self._gpu(context), context.cpus())
        if scored is not None:
            yield pa.record_batch({"result": [pickle.dumps(scored)]})

    def _gpu(self, context: TaskContext) -> str | None:
        if (gpus := self.scorer.gpus) is None:
            return None
        if leased := gpus.leased:
            return leased[context.partitionId() % len(leased)]
        granted = context.resources().get("gpu")
        if not granted or not granted.addresses:
            raise ConfigurationError(
                f"gpus_per_node is set, and Spark gave the task on {socket.gethostname()} no GPU. Set "
                "spark.task.resource.gpu.amount and spark.executor.resource.gpu.amount; with Spark Connect, "
                "on its server."
            )
        return granted.addresses[0]
