"""GpuSensor: waits for free GPUs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator
from pydantic import Field

from airflow_torch.errors import ConfigurationError, GpusBusyError, TooFewGpusError
from airflow_torch.hooks.compatibility import AirflowFailException
from airflow_torch.settings.arguments import is_unset
from airflow_torch.settings.launchers import LauncherSetting, is_detached
from airflow_torch.settings.validation import Arguments, Size

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_torch.hooks.spark_torch import SparkTorchHook


class GpuSensorArguments(Arguments):
    gpus_per_node: int = Field(ge=1)
    min_gpu_memory: Size | None = None
    nnodes: int = Field(ge=1)


class GpuSensor(BaseSensorOperator):
    """Waits until enough GPUs are free, and gives its worker slot back between looks. It reserves nothing.

    It is not deferred: the triggerer would look at its own host's GPUs.

    A request that can never be met fails at once on one host. On a cluster it waits until the timeout. On
    Spark, each look starts a short application.

    :param gpus_per_node: how many each host must have free
    :param min_gpu_memory: what each must have free, in bytes or like "20GiB"
    :param nnodes: the number of such hosts
    :param launcher: a `Slurm` or `Kubernetes`, to ask its scheduler. That may not know the GPUs' memory
    :param spark_conn_id: look at this cluster's nodes; with None, at the worker that runs the sensor
    :param spark_conf: Spark settings, which win over the connection's
    :param mode: as for any sensor; "poke" keeps the worker slot
    """

    template_fields: Sequence[str] = (
        *GpuSensorArguments.model_fields,
        "launcher",
        "spark_conn_id",
        "spark_conf",
    )

    def __init__(
        self,
        *,
        gpus_per_node: int | str = 1,
        min_gpu_memory: int | str | None = None,
        nnodes: int | str = 1,
        launcher: LauncherSetting | None = None,
        spark_conn_id: str | None = None,
        spark_conf: Mapping[str, Any] | None = None,
        mode: str = "reschedule",
        **kwargs: Any,
    ) -> None:
        super().__init__(mode=mode, **kwargs)
        self.gpus_per_node = gpus_per_node
        self.min_gpu_memory = min_gpu_memory
        self.nnodes = nnodes
        self.launcher = launcher
        self.spark_conn_id = spark_conn_id
        self.spark_conf = spark_conf
        self._hook: SparkTorchHook | None = None

    def poke(self, context: Context) -> bool:
        try:
            return self._has_free_gpus()
        except ConfigurationError as error:
            raise AirflowFailException(str(error)) from error

    def on_kill(self) -> None:
        if self._hook:
            self._hook.cancel()

    def _has_free_gpus(self) -> bool:
        from airflow_torch.hooks.spark_torch import SparkTorchHook

        wanted = GpuSensorArguments.from_operator(self)
        conn_id = None if is_unset(self.spark_conn_id) else self.spark_conn_id
        self._hook = SparkTorchHook(conn_id, spark_conf=self.spark_conf)
        if self.has_dag():
            self._hook.dag_folder = Path(self.dag.fileloc).absolute().parent
        try:
            gpus = self._hook.require_gpus(
                wanted.gpus_per_node, wanted.min_gpu_memory, nnodes=wanted.nnodes, launcher=self.launcher
            )
        except (GpusBusyError, TooFewGpusError, ConnectionError) as error:
            # A cluster may grow, and its busy nodes do not answer. One host stays as it is.
            is_one_host = not is_detached(self.launcher) and self._hook.settings().is_local
            if isinstance(error, TooFewGpusError) and is_one_host:
                raise
            self.log.info("Not yet. %s", error)
            return False
        self.log.info("Free now: %s.", ", ".join(f"{gpu.label} on {gpu.host}" for gpu in gpus))
        return True
