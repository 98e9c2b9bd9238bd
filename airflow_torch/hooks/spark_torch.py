"""Gives a task a SparkSession, from an Airflow connection or embedded."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_torch.errors import ConfigurationError
from airflow_torch.spark.prerequisites import check_pyspark
from airflow_torch.spark.settings import SparkSettings, as_settings

if TYPE_CHECKING:
    from airflow.sdk import Connection
    from pyspark.sql import SparkSession

_STANDALONE_PORT = 7077
_MASTER_WITHOUT_ADDRESS = re.compile(r"yarn|local|local(-cluster)?\[.*\]")
# The fields of the Spark provider's connection form.
_FORM_FIELDS = {
    "queue": "spark.yarn.queue",
    "namespace": "spark.kubernetes.namespace",
    "principal": "spark.kerberos.principal",
}


class SparkTorchHook(BaseHook):
    """Opens Spark sessions.

    :param spark_conn_id: a `spark` or `spark_connect` connection; with None, Spark runs inside the task
    :param spark_conf: Spark settings, which win over the connection's extras
    """

    def __init__(
        self, spark_conn_id: str | None = None, *, spark_conf: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.spark_conn_id = spark_conn_id
        self.spark_conf = spark_conf
        self._cancelled = threading.Event()

    @contextmanager
    def session(self, *, short_job: bool = False) -> Iterator[SparkSession]:
        """A SparkSession. On any exit its jobs are cancelled, and it stops unless it was running before.

        :param short_job: tune the driver's JVM for seconds of work rather than minutes
        """
        settings = replace(self.settings(), short_job=short_job)
        check_pyspark()  # before the import, which a mismatch breaks
        from airflow_torch.spark.session import open_session

        with open_session(settings, self._cancelled) as session:
            yield session

    def cancel(self) -> None:
        """Cancel this hook's jobs, now and later, and make its `session` block fail. Made for `on_kill`."""
        self._cancelled.set()

    def settings(self) -> SparkSettings:
        """The master and the settings that a session would get. It starts nothing."""
        master, conf = None, {}
        if self.spark_conn_id is not None:
            connection = self._connection(self.spark_conn_id)
            master, conf = _master(connection), _extras(connection)
        conf |= as_settings("spark_conf", self.spark_conf)
        if stray := [key for key in conf if not key.startswith("spark.")]:
            raise ConfigurationError(
                f"Names in spark_conf must start with 'spark.', and {stray[0]!r} does not. "
                "A Hadoop setting takes the prefix 'spark.hadoop.'."
            )
        return SparkSettings(conf.pop("spark.master", master), conf)

    def _connection(self, conn_id: str) -> Connection:
        try:
            return self.get_connection(conn_id)
        except AirflowNotFoundException:
            raise ConfigurationError(
                f"spark_conn_id names the connection {conn_id!r}, which Airflow cannot find or read. "
                "Create it, or leave spark_conn_id out to run Spark inside the task."
            ) from None


def _master(connection: Connection) -> str:
    if connection.conn_type in ("spark_connect", "sc"):
        from airflow.providers.apache.spark.hooks.spark_connect import SparkConnectHook

        return SparkConnectHook(connection.conn_id).get_connection_url()
    if connection.conn_type not in ("spark", "generic", None):
        raise ConfigurationError(
            f"The connection {connection.conn_id!r} has the type {connection.conn_type!r}, "
            "and spark_conn_id needs one of type 'spark' or 'spark_connect'."
        )
    host = (connection.host or connection.extra_dejson.get("spark.master") or "").strip().rstrip("/")
    if not host:
        raise ConfigurationError(
            f"The connection {connection.conn_id!r} has no host. "
            "Set it to a Spark master, such as spark://master:7077, yarn or local[4]."
        )
    return _master_url(host, connection.port)


def _master_url(host: str, port: int | None) -> str:
    """In a connection typed as a URI, spark:// is taken for the type and the host is left bare."""
    if _MASTER_WITHOUT_ADDRESS.fullmatch(bare := host.removeprefix("spark://")) and not port:
        return bare
    url = host if "://" in host else f"spark://{host}"
    port = port or (_STANDALONE_PORT if url.startswith("spark://") else None)
    return url if port is None or re.search(r":\d+$", url) else f"{url}:{port}"


def _extras(connection: Connection) -> dict[str, str]:
    extras = connection.extra_dejson
    conf = {setting: extras[name] for name, setting in _FORM_FIELDS.items() if extras.get(name)}
    conf |= {key: value for key, value in extras.items() if key.startswith("spark.")}
    return as_settings(f"The extra of connection {connection.conn_id!r}", conf)
