"""A real Airflow: API server, scheduler and LocalExecutor, driven through the REST API as the UI does."""

import json
import secrets
import uuid
from contextlib import contextmanager

import httpx

from tests.support.airflow_cli import folder_of_test_run, home_on_postgres
from tests.support.servers import eventually, free_port, server


class TaskInstance:
    def __init__(self, airflow, dag_id, run_id, task_id):
        self._api, self._home = airflow.api, airflow.home
        self._dag_id, self.run_id, self._task_id = dag_id, run_id, task_id
        self._url = f"/dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}"

    def details(self):
        return self._api.get(self._url).raise_for_status().json()

    def wait_for(self, *states):
        # Each request takes the CPU from the task.
        eventually(lambda: self.details()["state"] in states, lambda: f"{states}:\n{self.log()}", pause=1)

    def mark_failed(self):
        self._api.patch(self._url, json={"new_state": "failed"}).raise_for_status()

    def clear(self):
        body = {
            "dry_run": False,
            "only_failed": False,
            "dag_run_id": self.run_id,
            "task_ids": [self._task_id],
        }
        self._api.post(f"/dags/{self._dag_id}/clearTaskInstances", json=body).raise_for_status()

    def states_of_tries(self):
        tries = self._api.get(f"{self._url}/tries").raise_for_status().json()["task_instances"]
        return [one["state"] for one in sorted(tries, key=lambda one: one["try_number"])]

    def result(self):
        return self._api.get(f"{self._url}/xcomEntries/return_value").raise_for_status().json()["value"]

    def log(self):
        """Of all tries."""
        folder = (
            self._home.folder / f"logs/dag_id={self._dag_id}/run_id={self.run_id}/task_id={self._task_id}"
        )
        lines = [line for file in sorted(folder.glob("*.log")) for line in file.read_text().splitlines()]
        records = [json.loads(line) for line in lines if line.endswith("}")]
        errors = lambda record: [error["exc_value"] for error in record.get("error_detail", ())]  # noqa: E731
        return "\n".join(text for record in records for text in [record["event"], *errors(record)])


class Airflow:
    def __init__(self, home, api):
        self.home, self.api = home, api

    def trigger(self, dag_id, task_id, **conf):
        run_id = uuid.uuid4().hex
        body = {"dag_run_id": run_id, "logical_date": None, "conf": conf}
        self.api.post(f"/dags/{dag_id}/dagRuns", json=body).raise_for_status()
        return TaskInstance(self, dag_id, run_id, task_id)


@contextmanager
def running_airflow(tmp_path_factory, dags, **env):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    settings = {
        "AIRFLOW__API__BASE_URL": url,
        "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(64),
        "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
        "AIRFLOW__CORE__EXECUTOR": "LocalExecutor",
        "AIRFLOW__CORE__PARALLELISM": "4",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "True",
        "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "2",
        "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "20",
        "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": "2",
    }
    folder, cache = tmp_path_factory.mktemp("airflow"), folder_of_test_run(tmp_path_factory)
    with home_on_postgres(folder, dags, {**settings, **env}, cache) as home:
        airflow = [home.python, "-m", "airflow"]
        where = {"env": home.environment(), "cwd": home.folder}
        serialised = home.run("dags", "reserialize")
        assert serialised.returncode == 0, serialised.stdout
        with (
            server([*airflow, "scheduler", "--skip-serve-logs"], home.folder / "scheduler.log", **where),
            server(
                [*airflow, "api-server", "-H", "127.0.0.1", "-p", port],
                home.folder / "api.log",
                port=port,
                **where,
            ),
            httpx.Client(base_url=f"{url}/api/v2", timeout=120, trust_env=False) as api,
        ):
            api.headers["Authorization"] = f"Bearer {api.get(f'{url}/auth/token').json()['access_token']}"
            yield Airflow(home, api)
