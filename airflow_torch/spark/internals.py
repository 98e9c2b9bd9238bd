"""Everything that this package uses of pyspark and py4j beyond their public interface.

tests/spark/test_internals.py fails when one of these names moves.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
from pyspark import SparkContext
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession
from pyspark.sql import types as T
from pyspark.sql.pandas import types as private

__all__ = ["launch_gateway"]

_CONNECT_MODE = "SPARK_CONNECT_MODE_ENABLED"


def is_connect(session: SparkSession) -> bool:
    """By name, since importing the Connect client takes gRPC and pandas."""
    return type(session).__module__.startswith("pyspark.sql.connect")


def max_concurrent_tasks(session: SparkSession) -> int:
    """The scheduler's own count, by which it admits a barrier stage. Classic sessions only."""
    driver: Any = session.sparkContext._jsc.sc()
    return driver.maxNumConcurrentTasks(driver.resourceProfileManager().defaultResourceProfile())


def jobs_started(session: SparkSession) -> int:
    """The status tracker learns of a job only a while later. Classic sessions only."""
    return int(session.sparkContext._jsc.sc().dagScheduler().numTotalJobs())


def java_stack_trace(error: BaseException) -> str:
    """That of a classic session's error, whose text leaves out the causes. Empty for any other error."""
    return getattr(error, "_stackTrace", None) or ""


def forget_jvm() -> None:
    """Call it once the JVM has ended, or pyspark would give the next session the dead one."""
    SparkContext._gateway = SparkContext._jvm = SparkContext._active_spark_context = None
    SparkSession._instantiatedSession = SparkSession._activeSession = None


@contextmanager
def restore_connect_mode() -> Iterator[None]:
    """A Connect session leaves a variable set that bars classic Spark from this process and its children."""
    was_set = _CONNECT_MODE in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_CONNECT_MODE, None)


@contextmanager
def reconnect_after_interrupt(session: SparkSession) -> Iterator[None]:
    """A timeout leaves py4j's socket in mid-call, and the next call on it would wait for the job to end.

    So the socket is closed, and that call opens another.
    """
    if is_connect(session):
        yield
        return
    gateway: Any = session.sparkContext._gateway
    client = gateway._gateway_client
    send = client.send_command

    def send_command(*arguments: Any, **settings: Any) -> Any:
        try:
            return send(*arguments, **settings)
        except BaseException:
            with suppress(Exception):
                client.get_thread_connection().close()
            raise

    client.send_command = send_command
    try:
        yield
    finally:
        client.send_command = send


def to_arrow_type(kind: T.DataType) -> pa.DataType:
    """With timestamps in UTC. Older Sparks take no zone, and always use that one."""
    takes_zone = "timezone" in inspect.signature(private.to_arrow_type).parameters
    settings: dict[str, Any] = {"timezone": "UTC"} if takes_zone else {}
    return private.to_arrow_type(kind, **settings)


def from_arrow_type(kind: pa.DataType) -> T.DataType:
    return private.from_arrow_type(kind, prefer_timestamp_ntz=True)


def from_arrow_schema(schema: pa.Schema) -> T.StructType:
    return private.from_arrow_schema(schema, prefer_timestamp_ntz=True)
