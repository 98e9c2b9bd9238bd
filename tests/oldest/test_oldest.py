"""The product on the oldest versions that pyproject.toml allows. `make test-oldest` runs these."""

import json
import subprocess
import sys
import threading
import tomllib
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from airflow_torch import RepartitionOperator
from airflow_torch.hooks.compatibility import AirflowFailException
from airflow_torch.spark.session import open_session
from airflow_torch.spark.settings import SparkSettings
from airflow_torch.spark.sources import order
from airflow_torch.storage.credentials import locate
from scripts.airflow_home import AirflowHome
from tests.support.servers import free_port, server

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = AirflowHome(tmp_path_factory.mktemp("airflow"), ROOT / "dags", env={"NO_COLOR": "1"})
    home.migrate()
    return home


@pytest.fixture(scope="module")
def flights(home):
    return run_dag(home, "flights")


@pytest.fixture(scope="module")
def connect(home):
    """The URL of a running Spark Connect server. Airflow's database has it as the connection "connect"."""
    port = free_port()
    command = [
        *(BIN / "spark-submit", "--master", "local[2]", "--driver-java-options", "-XX:TieredStopAtLevel=1"),
        *("--class", "org.apache.spark.sql.connect.service.SparkConnectServer"),
        *("--conf", "spark.connect.grpc.binding.address=127.0.0.1", "--conf", "spark.ui.enabled=false"),
        *("--conf", f"spark.connect.grpc.binding.port={port}", "spark-internal"),
    ]
    env = home.environment() | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    connection = json.dumps({"conn_type": "spark_connect", "host": "127.0.0.1", "port": port})
    output_of(home, "airflow", "connections", "add", "connect", "--conn-json", connection)
    with server(command, home.folder / "connect.log", port=port, env=env, cwd=home.folder):
        yield f"sc://127.0.0.1:{port}"


def output_of(home, program, *arguments):
    done = subprocess.run(
        [BIN / program, *arguments], env=home.environment(), cwd=home.folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-12_000:] + done.stderr[-12_000:]
    return done.stdout


def run_dag(home, dag_id):
    output_of(home, "airflow", "dags", "test", dag_id)
    return home.results(dag_id)


def test_each_lower_bound_is_what_runs_here():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = {
        needed.name: Version(bound.version)
        for needed in map(Requirement, project["dependencies"])
        for bound in needed.specifier
        if bound.operator == ">="
    }
    assert {"apache-airflow", "pyspark"} <= bounds.keys()
    assert {name: Version(Version(version(name)).public) for name in bounds} == bounds


def test_the_examples_parse_and_the_plugin_adds_no_tab(home):
    program = """
import json
from airflow import plugins_manager
from airflow.models.dagbag import DagBag

bag = DagBag()
plugins_manager.initialize_ui_plugins()
tabs = {plugin.name: plugin.external_views for plugin in plugins_manager.plugins}
print(json.dumps([bag.import_errors | plugins_manager.import_errors, bag.dag_ids, tabs]))
"""
    errors, dag_ids, tabs = json.loads(output_of(home, "python", "-c", program).splitlines()[-1])
    assert errors == {}
    assert {file.stem for file in home.dags.glob("*.py")} <= set(dag_ids)
    assert tabs["airflow_torch"] == []


def test_the_flights_model_is_as_good(flights):
    assert flights["train"]["metrics"]["valid_auc"] >= 0.72


def test_doctor_finds_a_stored_connection(home, connect):
    assert "is Spark 4.0.0" in output_of(home, "airflow-torch", "doctor", "--spark-conn-id", "connect")


def test_new_flights_are_scored(home, flights, connect):
    home = replace(home, env={**home.env, "FLIGHTS_SPARK_CONN_ID": "connect"})
    results = run_dag(home, "flights_predict")
    assert results["predict"]["model_uri"] == flights["train"]["model_uri"]
    assert results["predict"]["rows"] == {"train": 888 + 968 + 776}  # the last three days of 2013


def test_rows_keep_the_order_of_their_files(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(order, "_PIECE_BYTES", 20)
    lines = [
        [f"{file}.{line}" for line in range(file + 1)] for file in range(9)
    ]  # Spark starts with the last
    for number, own in enumerate(lines):
        (tmp_path / f"{number}.txt").write_text("\n".join(own))
    files = sorted(locate(tmp_path, {}).files(), key=lambda entry: entry.location.uri)

    with open_session(SparkSettings(connect), threading.Event()) as spark:
        frame = order.in_listed_order(order.with_position(spark.read.text(str(tmp_path))), files)
        assert [tuple(row) for row in frame.collect()] == [(line,) for own in lines for line in own]


def test_a_file_that_spark_would_skip_is_refused(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_CONNECT", json.dumps({"conn_type": "spark_connect", "host": connect}))
    (photos := tmp_path / "photos").mkdir()
    for name in ("_DSC1.JPG", "DSC2.JPG"):
        (photos / name).write_bytes(b"photo")
    operator = RepartitionOperator(
        task_id="read", source=photos, format="binaryFile", workspace=tmp_path / "w", spark_conn_id="connect"
    )
    with pytest.raises(AirflowFailException, match=r"_DSC1\.JPG\. Rename it"):
        operator.execute({})


def test_the_other_parts_run(home, connect):
    workspace = {"AIRFLOW__AIRFLOW_TORCH__WORKSPACE": str(home.folder / "parts")}
    home = replace(home, dags=Path(__file__).with_name("dags"), env={**home.env, **workspace})
    results = run_dag(home, "parts")
    assert results["json"]["rows"] == {"train": 50}
    assert results["publish"]["value"] == 100
    assert results["publish"]["uri"].startswith(str(home.folder / "parts"))
    assert home.states("parts")["again"] == "skipped"
    # Only because Airflow says that the run is still going.
    assert results["cleanup"]["folders"] == 0 < results["cleanup"]["kept"]["in_use"]
