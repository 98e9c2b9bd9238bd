"""Who can reach what the views show."""

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.ui.airflow_ui import report_path

pytestmark = pytest.mark.slow


def test_nobody_without_access_gets_run_data(ui, browser, failed_run):
    report, query = report_path(failed_run, "crash", 0), f"dag=failing&run={failed_run}&task=crash&map=0"
    instance = f"/dags/failing/dagRuns/{failed_run}/taskInstances/crash/0"
    anonymous, outsider = ui.client(None), ui.client("outsider")

    assert outsider.get("/dags/publishing").status_code == 200
    for path in (report, instance, "/dags/failing/dagRuns/~/taskInstances"):
        assert [c.get(path).status_code for c in (ui.api, anonymous, outsider)] == [200, 401, 403]
    for path in ("docs", "openapi.json", "%2e%2e/plugin.py"):
        assert httpx.get(f"{ui.url}/airflow-torch/{path}", trust_env=False).status_code == 404
    token = {"Authorization": outsider.headers["Authorization"]}
    for headers, shown, heading in (
        ({}, query, "You are not logged in"),
        (token, query, "You may not see this task"),
        ({}, "dag=failing", "You are not logged in"),
        (token, "dag=failing", "You may not see this DAG"),
    ):
        with browser.new_context(extra_http_headers=headers) as context:
            page = context.new_page()
            page.goto(f"{ui.url}/airflow-torch/index.html?{shown}")
            expect(page.locator("h2")).to_have_text(heading)
            assert "crashed" not in page.content()


def test_it_listens_on_loopback_alone(ui):
    parents = [psutil.Process(process.pid) for process in ui.processes]
    family = {member.pid for parent in parents for member in (parent, *parent.children(recursive=True))}
    listening = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in family]
    assert set(listening) == {"127.0.0.1"}
