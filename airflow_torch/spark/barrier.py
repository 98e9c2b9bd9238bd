"""A training job as a barrier stage: one task, and so one agent, for each node."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from pyspark.sql import SparkSession

from airflow_torch.errors import AirflowTorchError, ConfigurationError, NodeLostError
from airflow_torch.node.heartbeat import stop_and_wait
from airflow_torch.node.job import JobSpec
from airflow_torch.spark import nodes, task_slots
from airflow_torch.spark.artifacts import is_local_session, ship_package
from airflow_torch.spark.barrier_task import THREADS, BarrierTask
from airflow_torch.spark.errors import translate_spark_errors
from airflow_torch.spark.session import job_tags
from airflow_torch.spark.settings import IGNORE_SSL
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import HEARTBEATS

log = logging.getLogger(__name__)

# From the last free slot to the first event of an agent.
_START_SECONDS = 60


class BarrierJob:
    """Starts the stage in a thread."""

    def __init__(
        self,
        session: SparkSession,
        job: JobSpec,
        bundle: bytes,
        *,
        conf: Mapping[str, str],
        inputs: list[Location],
        slot_timeout: float | None,
        check_stop: Callable[[], None],
    ) -> None:
        self._session = session
        self._job = job
        self._slot_timeout = (
            task_slots.default_slot_timeout(session, conf) if slot_timeout is None else slot_timeout
        )
        self._folder = locate(job.try_folder, job.storage)
        self._tag = f"airflow-torch-{job.process_tag}-{job.settings.attempt}"
        with translate_spark_errors("prepare to train"):
            _check_encryption(session, conf)
            task_slots.wait_for_slots(session, job.nnodes, self._slot_timeout, check_stop)
            self._check_nodes(inputs)
            driver = session.conf.get("spark.driver.host", None)
            keeps_threads = session.conf.get(f"spark.executorEnv.{THREADS}", None) is not None
        self.failure: AirflowTorchError | None = None
        self._start_by = time.monotonic() + self._slot_timeout + _START_SECONDS
        task = BarrierTask(job, bundle, driver, is_local_session(session), keeps_threads)
        self._stage = threading.Thread(target=self._run_stage, args=(task,), daemon=True)
        self._stage.start()

    @property
    def is_running(self) -> bool:
        return self._stage.is_alive()

    def overdue_error(self) -> AirflowTorchError | None:
        """If no agent has begun, and one should have."""
        if time.monotonic() < self._start_by:
            return None
        if (self._folder / HEARTBEATS).children():
            self._start_by = float("inf")
            return None
        return task_slots.too_few_slots_error(self._job.nnodes, "has not freed them", self._slot_timeout)

    def cancel(self) -> None:
        with suppress(Exception):
            job_tags(self._session).cancel(self._tag)

    def close(self) -> None:
        self._stage.join(10)
        if self.is_running or self.failure:
            self.cancel()
            # Agents that have lost their Spark task may be saving.
            stop_and_wait(self._folder, self._job.grace_period)

    def _check_nodes(self, inputs: list[Location]) -> None:
        job = self._job
        ship_package(self._session)
        libraries = {
            **({} if job.program.python else nodes.TRAINING_LIBRARIES),
            **(nodes.GPU_LIBRARIES if job.gpus_per_node else {}),
        }
        nodes.check_nodes(self._session, self._folder, inputs, libraries)

    def _run_stage(self, task: BarrierTask) -> None:
        try:
            with translate_spark_errors("keep the training tasks running"):
                job_tags(self._session).add(self._tag)
                indexes = self._session.range(0, self._job.nnodes, numPartitions=self._job.nnodes)
                indexes.mapInArrow(task.run, "node long", barrier=True).collect()
        except ConfigurationError as error:
            self.failure = error
        except Exception as error:
            self.failure = NodeLostError(str(error))


def _check_encryption(session: SparkSession, conf: Mapping[str, str]) -> None:
    def is_set(key: str) -> bool:
        return str(conf.get(key) or session.conf.get(key, "false")).strip().lower() == "true"

    if not is_set("spark.ssl.enabled"):
        return
    if not is_set(IGNORE_SSL):
        raise ConfigurationError(
            "This cluster has spark.ssl.enabled, and torch sends weights and gradients between nodes "
            f"unencrypted. To accept that, set {IGNORE_SSL} to true in spark_conf."
        )
    log.warning("%s is set: weights and gradients go between the nodes unencrypted.", IGNORE_SSL)
