"""Counts and waits for task slots: how many tasks the cluster can run at once for this session."""

import logging
import time
from collections.abc import Callable, Mapping

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.spark.artifacts import is_local_session
from airflow_torch.spark.internals import is_connect, max_concurrent_tasks
from airflow_torch.spark.settings import DYNAMIC_ALLOCATION

log = logging.getLogger(__name__)

# Executors of a standalone cluster come in seconds. YARN and Kubernetes may have to find a machine first.
_STANDALONE_TIMEOUT = 20.0
_ELASTIC_TIMEOUT = 600.0
_STABLE_SECONDS = 2.0


def count_slots(session: SparkSession) -> int:
    if is_connect(session):
        # Connect tells no count, but Spark splits a range by the executors' cores, into at least two parts.
        parts = session.range(1 << 16).select(F.spark_partition_id()).distinct().count()
        return max(parts // int(session.conf.get("spark.task.cpus", "1") or 1), 1)
    return max_concurrent_tasks(session)


def default_slot_timeout(session: SparkSession, conf: Mapping[str, str]) -> float:
    is_dynamic = (conf.get(DYNAMIC_ALLOCATION) or session.conf.get(DYNAMIC_ALLOCATION, "false")) == "true"
    is_fixed = (session.conf.get("spark.master", "") or "").startswith(("spark://", "local"))
    return _STANDALONE_TIMEOUT if is_fixed and not is_dynamic else _ELASTIC_TIMEOUT


def stable_slot_count(session: SparkSession) -> int:
    """The count once executors have come and no more are arriving. At least 1, as a task may start one."""
    if is_connect(session) or is_local_session(session):
        return count_slots(session)
    count, since, deadline = count_slots(session), time.monotonic(), time.monotonic() + _STANDALONE_TIMEOUT
    while time.monotonic() < (since + _STABLE_SECONDS if count else deadline):
        time.sleep(0.2)
        if (now := count_slots(session)) != count:
            count, since = now, time.monotonic()
    return max(count, 1)


def wait_for_slots(session: SparkSession, nodes: int, timeout: float, check_stop: Callable[[], None]) -> None:
    """Spark itself would try a barrier stage that does not fit for ten minutes."""
    found = count_slots(session)
    if found < nodes and is_local_session(session):
        raise ConfigurationError(
            f"nnodes is {nodes}, and the Spark inside this task has {found} task slots. Lower nnodes, or "
            "name a cluster in spark_conn_id."
        )
    if found < nodes:
        log.info("Waiting up to %g s for %d task slots.", timeout, nodes)
    deadline = time.monotonic() + timeout
    while found < nodes:
        if time.monotonic() > deadline:
            raise too_few_slots_error(nodes, f"has {found}", timeout)
        check_stop()
        time.sleep(0.3)
        found = count_slots(session)


def too_few_slots_error(nodes: int, found: str, timeout: float) -> AirflowTorchError:
    """Worth a retry, as other applications may hold the rest."""
    return AirflowTorchError(
        f"Training needs {nodes} Spark task slots at once, one for each node, and after {timeout:g} s the "
        f"cluster {found}. Lower nnodes or gpus_per_node, add workers, or raise slot_timeout to wait longer."
    )
