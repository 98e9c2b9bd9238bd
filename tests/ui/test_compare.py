"""Trainings beside each other, in real Chromium on a real Airflow."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.airflow_cli import CHECKOUT
from tests.ui.airflow_ui import hover, report_path

pytestmark = pytest.mark.slow


def test_stored_samples_open_and_an_earlier_run_is_laid_over_the_curve(ui, page, failed_run):
    # A run for a later day waits, so its task instance can be given a report without training again.
    later = {"dag_run_id": "later", "logical_date": None, "run_after": "2100-01-01T00:00:00Z"}
    ui.api.post("/dags/failing/dagRuns", json=later).raise_for_status()
    for run_id, task_id, kind in [
        (failed_run, "write_table", "training"),
        ("later", "write_table", "training"),
        ("later", "prepare", "dataset"),
    ]:
        report = json.loads((CHECKOUT / f"tests/formats/v1/reports/{kind}.json").read_text())
        ui.api.put(report_path(run_id, task_id), json={"value": report}).raise_for_status()

    expect(ui.open_tab(page, "failing", "later", "prepare").get_by_text("104 values")).to_be_visible()
    tab = ui.open_tab(page, "failing", "later", "write_table")
    overlay = tab.get_by_role("checkbox", name=failed_run)
    expect(overlay).to_be_checked()
    expect(hover(tab.locator(".plot"), 0.5).locator(".swatch")).to_have_count(2)
    overlay.uncheck()
    expect(hover(tab.locator(".plot"), 0.4).locator(".swatch")).to_have_count(1)

    # A script's second training has steps of its own, which an earlier run's first does not share.
    second = {**ui.api.get(report_path("later", "write_table")).json()["value"], "fit": 2}
    ui.api.put(report_path("later", "write_table"), json={"value": second}).raise_for_status()
    tab = ui.open_tab(page, "failing", "later", "write_table")
    expect(tab.get_by_text("No. 2")).to_be_visible()
    expect(hover(tab.locator(".plot"), 0.5).locator(".swatch")).to_have_count(1)

    light = tab.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    page.evaluate("document.documentElement.classList.replace('light', 'dark')")
    expect(tab.locator("body")).not_to_have_css("background-color", light)
    ui.api.delete(report_path(failed_run, "write_table")).raise_for_status()
