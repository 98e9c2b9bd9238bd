"""The Airflow of `make ui`, under a URL prefix."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import httpx

from airflow_torch.hooks.state_store import KEY
from scripts.ui import password, serve
from tests.support.airflow_cli import CHECKOUT, folder_of_test_run, home_on_postgres
from tests.support.browser import open_tab
from tests.support.scheduler import Airflow
from tests.support.servers import eventually, free_port

SETTINGS = {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHECKOUT)])),
    "AIRFLOW__CORE__AUTH_MANAGER": "tests.ui.per_dag_access.PerDagAccess",
    "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,outsider:viewer,clerk:viewer",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    # Every request of the UI's own polling takes the CPU from the tasks.
    "AIRFLOW__API__AUTO_REFRESH_INTERVAL": "30",
}


def copy_dags(folder):
    shutil.copytree(Path(__file__).with_name("dags"), folder, dirs_exist_ok=True)
    shutil.copytree(CHECKOUT / "dags/scripts", folder / "scripts")
    for example in ("retrain", "sweep"):
        shutil.copy(CHECKOUT / f"dags/{example}.py", folder)
    return folder


class AirflowUi(Airflow):
    def __init__(self, home, url, processes=()):
        self.home, self.url, self.processes = home, url, processes
        self.api = self.client("admin")

    def client(self, user):
        client = httpx.Client(base_url=f"{self.url}/api/v2", timeout=120, trust_env=False)
        if user:
            login = {"username": user, "password": password(self.home, user)}
            token = client.post(f"{self.url}/auth/token", json=login).raise_for_status().json()
            client.headers["Authorization"] = f"Bearer {token['access_token']}"
        return client

    def runs(self, dag_id):
        return self.api.get(f"/dags/{dag_id}/dagRuns").raise_for_status().json()["dag_runs"]

    def log_in(self, page, user="admin"):
        page.goto(f"{self.url}/")
        page.fill("input[name=username]", user)
        page.fill("input[name=password]", password(self.home, user))
        page.click("button[type=submit]")
        page.wait_for_selector("nav, a[href$='/dags']")

    def open_tab(self, page, *task):
        return open_tab(page, self.url, *task)


@contextmanager
def running_ui(tmp_path_factory, dags):
    folder, cache = tmp_path_factory.mktemp("airflow"), folder_of_test_run(tmp_path_factory)
    with home_on_postgres(folder, dags, SETTINGS, cache) as home:
        for user in ("outsider", "clerk"):
            password(home, user)
        with serve(home, free_port(), "/team/airflow") as (url, processes):
            ui = AirflowUi(home, url, processes)
            files = {file.name for file in dags.glob("*.py") if "DAG(" in file.read_text()}
            parsed = lambda: {dag["relative_fileloc"] for dag in ui.api.get("/dags").json()["dags"]}  # noqa: E731
            eventually(lambda: parsed() == files, "the DAGs to be parsed")
            yield ui


def report_path(run_id, task_id, map_index=-1):
    return f"/dags/failing/dagRuns/{run_id}/taskInstances/{task_id}/state-store/{KEY}?map_index={map_index}"


def last_step(plot):
    return int(plot.get_attribute("aria-label").rpartition(" ")[2])


def hover(plot, share):
    area = plot.locator(".u-over")
    area.hover(position={"x": area.bounding_box()["width"] * share, "y": 50})
    return plot.locator(".tip")
