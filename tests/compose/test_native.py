"""The flights DAG on the compose file's services, driven as a user of docs/guides/clusters.md would."""

import json

import httpx
import pytest
from safetensors.torch import load_file

from tests.support.compose import native_services
from tests.support.nvml import GIB, Card, pretend_gpus, uuid
from tests.support.servers import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with native_services(tmp_path_factory.mktemp("compose")) as services:
        yield services


@pytest.fixture
def api(services):
    password = json.loads(services.run("airflow-api", "cat", "/srv/secrets/logins.json").stdout)["admin"]
    with httpx.Client(
        base_url=services.translate("http://airflow-api:8080"), timeout=120, trust_env=False
    ) as api:
        assert api.get("/api/v2/dags").status_code == 401
        login = api.post("/auth/token", json={"username": "admin", "password": password}).raise_for_status()
        api.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        yield api


def test_doctor_passes_on_the_cluster(services):
    done = services.run("airflow-scheduler", "airflow-torch", "doctor", "--spark-conn-id", "spark_default")

    assert done.returncode == 0, done.stdout + done.stderr
    for finding in ("and every library", "ok    node gpus", "every node reaches", "'spark_default' is Spark"):
        assert finding in done.stdout


PROBES = """
import json, sys
from airflow_torch import SparkTorchHook
from airflow_torch.errors import GpusBusyError

on_executors = {f"spark.executorEnv.{name}": value for name, value in json.loads(sys.argv[1]).items()}
hook = SparkTorchHook("spark_default", spark_conf={**on_executors, "spark.cores.max": 1})
print("found", [gpu.uuid for gpu in hook.require_gpus(1, min_memory="20GiB")])
try:
    SparkTorchHook("spark_default", spark_conf={"spark.executor.memory": "99g"}).gpus(timeout=2)
except GpusBusyError as error:
    print(error)
"""


def test_the_hook_finds_gpus_that_only_executors_have_and_does_not_wait_for_ever(services, tmp_path):
    driver = pretend_gpus(tmp_path, [Card(used=30 * GIB), Card()])

    done = services.run("airflow-scheduler", "python", "-c", PROBES, json.dumps(driver))

    assert f"found ['{uuid(1)}']" in done.stdout, done.stdout + done.stderr
    assert "No executor of 'spark_default' answered in 2 s" in done.stdout, done.stderr


def test_the_flights_dag_trains_on_the_cluster(services, api):
    dag = "/api/v2/dags/flights"
    eventually(lambda: api.get(dag).is_success, "the DAG", pause=1)
    run = f"{dag}/dagRuns/test"
    body = {"dag_run_id": "test", "logical_date": None, "conf": {"epochs": 1, "nodes": 2}}
    api.post(f"{dag}/dagRuns", json=body).raise_for_status()
    api.patch(dag, params={"update_mask": "is_paused"}, json={"is_paused": False}).raise_for_status()

    def logs():
        return "\n".join(
            file.read_text()[-5000:] for file in services.folder.glob("srv/airflow/logs/dag_id=*/**/*.log")
        )

    eventually(lambda: api.get(run).json()["state"] in ("success", "failed"), logs, seconds=700, pause=2)

    assert api.get(run).json()["state"] == "success", logs()
    trained = api.get(f"{run}/taskInstances/train/xcomEntries/return_value").json()["value"]
    assert trained["world_size"] == 4
    assert trained["metrics"]["valid_auc"] >= 0.7
    assert trained["model_uri"].startswith(services.translate("/srv/workspace/"))
    assert load_file(trained["model_uri"])
    spark = httpx.get(services.translate("http://spark-master:8081/json/"), trust_env=False).json()
    assert spark["aliveworkers"] == 2
    assert len(spark["completedapps"]) >= 3
