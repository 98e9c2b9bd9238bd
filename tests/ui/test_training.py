"""A training's tab, in real Chromium on a real Airflow."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from tests.support.browser import HOSTILE
from tests.ui.airflow_ui import hover, last_step, report_path

pytestmark = pytest.mark.slow


def test_the_curve_grows_while_the_task_runs(ui, page, tmp_path):
    table, speed_up = tmp_path / "table.parquet", tmp_path / "speed-up"
    pq.write_table(pa.table({"x": range(800)}), table)
    train = ui.trigger("live", "train", table=str(table), speed_up=str(speed_up))

    tab = ui.open_tab(page, "live", train.run_id, "train")
    loss = tab.get_by_role("img", name="The curve of loss")
    expect(loss).to_be_visible()
    first = last_step(loss)
    expect(tab.get_by_text("Time left")).to_be_visible()
    expect(loss).not_to_have_attribute("aria-label", re.compile(f"step {first}$"))
    assert first < last_step(loss) < 400

    speed_up.touch()
    train.wait_for("success")
    expect(loss).to_have_attribute("aria-label", re.compile("step 400$"))
    expect(tab.locator("section", has_text="Ranks").locator("tbody tr")).to_have_text([re.compile("MiB")] * 2)


def test_a_failed_mapped_task_shows_its_traceback_and_its_curve_as_text(ui, page, failed_run):
    tab = ui.open_tab(page, "failing", failed_run, "crash", map_index=0)

    first, latest = tab.locator(".alert.error").nth(0), tab.locator(".alert.error").nth(1)
    expect(first).to_contain_text("RuntimeError: <b>crashed</b> at step 130 with ***")
    expect(first.locator("pre")).to_contain_text(re.compile(r'Traceback.*crash\.py", line \d+', re.DOTALL))
    expect(latest).to_contain_text("in try 2")
    expect(tab.locator("figure h3")).to_have_text(HOSTILE)
    plot = tab.locator(".plot")
    expect(hover(plot, 30 / 200)).to_contain_text(re.compile(r"Step 30\s*9$"))
    expect(hover(plot, 70 / 200)).to_contain_text("not finite")
    tab.get_by_role("button", name="Log scale").click()
    expect(hover(plot, 100 / 200)).to_contain_text("0.01")
    assert tab.locator("main img, main b").count() == 0

    report = ui.api.get(report_path(failed_run, "crash", 0)).json()["value"]
    assert "hunter2" not in json.dumps(report)
    assert report["axes"] == [list(range(1, 201))]
    assert [(start["try"], start["step"]) for start in report["starts"]] == [(1, 0), (2, 100)]
    assert report["checkpoints"] == [50, 100, 150, 200]
