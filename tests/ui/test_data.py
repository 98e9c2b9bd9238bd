"""The tabs of the tasks that write data or publish, in real Chromium on a real Airflow."""

import re

import pyarrow as pa
import pytest
from playwright.sync_api import expect

from airflow_torch import PrepareOperator
from airflow_torch.errors import DataError
from airflow_torch.features import Categorical, Numeric
from airflow_torch.reports.dataset import DatasetReport
from tests.support.browser import HOSTILE, drawn
from tests.support.datasets import write_dataset
from tests.support.prepare import land, run_prepare
from tests.support.scheduler import TaskInstance
from tests.ui.airflow_ui import report_path

pytestmark = pytest.mark.slow


def dataset_tab(browser, report):
    document = report.document(64_000)
    return drawn(browser, "dataset.js", "DatasetView", document, document["state"])


def test_a_dataset_then_its_expiry_and_a_foreign_task(ui, page, failed_run):
    tab = ui.open_tab(page, "failing", failed_run, "prepare")
    fitted = tab.locator("section", has_text="Fitted features").locator("td")
    expect(fitted).to_have_text([HOSTILE, "numeric", HOSTILE, re.compile("mean 3, std 2")])
    assert tab.locator("main img").count() == 0

    ui.api.delete(report_path(failed_run, "prepare")).raise_for_status()
    expect(ui.open_tab(page, "failing", failed_run, "prepare").locator("h2")).to_have_text(
        "The report has expired"
    )
    expect(ui.open_tab(page, "failing", failed_run, "write_table").locator("h2")).to_have_text(
        "Nothing to show for this task"
    )


def test_a_dataset_shows_what_was_left_out(browser, tmp_path):
    dataset = write_dataset(tmp_path, {"train": pa.table({"a": [1]})}, kind="parquet")
    dataset.manifest.details.update(left_out={"title": 2, "empty": 1200}, notes=[HOSTILE])
    (report := DatasetReport()).show(dataset)
    page = dataset_tab(browser, report)
    expect(page.locator(".alert.warning > *")).to_have_text(["Rows left out: 2 title, 1,200 empty", HOSTILE])


def test_prepare_shows_what_it_built_and_the_drift_that_stopped_it(browser, tmp_path):
    (lake := tmp_path / "lake").mkdir()
    features = {"c": Categorical("c"), "x": Numeric([HOSTILE])}
    land(lake, 0, c=list("abab"), **{HOSTILE: [1, 1, 3, 3]})
    model = run_prepare(tmp_path / "workspace", lake, features=features)
    land(lake, 1, c=["z", None], **{HOSTILE: [0, 0]})
    prepare = PrepareOperator(
        task_id="p", workspace=tmp_path / "workspace", dataset=lake, features=features, fitted_from=model
    )
    prepare.execute({})
    page = dataset_tab(browser, prepare._report)
    expect(page.locator(".stats dd")).to_contain_text(["Updated", "6", "2", "4"])
    expect(page.locator("section", has_text="Drift").locator("td")).to_have_text(
        ["c", "50% (was 0%)", "", "100% (was 0%)", HOSTILE, "0% (was 0%)", "-2.00", ""]
    )

    prepare.max_drift = {"shift": 1}
    with pytest.raises(DataError):
        prepare.execute({})
    page = dataset_tab(browser, prepare._report)
    expect(page.locator("tbody tr").first.locator(".exceeded")).to_have_text("-2.00, past its limit")


def test_only_a_better_model_is_published(ui):
    last = ui.trigger("publishing", "better")
    last.wait_for("success", "failed", "skipped")

    worse = TaskInstance(ui, "publishing", last.run_id, "worse")
    assert worse.details()["state"] == "skipped"
    assert "auc 0.6 does not beat 0.7" in worse.log()
    events = ui.api.get("/assets/events", params={"source_dag_id": "publishing"}).json()["asset_events"]
    assert sorted(event["extra"]["metrics"]["auc"] for event in events) == [0.7, 0.8]
    assert sorted(file.parent.name for file in ui.home.dags.glob("*/published.json")) == ["better", "first"]
