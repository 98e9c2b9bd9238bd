"""A training's tab, in real Chromium on a real Airflow."""

import json
import re

import pytest
from playwright.sync_api import expect

from airflow_torch import features
from tests.support.airflow_cli import CHECKOUT
from tests.support.browser import HOSTILE, drawn, look, stat
from tests.support.prepare import land, run_prepare
from tests.ui.airflow_ui import hover, last_step, report_path

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """400 steps of two ranks, with a row of 50 tokens for each."""
    source = tmp_path_factory.mktemp("texts")
    land(source, 1, text=["word " * 50] * 800)
    workspace = tmp_path_factory.mktemp("workspace")
    return run_prepare(workspace, str(source), features={"ids": features.Tokens("text")})["uri"]


def rows_of(tab, title):
    return tab.locator("section", has=tab.get_by_role("heading", name=title, exact=True)).locator("tbody tr")


def test_the_curve_grows_while_the_task_runs_and_a_slow_start_is_no_straggler(ui, page, texts, tmp_path):
    speed_up = tmp_path / "speed-up"
    train = ui.trigger("live", "train", texts=texts, speed_up=str(speed_up), epochs=1, slow="start")

    tab = ui.open_tab(page, "live", train.run_id, "train")
    loss = tab.get_by_role("img", name="The curve of loss")
    expect(loss).to_be_visible()
    first = last_step(loss)
    expect(tab.get_by_text("Time left")).to_be_visible()
    expect(tab.get_by_text(re.compile(r"^Exchange \d\d%"))).to_be_visible()  # rank 1 has waited for rank 0
    expect(loss).not_to_have_attribute("aria-label", re.compile(f"step {first}$"))
    assert (first < last_step(loss) < 400, tab.locator(".alert").count()) == (True, 0)
    look(page, "training-first-seconds")

    speed_up.touch()
    train.wait_for("success")
    expect(stat(tab, "Progress")).to_have_text("Done")
    expect(loss).to_have_attribute("aria-label", re.compile("step 400$"))
    expect(rows_of(tab, "Ranks")).to_have_text([re.compile("MiB")] * 2)
    expect(rows_of(tab, "Arguments").nth(1)).to_have_text(f"note{HOSTILE}")
    launch = ["Programslow_training.py", "Launcherlocal", "Strategyaveraging"]  # the script's own choice
    assert rows_of(tab, "Launch").all_text_contents()[:3] == launch
    pace = train.stored_report()["progress"]
    assert pace["tokens_per_second"] == pytest.approx(50 * pace["rows_per_second"], rel=0.02)
    expect(stat(tab, "Tokens a second")).to_have_text(f"{int(pace['tokens_per_second'] + 0.5):,}")
    look(page, "training-done")


def test_a_straggler_is_named_and_a_training_marked_as_success_says_where_it_stopped(ui, page, texts):
    train = ui.trigger("live", "train", texts=texts, speed_up="never", epochs=30, slow="rank")
    tab = ui.open_tab(page, "live", train.run_id, "train")
    expect(tab.locator(".alert.warning")).to_contain_text(re.compile("^Rank 1 on .* is a straggler"))

    train.mark_success()

    expect(stat(tab, "Progress")).to_have_text("Stopped at epoch 2 of 30")
    look(page, "training-marked-as-success")


def test_what_the_form_asks_in_vain_gets_advice_on_its_fields(ui, page):
    for name, filled, advice in (
        ("nodes", {"nodes": 2}, r'Set it to 1, .* nnodes comes from "Nodes"'),
        ("gpus", {"gpus": 1}, r'Set gpus_per_node to 0 to use the CPU, .* comes from "GPUs"'),
    ):
        tab = ui.open_tab(page, "form", ui.trigger("form", "train", **filled).run_id, "train")
        expect(tab.locator(".alert.error")).to_contain_text(re.compile(advice))
        assert tab.get_by_text("GPU hours").count() == 0
        look(page, f"training-form-{name}")


def test_a_warm_start_names_its_parent(ui, page, week):
    tab = ui.open_tab(page, "retrain", week[8]["train"].run_id, "train")

    parent = tab.locator(".address", has_text="Parent model").locator("code")
    expect(parent).to_have_text(week[7]["train"].result()["model_uri"])
    look(page, "training-warm-start")


def test_a_report_of_the_first_release_still_shows(browser):
    report = json.loads((CHECKOUT / "tests/formats/v1/reports/training.json").read_text())

    with drawn(browser, "training.js", "TrainingView", report, report["state"], []) as page:
        expect(page.locator("figure")).to_have_count(len(report["curves"]))
        assert not re.search("undefined|Arguments|job", page.inner_text("main"))


def test_a_failed_mapped_task_shows_its_traceback_and_its_curve_as_text(ui, page, failed_run):
    tab = ui.open_tab(page, "failing", failed_run, "crash", 0)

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
    expect(stat(tab, "Progress")).to_have_text("Stopped at step 200")
    expect(rows_of(tab, "Arguments")).to_have_text([f"args{HOSTILE}"])
    look(page, "training-failed")

    report = ui.api.get(report_path(failed_run, "crash", 0)).json()["value"]
    assert "hunter2" not in json.dumps(report)
    assert report["axes"] == [list(range(1, 201))]
    assert [(start["try"], start["step"]) for start in report["starts"]] == [(1, 0), (2, 100)]
    assert report["checkpoints"] == [50, 100, 150, 200]
