"""A real Airflow: API server, scheduler, LocalExecutor and triggerer, driven through the REST API."""

import heapq
import json
import secrets
import uuid
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime

import httpx
import psutil

from tests.support.airflow_cli import folder_of_test_run, home_on_postgres
from tests.support.servers import eventually, free_port, server

# What was killed is missed soon, but only after many heartbeats, since a busy machine delays some.
_QUICK_RECOVERY = {
    "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "2",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "20",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": "2",
    "AIRFLOW__SCHEDULER__SCHEDULER_HEARTBEAT_SEC": "2",
    "AIRFLOW__SCHEDULER__SCHEDULER_HEALTH_CHECK_THRESHOLD": "20",
    "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "5",
    "AIRFLOW__TRIGGERER__JOB_HEARTBEAT_SEC": "2",
    "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "10",
}


class TaskInstance:
    def __init__(self, airflow, dag_id, run_id, task_id):
        self._api, self._home = airflow.api, airflow.home
        self.dag_id, self.run_id, self.task_id = dag_id, run_id, task_id
        self._url = f"/dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}"

    def details(self):
        return self._api.get(self._url).raise_for_status().json()

    def wait_for(self, *states):
        # Each request takes the CPU from the task.
        eventually(lambda: self.details()["state"] in states, lambda: f"{states}:\n{self.log()}", pause=1)

    def wait_for_end_of_run(self):
        """Airflow loses a clear that comes just as its scheduler ends the run."""
        url = f"/dags/{self.dag_id}/dagRuns/{self.run_id}"
        eventually(lambda: self._api.get(url).raise_for_status().json()["end_date"], "the run's end", pause=1)

    def mark_failed(self):
        self._api.patch(self._url, json={"new_state": "failed"}).raise_for_status()

    def mark_success(self):
        self._api.patch(self._url, json={"new_state": "success"}).raise_for_status()

    def clear(self):
        body = {
            "dry_run": False,
            "only_failed": False,
            "dag_run_id": self.run_id,
            "task_ids": [self.task_id],
        }
        self._api.post(f"/dags/{self.dag_id}/clearTaskInstances", json=body).raise_for_status()

    def states_of_tries(self):
        tries = self._api.get(f"{self._url}/tries").raise_for_status().json()["task_instances"]
        return [one["state"] for one in sorted(tries, key=lambda one: one["try_number"])]

    def xcom(self, key):
        """None if there is none."""
        return self._value(f"xcomEntries/{key}")

    def result(self):
        return self._api.get(f"{self._url}/xcomEntries/return_value").raise_for_status().json()["value"]

    def stored_report(self):
        """What the Torch tab reads. None if there is none."""
        return self._value("state-store/airflow_torch")

    def _value(self, path):
        reply = self._api.get(f"{self._url}/{path}")
        return None if reply.status_code == 404 else reply.raise_for_status().json()["value"]

    def log(self):
        """Of all tries and their triggers, in the order of time."""
        folder = self._home.folder / f"logs/dag_id={self.dag_id}/run_id={self.run_id}/task_id={self.task_id}"
        records = heapq.merge(*map(_records, sorted(folder.glob("*.log"))), key=_time)
        errors = lambda record: [error["exc_value"] for error in record.get("error_detail", ())]  # noqa: E731
        return "\n".join(text for record in records for text in [record["event"], *errors(record)])


def _records(file):
    for line in file.read_text().splitlines():
        with suppress(json.JSONDecodeError):  # still being written, or cut off by a kill
            yield json.loads(line)


def _time(record):
    return datetime.fromisoformat(record["timestamp"].replace("Z", "+00:00"))


class Airflow:
    def __init__(self, home, api):
        self.home, self.api = home, api

    def trigger(self, dag_id, task_id, **conf):
        run_id = uuid.uuid4().hex
        body = {"dag_run_id": run_id, "logical_date": None, "conf": conf}
        self.api.post(f"/dags/{dag_id}/dagRuns", json=body).raise_for_status()
        return TaskInstance(self, dag_id, run_id, task_id)

    def pause(self, dag_id, is_paused=True):
        self.api.patch(f"/dags/{dag_id}", json={"is_paused": is_paused}).raise_for_status()


class KillableAirflow(Airflow):
    """Its components are "scheduler", which the workers belong to, "api" and "triggerer"."""

    def __init__(self, home, api, port):
        super().__init__(home, api)
        self._port, self._running = port, {}

    def start(self, name):
        """Waits only for the API server: the others find their work when they are up."""
        assert name not in self._running, f"The {name} has not been killed"
        arguments, port = {
            "scheduler": (["scheduler", "--skip-serve-logs"], None),
            "triggerer": (["triggerer", "--skip-serve-logs"], None),
            "api": (["api-server", "-H", "127.0.0.1", "-p", self._port], self._port),
        }[name]
        command, log = [self.home.python, "-m", "airflow", *arguments], self.home.folder / f"{name}.log"
        where, stack = {"env": self.home.environment(), "cwd": self.home.folder}, ExitStack()
        self._running[name] = stack.enter_context(server(command, log, port=port, **where)), stack

    def kill(self, name):
        """With SIGKILL, and with all its descendants."""
        _, stack = self._running.pop(name)
        stack.close()

    def kill_all(self):
        for name in list(self._running):
            self.kill(name)

    def process(self, name):
        return psutil.Process(self._running[name][0].pid)

    def task_processes(self, task):
        """The supervisor and the task's own process, or None unless it is running."""
        details = task.details()
        if details["state"] != "running" or not details["pid"] or "scheduler" not in self._running:
            return None
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(details["pid"])
            if self.process("scheduler") in process.parents() and process.status() != psutil.STATUS_ZOMBIE:
                return process.parent(), process
        return None


@contextmanager
def airflow_in(folder, dags, *, triggerer=False, cache=None, **env):
    """Needs no pytest. `cache` is that of `home_on_postgres`."""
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
        **_QUICK_RECOVERY,
    }
    with (
        home_on_postgres(folder, dags, {**settings, **env}, cache) as home,
        httpx.Client(base_url=f"{url}/api/v2", timeout=120, trust_env=False) as api,
    ):
        serialised = home.run("dags", "reserialize")
        assert serialised.returncode == 0, serialised.stdout
        airflow = KillableAirflow(home, api, port)
        try:
            for name in ["scheduler", *(["triggerer"] if triggerer else []), "api"]:
                airflow.start(name)
            api.headers["Authorization"] = f"Bearer {api.get(f'{url}/auth/token').json()['access_token']}"
            yield airflow
        finally:
            airflow.kill_all()


def running_airflow(tmp_path_factory, dags, *, triggerer=False, **env):
    folder, cache = tmp_path_factory.mktemp("airflow"), folder_of_test_run(tmp_path_factory)
    return airflow_in(folder, dags, triggerer=triggerer, cache=cache, **env)
