"""One real Airflow, with a login and a URL prefix, for all files here."""

import pytest
from playwright.sync_api import expect

from tests.examples import retrain_week
from tests.support.browser import chromium, watched_page
from tests.support.servers import eventually
from tests.ui.airflow_ui import copy_dags, running_ui


@pytest.fixture(scope="package")
def ui(tmp_path_factory):
    dags = copy_dags(tmp_path_factory.mktemp("dags"))
    with running_ui(tmp_path_factory, dags) as ui:
        yield ui


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def logged_in(ui, browser):
    with watched_page(browser, ui.url) as page:
        ui.log_in(page)
        yield page


@pytest.fixture
def page(logged_in):
    yield logged_in
    logged_in.goto("about:blank")  # or its polling would slow the next test
    logged_in.unroute_all(behavior="ignoreErrors")


@pytest.fixture(scope="package")
def failed_run(ui):
    run_id = ui.trigger("failing", "prepare").run_id
    ended = lambda: [run["state"] for run in ui.runs("failing")] == ["failed"]  # noqa: E731
    eventually(ended, "the run to fail", seconds=400, pause=1)
    return run_id


@pytest.fixture(scope="package")
def week(ui, logged_in):
    """The tasks of dags/retrain.py, by day."""
    page = logged_in
    page.goto(f"{ui.url}/dags/flights_arrive")
    page.get_by_test_id("trigger-dag-button").click()
    expect(page.get_by_text("The day with shuffled labels")).to_be_visible()
    page.get_by_test_id("trigger-dag-submit").click()
    eventually(
        lambda: [run["state"] for run in ui.runs("flights_arrive")] == ["success"], "the data", pause=1
    )
    ui.pause("retrain", False)
    [first] = eventually(lambda: ui.runs("retrain"), "the first day", pause=1)
    tab = ui.open_tab(page, "retrain", first["dag_run_id"], "publish")
    expect(tab.get_by_text("No report yet")).to_be_visible()
    page.goto("about:blank")  # or its polling would slow the week

    return retrain_week.wait_for_week(ui)
