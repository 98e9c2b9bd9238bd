"""The Airflow of `make ui`, under a URL prefix, and Chromium to look at it."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
from playwright.sync_api import sync_playwright

from scripts.ui import password, serve
from tests.support.airflow_cli import CHECKOUT, folder_of_test_run, home_on_postgres
from tests.support.scheduler import Airflow
from tests.support.servers import eventually, free_port

SETTINGS = {
    "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(CHECKOUT)]),
    "AIRFLOW__CORE__AUTH_MANAGER": "tests.ui.per_dag_access.PerDagAccess",
    "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,outsider:viewer",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    # Every request of the UI's own polling takes the CPU from the tasks.
    "AIRFLOW__API__AUTO_REFRESH_INTERVAL": "30",
}
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def copy_dags(folder):
    shutil.copytree(Path(__file__).with_name("dags"), folder, dirs_exist_ok=True)
    shutil.copytree(CHECKOUT / "dags/scripts", folder / "scripts")
    shutil.copy(CHECKOUT / "dags/retrain.py", folder)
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

    def log_in(self, browser, user="admin"):
        # Without a GPU, an animation takes a sixth of a core.
        appearance = {"viewport": {"width": 1500, "height": 1100}, "reduced_motion": "reduce"}
        page = browser.new_context(**appearance).new_page()
        page.set_default_timeout(180_000)
        page.goto(f"{self.url}/")
        page.fill("input[name=username]", user)
        page.fill("input[name=password]", password(self.home, user))
        page.click("button[type=submit]")
        page.wait_for_selector("nav, a[href$='/dags']")
        return page

    def open_tab(self, page, dag_id, run_id, task_id, map_index=None):
        mapped = "" if map_index is None else f"/mapped/{map_index}"
        page.goto(f"{self.url}/dags/{dag_id}/runs/{quote(run_id)}/tasks/{task_id}{mapped}/plugin/torch")
        return page.frame_locator("iframe[title=Torch]")


@contextmanager
def running_ui(tmp_path_factory, dags):
    folder, cache = tmp_path_factory.mktemp("airflow"), folder_of_test_run(tmp_path_factory)
    with home_on_postgres(folder, dags, SETTINGS, cache) as home:
        password(home, "outsider")
        with serve(home, free_port(), "/team/airflow") as (url, processes):
            ui = AirflowUi(home, url, processes)
            eventually(lambda: ui.api.get("/dags").json()["total_entries"] >= 5, "the DAGs to be parsed")
            yield ui


@contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "Chromium is not installed. Run scripts/install-test-tools.sh."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*_QUIET, _ONLY_LOOPBACK])
