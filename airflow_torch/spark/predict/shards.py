"""Maps the predictor over a source's partitions, each to a shard, whether Spark runs them or the task."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyspark.sql import types as T

from airflow_torch.datasets.manifest import Shard
from airflow_torch.datasets.writer import write_shard
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.inference.batch_fields import needed_columns
from airflow_torch.inference.report import ScoringReport, check_same_outputs
from airflow_torch.packaging import pickling
from airflow_torch.settings.arguments import suggest
from airflow_torch.spark.columns import check_column_names, check_column_type, parquet_type
from airflow_torch.spark.predict.config import SPLIT, PredictConfig, check_same_model
from airflow_torch.spark.predict.spreads import OutputSpreads, classes_of
from airflow_torch.spark.sources.written import WrittenShards
from airflow_torch.storage.location import Location

if TYPE_CHECKING:
    import torch

    from airflow_torch.inference.predictor import Predictor

log = logging.getLogger(__name__)

# A worker is kept for the next partition. At most one model, by its job and its GPU.
_loaded: dict[tuple[str, str | None], "Predictor"] = {}


@dataclass(frozen=True)
class ScoredPartition:
    """All that the driver sees of a partition."""

    partition: int
    schema: pa.Schema
    shard: Shard
    report: ScoringReport
    spreads: OutputSpreads


@dataclass(frozen=True)
class GpuAllocation:
    min_memory: int | None
    leased: list[str] | None  # None where Spark allocates them


@dataclass(frozen=True)
class ShardScorer:
    folder: Location  # it is new for each job
    scoring: bytes = field(repr=False)
    columns: list[str]  # those of the source that it must get, in their order
    unread: list[str]
    keys: list[str]
    gpus: GpuAllocation | None
    classes: list[Any] = field(repr=False)

    @classmethod
    def of(
        cls, plan: PredictConfig, schema: T.StructType, folder: Location, gpus: GpuAllocation | None
    ) -> "ShardScorer":
        check_column_names(names := schema.names)
        if missing := min(set(plan.keys or ()) - set(names), default=None):
            raise ConfigurationError(
                f"keys names {missing!r}, which is not a column. {suggest(missing, names)}"
            )
        keys, wanted = list(plan.keys or names), needed_columns(plan.scoring, plan.inputs)
        unread = [] if wanted is None else sorted(set(names).difference(wanted, keys))
        read = [one for one in schema if one.name not in unread]
        for one in read:
            check_column_type(one.name, one.dataType)
        scoring = pickling.dumps(plan.scoring, code=plan.code)
        classes = classes_of(plan.inputs.features)
        return cls(folder, scoring, [one.name for one in read], unread, keys, gpus, classes)

    def write(
        self, number: int, batches: Iterable[pa.RecordBatch], gpu: str | None, threads: int | None = None
    ) -> ScoredPartition | None:
        """None for a partition with no rows."""
        filled, report = (batch for batch in batches if batch.num_rows), ScoringReport()
        if (first := next(filled, None)) is None:
            return None
        schema = pa.schema(zip(self.columns, map(parquet_type, first.schema.types), strict=True))
        rows = (pa.record_batch(batch.columns, schema=schema) for batch in chain([first], filled))
        spreads = OutputSpreads(self.classes)
        scored = spreads.watch(self._predictor(gpu, threads).score(rows, self.keys, report), len(self.keys))
        head = next(scored)
        shard = write_shard(
            self.folder, SPLIT, number, chain([head], scored), kind="parquet", compression="snappy"
        )
        assert shard is not None
        return ScoredPartition(number, head.schema, shard, report, spreads)

    def _predictor(self, gpu: str | None, threads: int | None) -> "Predictor":
        import torch  # Spark's driver does without it

        from airflow_torch.inference.predictor import Predictor

        if (key := (self.folder.uri, gpu)) not in _loaded:
            unload_model()
            torch.cuda.empty_cache()
            if threads:
                torch.set_num_threads(threads)
            if self.gpus and gpu is not None:
                torch.cuda.set_device(device := _checked_device(gpu, self.gpus))
            else:
                device = torch.device("cpu")
            _loaded[key] = Predictor(pickling.loads(self.scoring), device, self.unread)
        return _loaded[key]


def unload_model() -> None:
    _loaded.clear()


def collect_shards(
    plan: PredictConfig, scored: Iterable[ScoredPartition], reading: Callable[[], Mapping[str, Any]]
) -> WrittenShards:
    """Checks that the partitions make one result. `reading` gives the details of how the source was read."""
    partitions = sorted(scored, key=attrgetter("partition"))
    check_same_model(plan)
    if not partitions:
        after = "" if plan.refine is None else " after refine"
        raise DataError(
            f"The source is empty: it has no rows{after}. Check that the data has arrived, or skip this "
            "task when there is none."
        )
    report, spreads = ScoringReport(), OutputSpreads(classes_of(plan.inputs.features))
    for partition in partitions:
        check_same_outputs(partitions[0].schema, partition.schema)
        report.add(partition.report)
        spreads.merge(partition.spreads)
    rows = sum(partition.shard.rows for partition in partitions)
    report.check_numbers(rows)
    report.log_summary(rows)
    details = {"model": plan.scoring.model.uri, "outputs": spreads.to_json(), **report.details, **reading()}
    return WrittenShards(partitions[0].schema, {SPLIT: [one.shard for one in partitions]}, details)


@contextmanager
def allocate_gpus(
    plan: PredictConfig, holder: str, should_stop: Callable[[], bool], *, on_this_host: bool
) -> Iterator[GpuAllocation | None]:
    count, memory = plan.gpus_per_node, plan.min_gpu_memory
    if not count or not on_this_host:
        yield GpuAllocation(memory, None) if count else None
        return
    from airflow_torch.gpu.lease import lease_gpus

    with lease_gpus(count, memory, holder=holder, should_stop=should_stop, on_wait=log.info) as lease:
        log.info("Using the GPUs %s.", ",".join(lease.devices))
        yield GpuAllocation(memory, lease.devices)


def _checked_device(address: str, gpus: GpuAllocation) -> "torch.device":
    from airflow_torch.gpu.allocated import check_allocated_gpus
    from airflow_torch.inference.devices import cuda_device

    return cuda_device(address if gpus.leased else check_allocated_gpus([address], gpus.min_memory)[0])
