"""Reads a database over JDBC, and keeps its password out of errors."""

import re
from collections.abc import Mapping

from pyspark.sql import DataFrame, SparkSession

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.masking import secrets_in_options, text_masker
from airflow_torch.spark.errors import SPARK_ERRORS, error_messages

_NO_DRIVER = re.compile(r"ClassNotFoundException|No suitable driver")
_REFUSED = re.compile(r"authentication failed|no password was|Access denied|Login failed|ORA-01017", re.I)


def read_database(session: SparkSession, options: Mapping[str, str]) -> DataFrame:
    try:
        frame = session.read.format("jdbc").options(**options).load()
        _ = frame.schema  # Spark Connect connects only now
    except SPARK_ERRORS as error:
        failure = _explain(error, options)
    else:
        return frame
    raise failure  # out here, Spark's error is not its context


def _explain(error: Exception, options: Mapping[str, str]) -> AirflowTorchError:
    reason = text_masker(secrets_in_options(options))(error_messages(error))
    if _NO_DRIVER.search(f"{type(error).__name__} {error} {reason}"):
        return ConfigurationError(
            f"Spark has no JDBC driver for {options['url']} ({reason}). Add its jar, as in "
            "spark_conf={'spark.jars': '/path/to/driver.jar'}; the option driver names its class."
        )
    if _REFUSED.search(reason):
        return ConfigurationError(
            f"{options['url']} refuses the login: {reason}\nCheck the connection in source_conn_id."
        )
    return AirflowTorchError(f"Spark could not read from {options['url']}: {reason}")
