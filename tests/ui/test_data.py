"""The tabs of the tasks that write data or publish, in real Chromium on a real Airflow."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import torch
from playwright.sync_api import expect

from airflow_torch import PrepareOperator, open_dataset
from airflow_torch.errors import DataError
from airflow_torch.features import Categorical, Label, Numeric
from tests.support.airflow_cli import CHECKOUT
from tests.support.browser import HOSTILE, drawn, look
from tests.support.predict import saved
from tests.support.prepare import land, run_prepare
from tests.support.scheduler import TaskInstance
from tests.ui.airflow_ui import report_path

pytestmark = pytest.mark.slow


def dataset_tab(browser, document):
    return drawn(browser, "dataset.js", "DatasetView", document, document["state"])


def section(tab, title):
    return tab.locator("section").filter(has=tab.get_by_role("heading", name=title, exact=True))


def lines(place):
    return place.locator(".shares > div")


def copied(page, button):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button.click()
    expect(button).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def one_layer(fitted):
    return torch.nn.Linear(1, 1)


def outputs(model, batch):
    x = batch["x"][:, 0]
    return {
        "minutes": 10 * x,
        "scores": torch.stack([x, torch.full_like(x, 900)], dim=1),
        f"{HOSTILE}!": x > 9,
    }


@pytest.fixture(scope="module")
def data_run(ui, tmp_path_factory):
    """The ended tasks of dags/data_cases.py, on as many rows as the flights have."""
    folder, count = tmp_path_factory.mktemp("data"), 336_775
    numbers = np.random.default_rng(0).gamma(2, 500, count).round()
    rows = pa.table({"id": range(count), HOSTILE: numbers, "kind": np.where(numbers > 900, HOSTILE, "near")})
    pyarrow.csv.write_csv(rows, source := folder / f"{HOSTILE}.csv")
    source.write_text(source.read_text().replace("\n5,", "\n1,2,3,4\n5,", 1))
    pq.write_table(rows[:2000], folder / "new.parquet")
    features = {"x": Numeric([HOSTILE], standardize=False), "kind": Label("kind", classes=[HOSTILE, "near"])}
    prepared = run_prepare(folder / "workspace", folder / "new.parquet", features=features)
    model = saved(one_layer(None), prepared, folder / "model", build=one_layer, predict=outputs)

    run_id = ui.trigger("data", "prepare", folder=str(folder), model=model).run_id
    tasks = {
        name: TaskInstance(ui, "data", run_id, name)
        for name in ("repartition", "prepare", "predict", "missing")
    }
    tasks["prepare"].wait_for_end_of_run()
    return tasks


def test_repartition_says_where_the_rows_went(ui, page, data_run):
    task = data_run["repartition"]
    tab = ui.open_tab(page, "data", task.run_id, "repartition")

    expect(lines(tab)).to_have_text(
        [
            "In the source336,776",
            "Left out as bad-1",
            "Removed by refine-12,010",
            "Matched no split-75",
            "Out324,690",
        ]
    )
    assert (
        "336,776 in, 1 left out as bad, 12,010 removed by refine, 75 matched no split, 324,690 out"
        in task.log()
    )
    expect(section(tab, "Source")).to_contain_text(re.compile(re.escape(HOSTILE) + r"\.csv.*listing \w{8}"))
    look(page, "repartition")
    assert open_dataset(copied(page, tab.locator(".address button"))).rows == task.result()["rows"]
    assert len(pq.read_table(copied(page, tab.get_by_role("row", name="train").locator("button")))) == 292_210


def test_prepare_pictures_its_numbers_and_breaks_no_word(ui, page, data_run):
    tab = ui.open_tab(page, "data", data_run["prepare"].run_id, "prepare")

    expect(tab.get_by_role("img", name="The spread of id")).to_have_text("12,010336,699")
    expect(tab.get_by_role("img", name=f"The spread of {HOSTILE}")).to_be_visible()
    expect((train := tab.get_by_role("row", name="train")).locator("td")).to_contain_text(
        ["train", "292,210"]
    )
    look(page, "prepare")
    assert (
        pyarrow.dataset.dataset(copied(page, train.locator("button")), format="arrow").count_rows() == 292_210
    )


def test_predict_names_its_model_shows_the_spread_and_gives_a_path_that_pyarrow_reads(ui, page, data_run):
    task = data_run["predict"]
    tab, result = ui.open_tab(page, "data", task.run_id, "predict"), task.result()

    expect(tab.locator(".stats > div").first).to_have_text("Predictions2,000")
    expect(section(tab, "Model")).to_contain_text(result["model_uri"])
    look(page, "predict")
    path = copied(page, tab.locator(".address", has_text="Predictions").first.locator("button"))
    assert f"Wrote 2,000 predictions: {path}" in task.log()
    scored = pq.read_table(path)
    numbers, first = scored["minutes"].to_numpy(), np.argmax(scored["scores"].to_pylist(), axis=1) == 0
    expect(tab.get_by_role("img", name="The spread of minutes")).to_have_text(
        f"{numbers.min():.0f}{numbers.max():,.0f}"
    )
    expect(lines(tab.locator("figure", has_text="scores"))).to_contain_text(
        [f"near{sum(~first):,} (", f"{HOSTILE}{sum(first):,} ("]
    )


def test_an_error_that_a_retry_repeats_is_shown_once(ui, page, data_run):
    task = data_run["missing"]
    tab = ui.open_tab(page, "data", task.run_id, "missing")

    expect(tab.locator(".alert")).to_have_text(
        [re.compile("^Failure, in try 1 and again in try 2: .*nothing.csv")]
    )
    look(page, "missing-source")


def test_the_days_of_retrain(ui, page, week):
    def open_day(day, name):
        return ui.open_tab(page, "retrain", week[day][name].run_id, name)

    result, tab = week[8]["repartition"].result(), open_day(8, "repartition")
    rows, built = result["rows"]["train"], result["rows_built"]
    expect(lines(tab)).to_have_text([f"In the window{rows:,}", f"Out{rows:,}"])
    expect(tab.locator(".facts")).to_contain_text("date from 2013-01-02 to 2013-01-08Files7 of 13")
    look(page, "repartition-window")

    tab = open_day(8, "prepare")
    expect(lines(tab)).to_have_text([f"Reused: 6 parts{rows - built:,} rows", f"Built: 1 part{built:,} rows"])
    expect(section(tab, "Drift").get_by_role("row", name="distance")).to_be_visible()
    look(page, "prepare-reused")
    expect(open_day(13, "prepare").locator(".exceeded")).to_contain_text("past its limit")
    look(page, "prepare-drifted")

    for day, verdict, gap in ((10, "Published", "better"), (9, "Not published", "worse")):
        tab, contest = open_day(day, "publish"), week[day]["publish"].xcom("contest")
        expect(tab.locator(".stats dd")).to_contain_text([re.compile(f"^{verdict}"), "air-time-model"])
        scores = [f"New model{contest['score']:g}", f"Current model{contest['current_score']:g}", "Floor65"]
        expect(lines(tab)).to_have_text(scores)
        expect(tab.get_by_text(f"The new model is {gap} by")).to_be_visible()
        look(page, f"publish-{gap}")
    expect(tab.locator(".alert")).to_have_text(f"Not published: {contest['reason']}")


def test_a_model_that_won_is_not_called_published_if_its_task_failed(browser):
    contest = {"metric": HOSTILE, "mode": "max", "score": -0.2, "current_score": -0.5, "published": True}
    page = drawn(
        browser, "contest.js", "ContestView", {"contest": contest, "asset": HOSTILE, "failures": []}, "failed"
    )
    expect(page.locator(".stats dd")).to_have_text(["Not published", HOSTILE, f"{HOSTILE}, higher is better"])
    assert page.locator("img").count() == 0


@pytest.mark.parametrize(
    ("first", "latest", "headings"),
    [
        (
            "Rank 0 on a: no try-1/x",
            "Rank 3 on b: no try-2/x",
            ["Failure, in try 1 and again in try 2: Error"],
        ),
        ("at step 1", "at step 2", ["First failure, in try 1: Restart", "Latest failure, in try 2: Error"]),
    ],
)
def test_only_the_same_failure_is_shown_once(browser, first, latest, headings):
    failures = [
        {"try": 1, "type": "Restart", "summary": first, "details": ""},
        {"try": 2, "type": "Error", "summary": latest, "details": ""},
    ]
    page = dataset_tab(browser, {"state": "failed", "progress": {"stage": "Writing"}, "failures": failures})
    expect(page.locator(".alert strong")).to_have_text(headings)


def test_a_released_report_opens_and_a_very_long_name_widens_no_table(browser):
    report = json.loads((CHECKOUT / "tests/formats/v1/reports/dataset.json").read_text())
    report["columns"][0]["name"] = "long" * 100
    (page := dataset_tab(browser, report)).set_viewport_size({"width": 560, "height": 800})
    expect(page.locator("h2")).to_have_text(["Fitted features", "Splits", "Schema"])
    assert (
        page.locator(".table").evaluate_all("all => all.map((one) => one.scrollWidth - one.clientWidth)")
        == [0] * 3
    )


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
    page = dataset_tab(browser, prepare._report.document(64_000))
    expect(page.locator(".stats dd")).to_contain_text(["Updated", "6", "2", "4"])
    expect(section(page, "Drift").locator("td")).to_have_text(
        ["c", "50% (was 0%)", "", "100% (was 0%)", HOSTILE, "0% (was 0%)", "-2.00", ""]
    )

    prepare.max_drift = {"shift": 1}
    with pytest.raises(DataError):
        prepare.execute({})
    page = dataset_tab(browser, prepare._report.document(64_000))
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
