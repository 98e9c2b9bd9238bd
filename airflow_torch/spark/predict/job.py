"""Reads, refines, scores and writes, in one Spark query with no shuffle."""

import logging
import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

from pyspark.sql import DataFrame, SparkSession

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.inference.batch_fields import needed_columns
from airflow_torch.inference.report import ScoringReport, check_same_outputs
from airflow_torch.packaging import pickling
from airflow_torch.settings.arguments import suggest
from airflow_torch.spark import nodes
from airflow_torch.spark.artifacts import is_local_session, ship_code
from airflow_torch.spark.columns import check_column_names, check_column_type
from airflow_torch.spark.errors import translate_spark_errors
from airflow_torch.spark.predict.config import SPLIT, PredictConfig, check_same_model
from airflow_torch.spark.predict.task import RESULT_SCHEMA, GpuAllocation, PredictTask, ScoredPartition
from airflow_torch.spark.session import override_conf
from airflow_torch.spark.sources.reading import READ_CONF
from airflow_torch.spark.sources.rows import SourceFrames, open_source_frames
from airflow_torch.spark.sources.written import WrittenShards
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictJob:
    plan: PredictConfig
    read: SourceFrames
    gpus: GpuAllocation | None

    @property
    def is_reusable(self) -> bool:
        return self.read.is_covered_by_reuse_key(self.read.frames[None])

    def write(self, folder: Location) -> WrittenShards:
        partitions = self._score(self.read.frames[None], folder)
        check_same_model(self.plan)
        if not partitions:
            after = "" if self.plan.refine is None else " after refine"
            raise DataError(
                f"The source is empty: it has no rows{after}. Check that the data has arrived, or skip this "
                "task when there is none."
            )
        report = ScoringReport()
        for partition in partitions:
            check_same_outputs(partitions[0].schema, partition.schema)
            report.add(partition.report)
        rows = sum(partition.shard.rows for partition in partitions)
        report.check_numbers(rows)
        report.log_summary(rows)
        details = {"model": self.plan.scoring.model.uri, **report.details, **self.read.record(folder)}
        return WrittenShards(
            partitions[0].schema, {SPLIT: [partition.shard for partition in partitions]}, details
        )

    def _score(self, frame: DataFrame, folder: Location) -> list[ScoredPartition]:
        plan, fields = self.plan, frame.schema.fields
        check_column_names(names := [field.name for field in fields])
        keys, wanted = _keys(plan, names), needed_columns(plan.scoring, plan.inputs)
        places = [
            index for index, name in enumerate(names) if wanted is None or name in wanted or name in keys
        ]
        for index in places:
            check_column_type(names[index], fields[index].dataType)
        task = PredictTask(
            folder,
            pickling.dumps(plan.scoring, code=plan.code),
            ship_code(frame.sparkSession, plan.code),
            columns=[names[index] for index in places],
            unread=[name for index, name in enumerate(names) if index not in places],
            keys=keys,
            gpus=self.gpus,
        )
        # mapInArrow takes a dot in a name for a struct's field.
        plain = frame.toDF(*(f"c{index}" for index in range(len(names)))).select(*(f"c{i}" for i in places))
        if self.gpus and self.gpus.leased:
            plain = plain.coalesce(len(self.gpus.leased))  # or each core would put a model on a GPU
        scored = [pickle.loads(row[0]) for row in plain.mapInArrow(task.run, RESULT_SCHEMA).collect()]
        return sorted(scored, key=attrgetter("partition"))


def check_predict_nodes(session: SparkSession, plan: PredictConfig, workspace: Location) -> None:
    libraries = nodes.TRAINING_LIBRARIES | (nodes.GPU_LIBRARIES if plan.gpus_per_node else {})
    nodes.check_nodes(session, workspace, [plan.scoring.model, *plan.source.remote_folders[:1]], libraries)


@contextmanager
def predict_job(
    session: SparkSession,
    plan: PredictConfig,
    *,
    user_conf_keys: Collection[str],
    holder: str,
    should_stop: Callable[[], bool],
) -> Iterator[PredictJob]:
    """The job, to write inside the block. `user_conf_keys` are the Spark settings that the user set."""
    with (
        override_conf(session, {key: value for key, value in READ_CONF.items() if key not in user_conf_keys}),
        translate_spark_errors("score the source"),
        open_source_frames(session, plan, ordered=False) as read,
        _gpus(session, plan, holder, should_stop) as gpus,
    ):
        yield PredictJob(plan, read, gpus)


@contextmanager
def _gpus(
    session: SparkSession, plan: PredictConfig, holder: str, should_stop: Callable[[], bool]
) -> Iterator[GpuAllocation | None]:
    count, memory = plan.gpus_per_node, plan.min_gpu_memory
    if not count or not is_local_session(session):
        yield GpuAllocation(memory, None) if count else None
        return
    from airflow_torch.gpu.lease import lease_gpus

    with lease_gpus(count, memory, holder=holder, should_stop=should_stop, on_wait=log.info) as lease:
        log.info("Using the GPUs %s.", ",".join(lease.devices))
        yield GpuAllocation(memory, lease.devices)


def _keys(plan: PredictConfig, columns: list[str]) -> list[str]:
    if missing := min(set(plan.keys or ()) - set(columns), default=None):
        raise ConfigurationError(
            f"keys names {missing!r}, which is not a column. {suggest(missing, columns)}"
        )
    return list(plan.keys or columns)
