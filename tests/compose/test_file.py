"""`docker-compose config`, and what it lets through."""

import json
import os
import re
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.airflow_cli import CHECKOUT
from tests.support.compose import read_services
from tests.support.nvml import Card, pretend_gpus, uuid

WORKERS = ("spark-worker-1", "spark-worker-2")
DOCKERFILE = (CHECKOUT / "docker/Dockerfile").read_text()

pytestmark = pytest.mark.slow  # they need docker-compose


@pytest.fixture(scope="module", params=[(), ("docker/compose.gpu.yml",)], ids=["cpu", "gpu"])
def services(request):
    return read_services(*request.param)


def mounts(service):
    return {volume["target"]: volume for volume in service.get("volumes", ())}


def test_every_server_has_a_health_check_and_is_waited_for_by_it(services):
    for name, service in services.items():
        assert ("healthcheck" in service) == (service.get("restart", "no") != "no"), name
        for other, wait in service.get("depends_on", {}).items():
            expected = "healthy" if "healthcheck" in services[other] else "completed_successfully"
            assert wait["condition"] == f"service_{expected}", (name, other)


def test_ports_are_on_loopback_only(services):
    assert {port.get("host_ip") for one in services.values() for port in one.get("ports", ())} == {
        "127.0.0.1"
    }


def test_no_secret_is_written_in_the_file(services):
    for service in services.values():
        for name, value in service.get("environment", {}).items():
            assert not re.search(r"://[^/@]*:[^/@]*@", value), name
            assert "/srv/secrets/" in value or not re.search("PASS|SECRET|KEY|TOKEN", name), name


def test_tasks_and_workers_share_their_folders_and_have_shared_memory(services):
    scheduler = services["airflow-scheduler"]
    workspace = scheduler["environment"]["AIRFLOW__AIRFLOW_TORCH__WORKSPACE"]
    data = f"{scheduler['environment']['AIRFLOW_HOME']}/data"
    for name in ("airflow-scheduler", *WORKERS):
        found = mounts(services[name])
        assert (found[workspace]["source"], found[data]["source"]) == ("workspace", "data")
        assert not found[workspace].get("read_only")
        assert int(services[name]["shm_size"]) >= 2**30
    assert not any("/srv/secrets" in mounts(services[name]) for name in WORKERS)


def test_every_path_that_a_service_names_is_mounted_or_in_the_image(services):
    owned = set(re.findall(r"/srv/[\w/]+", DOCKERFILE))
    for name, service in services.items():
        for target, volume in mounts(service).items():
            if volume["type"] == "bind":
                assert Path(volume["source"]).is_dir()
            else:
                assert target in owned or name == "postgres"  # or the volume would be root's
        for path in re.findall(
            r"/srv/[\w/.-]+", json.dumps([service["command"], service.get("environment")])
        ):
            assert path in owned or str(Path(path).parent) in mounts(service), (name, path)


def test_the_image_is_built_from_files_and_extras_that_exist(services):
    [builder] = [service for service in services.values() if "build" in service]
    assert {service["image"] for service in services.values()} == {builder["image"], "postgres:16"}
    context = Path(builder["build"]["context"])
    assert (context / builder["build"]["dockerfile"]).read_text() == DOCKERFILE
    assert set(builder["build"]["args"]) == set(re.findall(r"^ARG (\w+)", DOCKERFILE, re.MULTILINE))

    included = (context / "docker/Dockerfile.dockerignore").read_text().split()
    for source in " ".join(re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.MULTILINE)).split():
        assert (context / source).exists()
        assert f"!{source}" in included
    extras = tomllib.loads((context / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r'"\.\[(.+)\]"', DOCKERFILE)[1].split(",")) <= extras.keys()


def test_the_gpu_option_gives_each_worker_its_own_gpu_and_a_script_that_finds_it(tmp_path):
    services = read_services("docker/compose.gpu.yml")
    reserved = [services[name]["deploy"]["resources"]["reservations"]["devices"] for name in WORKERS]
    assert [devices[0]["device_ids"] for devices in reserved] == [["0"], ["1"]]

    options = services[WORKERS[0]]["environment"]["SPARK_WORKER_OPTS"]
    script = CHECKOUT / re.search(r"discoveryScript=/srv/(\S+)", options)[1]
    env = {"PATH": os.environ["PATH"], **pretend_gpus(tmp_path, [Card(lost=True), Card()])}
    assert json.loads(subprocess.check_output([script], env=env)) == {"name": "gpu", "addresses": [uuid(1)]}


def test_secrets_are_private_and_differ_by_install_and_are_kept(tmp_path):
    def make_secrets(name):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        subprocess.run([sys.executable, CHECKOUT / "docker/make_secrets.py", folder], check=True)
        assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
        return {file.read_text() for file in folder.iterdir()}

    first = make_secrets("one")
    assert first == make_secrets("one")
    assert first.isdisjoint(make_secrets("other"))
