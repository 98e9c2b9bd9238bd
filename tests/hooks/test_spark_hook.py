import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from airflow_torch import SparkTorchHook
from airflow_torch.errors import ConfigurationError
from airflow_torch.host.cgroups import machine_limits
from airflow_torch.spark.jvm import local_defaults

GIB = 1 << 30


def settings_of(monkeypatch, connection, **arguments):
    typed = connection if isinstance(connection, str) else json.dumps({"conn_type": "spark", **connection})
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", typed)
    return SparkTorchHook("cluster", **arguments).settings()


@pytest.mark.parametrize(
    ("connection", "master"),
    [
        ("spark://master:7078", "spark://master:7078"),
        ("spark://master", "spark://master:7077"),
        ("spark://spark%3A%2F%2Fmaster:7078", "spark://master:7078"),
        ("spark://yarn", "yarn"),
        ("spark://local%5B2%5D", "local[2]"),
        ({"host": "spark://master", "port": 7078}, "spark://master:7078"),
        ({"host": "spark://one:7077,two:7077"}, "spark://one:7077,two:7077"),
        ({"host": "master:7078"}, "spark://master:7078"),
        ({"host": "local[*]"}, "local[*]"),
        ({"host": "k8s://https://api", "port": 443}, "k8s://https://api:443"),
    ],
)
def test_the_master_is_found_however_the_connection_was_typed(monkeypatch, connection, master):
    assert settings_of(monkeypatch, connection).master == master


def test_extras_are_settings_and_spark_conf_wins(monkeypatch):
    extra = {"spark.a": True, "spark.b": 1, "queue": "ml", "spark-binary": "spark-submit"}
    settings = settings_of(monkeypatch, {"host": "yarn", "extra": extra}, spark_conf={"spark.b": 2})
    assert settings.conf == {"spark.a": "true", "spark.b": "2", "spark.yarn.queue": "ml"}


def test_a_missing_connection_is_an_error():
    with pytest.raises(ConfigurationError, match="'nowhere', which Airflow cannot find"):
        SparkTorchHook("nowhere").settings()


def test_a_containers_limits_size_embedded_spark(tmp_path):
    (tmp_path / "pod" / "task").mkdir(parents=True)
    (tmp_path / "pod" / "memory.max").write_text(f"{GIB + GIB // 2}\n")
    (tmp_path / "pod" / "task" / "memory.max").write_text("max\n")
    (tmp_path / "pod" / "task" / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "membership").write_text("0::/pod/task\n")

    conf = local_defaults(*machine_limits(tmp_path, tmp_path / "membership"))

    assert (conf["spark.master"], conf["spark.driver.memory"]) == ("local[1]", "768m")


# Times out in mid-job as Airflow's execution_timeout does, and shows a Spark error once the JVM has gone.
TIMES_OUT = """
import signal, sys, psutil
from airflow_torch import SparkTorchHook

class Timeout(BaseException): ...

def expire(*_):
    raise Timeout

SECRET = "a=b #é\\\\dummy-secret"
try:
    with SparkTorchHook(spark_conf={"spark.some.password": SECRET}).session() as session:
        assert session.conf.get("spark.some.password") == SECRET
        assert session.conf.get("spark.sql.session.timeZone") == "UTC"
        (jvm,) = [child for child in psutil.Process().children() if child.name() == "java"]
        assert "dummy-secret" not in " ".join(jvm.cmdline())
        listening = {c.laddr.ip for c in jvm.net_connections() if c.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}, listening
        try:
            session.sql("SELECT nothing")
        except Exception:
            signal.signal(signal.SIGALRM, expire)
            signal.alarm(2)
            session.range(10**15).selectExpr("max(hash(id))").collect()
except Timeout as error:
    while "Analysis" not in type(error).__name__:
        error = error.__context__
    assert "`nothing`" in str(error)
    assert not psutil.Process().children(recursive=True)
    print("ended well")
"""
KILLED = """
from airflow_torch import SparkTorchHook
with SparkTorchHook().session() as session:
    print("running", flush=True)
    session.range(10**15).selectExpr("max(hash(id))").collect()
"""


def start(program, folder):
    for name in ("temp", "cwd"):
        (folder / name).mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, "-c", program],
        env={**os.environ, "TMPDIR": str(folder / "temp")},
        cwd=folder / "cwd",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(program, folder):
    with start(program, folder) as task:
        try:
            return task.communicate(timeout=180)[0]
        finally:
            task.kill()


def test_an_embedded_session_is_quiet_and_leaves_nothing_after_a_timeout(tmp_path):
    output = output_of(TIMES_OUT, tmp_path)

    assert [line for line in output.splitlines() if "Started Spark" not in line] == ["ended well"], output
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.slow
def test_the_jvm_ends_with_a_killed_task_and_the_next_run_clears_its_files(tmp_path):
    with start(KILLED, tmp_path) as task:
        assert "running\n" in iter(task.stdout.readline, "")
        (jvm,) = [child for child in psutil.Process(task.pid).children() if child.name() == "java"]
        task.kill()
    with suppress(psutil.NoSuchProcess):
        jvm.wait(60)
    assert list(tmp_path.glob("temp/*"))

    assert "ended well" in output_of(TIMES_OUT, tmp_path)
    assert not list(tmp_path.glob("*/*"))
