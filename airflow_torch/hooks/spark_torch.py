"""Gives a task a SparkSession, from an Airflow connection or embedded, and finds the GPUs behind it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from airflow_torch.errors import AirflowTorchError, ConfigurationError, GpusBusyError
from airflow_torch.gpu.devices import Gpu, GpuRequest, Inventory, require_gpus
from airflow_torch.gpu.inventory import take_inventory
from airflow_torch.hooks.connections import find_connection
from airflow_torch.hooks.connections.spark import read_connection, read_keytab
from airflow_torch.settings.arguments import as_bytes, as_float, as_int, is_unset
from airflow_torch.settings.launchers import LauncherSetting, is_detached
from airflow_torch.spark.prerequisites import check_pyspark
from airflow_torch.spark.settings import IGNORE_SSL, SparkSettings, as_spark_conf

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

PROBE_SECONDS = 120


class SparkTorchHook(BaseHook):
    """Opens Spark sessions, and checks GPUs where they are: on the cluster's nodes, or else on this host.

    :param spark_conn_id: a `spark` or `spark_connect` connection; with None, Spark runs inside the task
    :param spark_conf: Spark settings, which win over the connection's extras
    """

    def __init__(
        self, spark_conn_id: str | None = None, *, spark_conf: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.spark_conn_id = spark_conn_id
        self.spark_conf = spark_conf
        self.dag_folder = Path.cwd()  # what a pod template's path starts from
        self._cancelled = threading.Event()

    @contextmanager
    def session(self, *, short_job: bool = False) -> Iterator[SparkSession]:
        """A SparkSession. On any exit its jobs are cancelled, and it stops unless it was running before.

        :param short_job: turn off Java's optimising compiler in the driver, which pays only in longer jobs
        """
        with self._open(short_job, self._cancelled) as session:
            yield session

    @contextmanager
    def probing(self, timeout: float) -> Iterator[SparkSession]:
        """A session for a short job. Spark itself would wait for executors for ever.

        :param timeout: seconds after which its jobs are cancelled, and the block raises `TimeoutError`
        """
        deadline = _Deadline(self._cancelled)
        try:
            with self._open(True, deadline) as session:
                deadline.start(timeout)  # a slow start of our own JVM is not the cluster's fault
                yield session
        except AirflowTorchError:
            if self._cancelled.is_set() or not deadline.is_set():
                raise
            raise TimeoutError(
                f"No executor of {self.spark_conn_id!r} answered in {timeout:g} s. Other applications may "
                "hold the whole cluster, or an executor asks for more than a worker has. Look at Spark's UI."
            ) from None

    def cancel(self) -> None:
        """Cancel this hook's jobs, now and later, and make its `session` block fail. Made for `on_kill`."""
        self._cancelled.set()

    def settings(self) -> SparkSettings:
        """The master and the settings that a session would get. It starts nothing."""
        found, master, conf = None, None, dict[str, str]()
        if self.spark_conn_id is not None:
            found = find_connection(
                "spark_conn_id", self.spark_conn_id, without="to run Spark inside the task"
            )
            master, conf = read_connection(found)
        conf |= as_spark_conf("spark_conf", self.spark_conf)
        if unknown := [key for key in conf if not key.startswith("spark.") and key != IGNORE_SSL]:
            raise ConfigurationError(
                f"Names in spark_conf must start with 'spark.', and {unknown[0]!r} does not. "
                "A Hadoop setting takes the prefix 'spark.hadoop.'."
            )
        settings = SparkSettings(conf.pop("spark.master", master), conf)
        return settings if settings.is_connect else replace(settings, keytab=read_keytab(found, conf))

    def gpus(
        self, *, launcher: LauncherSetting | None = None, timeout: float | str = PROBE_SECONDS
    ) -> list[Gpu]:
        """Every GPU, with its memory, health and holders. For a host that has none, the log says why.

        :param launcher: a `Slurm` or `Kubernetes`, to ask its scheduler in place of Spark. No job is started
        :param timeout: seconds that a cluster gets to give executors and answer
        """
        inventories = self._inventories(launcher, timeout)
        for inventory in inventories:
            if not inventory.gpus:
                self.log.warning("%s has no GPUs. %s", inventory.host, inventory.remark)
        return [gpu for inventory in inventories for gpu in inventory.gpus]

    def require_gpus(
        self,
        count: int | str,
        min_memory: int | str | None = None,
        *,
        nnodes: int | str = 1,
        launcher: LauncherSetting | None = None,
        timeout: float | str = PROBE_SECONDS,
    ) -> list[Gpu]:
        """`count` healthy, free GPUs on each of `nnodes` hosts. It neither waits for them nor holds them.

        :param count: the GPUs on each host
        :param min_memory: what each must have free, in bytes or like "20GiB"
        :param nnodes: the number of such hosts
        :param launcher: as for `gpus`
        :param timeout: seconds that a cluster gets to give executors and answer
        :raises GpusBusyError: there are enough, and others hold them
        :raises ConfigurationError: there are too few
        """
        memory = None if is_unset(min_memory) else as_bytes("min_memory", min_memory)
        demand = GpuRequest(as_int("count", count, minimum=1), memory)
        return require_gpus(demand, as_int("nnodes", nnodes, minimum=1), self._inventories(launcher, timeout))

    def _inventories(self, launcher: LauncherSetting | None, timeout: float | str) -> list[Inventory]:
        if is_detached(launcher):
            from airflow_torch.hooks.back_ends import BackEnds
            from airflow_torch.launch.registry import choose_launcher, read_inventories

            return read_inventories(choose_launcher(launcher, self.dag_folder), BackEnds())
        seconds = as_float("timeout", timeout, minimum=0)
        if self.settings().is_local:
            return [take_inventory()]
        try:
            with self.probing(seconds) as session:
                from airflow_torch.spark.nodes import run_on_each_node

                return list(run_on_each_node(session, take_inventory).values())
        except TimeoutError as error:
            raise GpusBusyError(str(error)) from None

    @contextmanager
    def _open(self, short_job: bool, cancelled: threading.Event) -> Iterator[SparkSession]:
        settings = replace(self.settings(), short_job=short_job)
        check_pyspark()  # before the import, which a mismatch breaks
        from airflow_torch.spark.session import open_session

        with open_session(settings, cancelled) as session:
            yield session


class _Deadline(threading.Event):
    """Counts as set once the time is up, or the other event is set."""

    def __init__(self, other: threading.Event) -> None:
        super().__init__()
        self._end = float("inf")
        self._other = other

    def start(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def is_set(self) -> bool:
        return self._other.is_set() or time.monotonic() > self._end
