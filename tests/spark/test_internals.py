"""Each test fails when a private name of pyspark or py4j that spark/internals.py relies on has moved."""

import inspect
import os
import sys

import pyarrow as pa
import pytest
from pyspark import SparkContext
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch import SparkTorchHook
from airflow_torch.spark import internals
from airflow_torch.spark.artifacts import ship_udfs_by_value
from airflow_torch.spark.internals import from_arrow_schema, from_arrow_type, to_arrow_type


@pytest.fixture(scope="module")
def spark():
    with SparkTorchHook(spark_conf={"spark.master": "local[2]"}).session(short_job=True) as session:
        yield session


def test_the_scheduler_counts_its_slots(spark):
    assert internals.max_concurrent_tasks(spark) == 2


def test_the_scheduler_counts_its_jobs(spark):
    before = internals.jobs_started(spark)
    spark.range(1).collect()
    assert internals.jobs_started(spark) == before + 1


def test_an_error_holds_its_java_stack_trace(spark):
    with pytest.raises(AnalysisException) as caught:
        spark.sql("SELECT nothing")

    assert "\tat org.apache.spark" in internals.java_stack_trace(caught.value)


def test_an_interrupted_call_closes_this_threads_socket(spark, monkeypatch):
    def interrupt(*_):
        raise SystemExit

    client = spark.sparkContext._gateway._gateway_client
    spark.range(1)
    connection = client.get_thread_connection()
    monkeypatch.setattr(connection, "send_command", interrupt)

    with pytest.raises(SystemExit):
        spark.range(1)

    assert connection.socket is None
    assert spark.range(3).count() == 3


def test_what_is_reset_after_a_jvm_is_what_pyspark_has_set(spark):
    assert None not in (SparkContext._gateway, SparkContext._jvm, SparkContext._active_spark_context)
    assert SparkSession._instantiatedSession is SparkSession._activeSession is spark


def test_a_connect_session_is_recognised_and_its_variable_is_removed(spark):
    from pyspark.sql.connect.session import SparkSession as ConnectSession

    name = "SPARK_CONNECT_MODE_ENABLED"
    with internals.restore_connect_mode():
        os.environ[name] = "1"

    assert name not in os.environ
    assert name in inspect.getsource(SparkContext)
    assert internals.is_connect(object.__new__(ConnectSession))
    assert not internals.is_connect(spark)


def test_a_zip_reaches_the_workers_and_stays_off_the_drivers_path(spark, tmp_path):
    (tmp_path / "shipped_module.py").write_text("ANSWER = 42")
    before = list(sys.path)

    with ship_udfs_by_value(spark, tmp_path):
        answer = F.udf(lambda _: __import__("shipped_module").ANSWER, "int", useArrow=False)
        assert spark.range(1).select(answer("id")).first()[0] == 42

    assert sys.path == before


@pytest.mark.parametrize(
    ("arrow", "spark"),
    [
        (pa.int64(), T.LongType()),
        (pa.timestamp("us"), T.TimestampNTZType()),
        (pa.timestamp("us", "UTC"), T.TimestampType()),
        (pa.list_(pa.timestamp("us")), T.ArrayType(T.TimestampNTZType())),
    ],
)
def test_types_convert_both_ways(arrow, spark):
    assert to_arrow_type(spark) == arrow
    assert from_arrow_type(arrow) == spark
    assert from_arrow_schema(pa.schema({"a": arrow})) == T.StructType([T.StructField("a", spark)])
