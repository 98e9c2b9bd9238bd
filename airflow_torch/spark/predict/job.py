"""Reads, refines, scores and writes, in one Spark query with no shuffle."""

import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from pyspark.sql import SparkSession

from airflow_torch.spark import nodes
from airflow_torch.spark.artifacts import is_local_session, ship_code
from airflow_torch.spark.errors import translate_spark_errors
from airflow_torch.spark.predict.config import PredictConfig
from airflow_torch.spark.predict.shards import GpuAllocation, ShardScorer, allocate_gpus, collect_shards
from airflow_torch.spark.predict.task import RESULT_SCHEMA, PredictTask
from airflow_torch.spark.session import override_conf
from airflow_torch.spark.sources.reading import READ_CONF
from airflow_torch.spark.sources.rows import SourceFrames, open_source_frames
from airflow_torch.spark.sources.written import WrittenShards
from airflow_torch.storage.location import Location


@dataclass(frozen=True)
class PredictJob:
    plan: PredictConfig
    read: SourceFrames
    gpus: GpuAllocation | None

    @property
    def is_reusable(self) -> bool:
        return self.read.is_covered_by_reuse_key(self.read.frames[None])

    def write(self, folder: Location) -> WrittenShards:
        frame = self.read.frames[None]
        scorer = ShardScorer.of(self.plan, frame.schema, folder, self.gpus)
        task = PredictTask(scorer, ship_code(frame.sparkSession, self.plan.code))
        # mapInArrow takes a dot in a name for a struct's field.
        aliases = {name: f"c{index}" for index, name in enumerate(frame.schema.names)}
        plain = frame.toDF(*aliases.values()).select(*(aliases[name] for name in scorer.columns))
        if self.gpus and self.gpus.leased:
            plain = plain.coalesce(len(self.gpus.leased))  # or each core would put a model on a GPU
        scored = [pickle.loads(row[0]) for row in plain.mapInArrow(task.run, RESULT_SCHEMA).collect()]
        return collect_shards(self.plan, scored, partial(self.read.record, folder))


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
        allocate_gpus(plan, holder, should_stop, on_this_host=is_local_session(session)) as gpus,
    ):
        yield PredictJob(plan, read, gpus)
