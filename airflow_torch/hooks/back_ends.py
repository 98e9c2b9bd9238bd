"""Airflow's ways to the back ends, for launchers, which do not import it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_torch.launch.kubernetes.api import KubernetesApi
    from airflow_torch.launch.launcher import SparkHook
    from airflow_torch.launch.shell import Shell


class BackEnds:
    """:param spark_hook: only a task has one"""

    def __init__(self, spark_hook: Callable[[], SparkHook] | None = None) -> None:
        self._spark_hook = spark_hook

    def spark(self) -> SparkHook:
        assert self._spark_hook
        return self._spark_hook()

    def ssh(self, conn_id: str) -> Shell:
        from airflow_torch.hooks.ssh import SshShell

        return SshShell(conn_id)

    def kubernetes(self, conn_id: str | None) -> KubernetesApi:
        from airflow_torch.hooks.kubernetes import KubernetesClient

        return KubernetesClient(conn_id)
