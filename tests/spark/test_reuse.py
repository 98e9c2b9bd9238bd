"""Reuse and argument checks, both of which happen before Spark starts."""

import os
import subprocess
import sys
import threading

import pyarrow as pa
import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import RepartitionOperator, SparkTorchHook
from airflow_torch.errors import DataError
from tests.support.datasets import write_dataset
from tests.support.spark import repartition


def key_of(**arguments):
    operator = RepartitionOperator(task_id="t", **arguments)
    return operator._config().reuse_key(operator._spark_hook().settings())


def keeping(limit):
    return lambda rows, extra=0: rows.where(rows.a > limit + extra)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,2\n")
    return tmp_path / "x.csv"


@pytest.fixture(autouse=True)
def no_spark(monkeypatch):
    monkeypatch.setattr(SparkTorchHook, "session", lambda *_, **__: pytest.fail("Spark was started"))


def test_a_rewritten_file_changes_the_key_even_with_its_size_and_mtime_restored(source):
    before, stat = key_of(source=source), source.stat()
    while source.stat().st_ctime_ns == stat.st_ctime_ns:  # the file system's clock ticks coarsely
        source.write_text("a,b\n1,3\n")
        os.utime(source, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert key_of(source=source) != before


def test_every_argument_body_and_captured_value_changes_the_key(source):
    changes = [
        {},
        {"format": "json"},
        {"options": {"nullValue": "NA"}},
        {"source_schema": "a INT, b INT"},
        {"source_version": "2"},
        {"refine": keeping(2)},
        {"refine": lambda rows: rows.where("a > 1")},
        {"refine": lambda rows: rows.where("a > 2")},
        {"refine_kwargs": {"extra": 1}},
        {"splits": {"train": 0.5, "valid": 0.5}},
        {"splits": {"train": 0.6, "valid": 0.4}},
        {"splits": {"train": "a > 1"}},
        {"source": {"valid": source}},
        {"key": "a"},
        {"seed": 1},
        {"shuffle": False},
        {"shard_size": "1MiB"},
        {"num_shards": 2},
        {"spark_conf": {"spark.sql.session.timeZone": "CET"}},
    ]

    def keys():
        return [key_of(**{"source": source, "refine": keeping(1), **change}) for change in changes]

    assert len(set(keys()) - {None}) == len(changes)
    assert keys() == keys()


def test_a_change_in_the_code_folder_changes_the_key(source, tmp_path):
    (tmp_path / "code").mkdir()
    before = key_of(source=source, code=tmp_path / "code")
    (tmp_path / "code" / "limits.json").write_text("1")
    assert key_of(source=source, code=tmp_path / "code") != before


@pytest.mark.parametrize("arguments", [{"table": "t"}, {"sql": "SELECT 1"}, {"source": "onlyspark://x/y"}])
def test_what_cannot_be_listed_has_a_key_only_with_a_version(arguments):
    assert key_of(**arguments) is None
    assert len({None, key_of(**arguments, source_version=1), key_of(**arguments, source_version=2)}) == 3


def test_a_captured_value_that_cannot_be_read_turns_reuse_off(source):
    assert key_of(source=source, refine=keeping(threading.Lock())) is None


def test_a_relative_source_starts_at_the_dag_file(source):
    dag = DAG("d")
    dag.fileloc = str(source.parent / "dag.py")
    assert key_of(source="x.csv", dag=dag) == key_of(source=source)


def test_reuse_does_not_import_pyspark(source, tmp_path):
    write_dataset(tmp_path / "w", {"train": pa.table({"a": [1]})}, kind="parquet", key=key_of(source=source))
    program = (
        "import sys; from tests.support.spark import repartition;"
        "assert repartition(sys.argv[1], source=sys.argv[2])['reused']; assert 'pyspark' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "w", source], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"table": "t"}, "exactly one of source, table and sql; found source and table"),
        ({"splits": {"train": 0.5, "valid": 0.2}}, "add up to 0.7"),
        ({"splits": {"train": 0.5, "valid": "a > 1"}}, "all fractions or all SQL predicates"),
        ({"splits": {"a/b": 1}}, "A split's name"),
        ({"shard_size": "1MiB", "num_shards": 2}, "not both"),
        ({"shard_size": 64}, "Add a unit"),
        ({"seed": "soon"}, "seed must be a whole number"),
        ({"refine": keeping(1), "refine_kwargs": {"day": 1}}, "unexpected keyword argument 'day'"),
        ({"spark_conf": {"fs.defaultFS": "x"}}, "must start with 'spark.'"),
    ],
)
def test_a_wrong_argument_fails_without_retries(source, tmp_path, arguments, message):
    with pytest.raises(AirflowFailException, match=message):
        repartition(tmp_path / "w", source=source, **arguments)


@pytest.mark.parametrize(
    ("name", "found"), [("missing", "nothing"), ("in", "no data file"), ("x.csv", "no file that has content")]
)
def test_a_source_without_files_is_an_error(tmp_path, name, found):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "_SUCCESS").touch()
    (tmp_path / "x.csv").touch()
    with pytest.raises(DataError, match=f"The source is empty: there is {found} at"):
        repartition(tmp_path / "w", source=tmp_path / name)
