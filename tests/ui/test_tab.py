"""The tab in real Chromium, on a real Airflow with a login and a URL prefix."""

import json
import re

import httpx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from airflow_torch import PrepareOperator
from airflow_torch.errors import DataError
from airflow_torch.features import Categorical, Numeric
from airflow_torch.hooks.state_store import KEY
from airflow_torch.reports.dataset import DatasetReport
from tests.examples import retrain_week
from tests.support.airflow_cli import CHECKOUT
from tests.support.datasets import write_dataset
from tests.support.prepare import land, run_prepare
from tests.support.scheduler import TaskInstance
from tests.support.servers import eventually
from tests.ui.airflow_ui import chromium, copy_dags, running_ui

pytestmark = pytest.mark.slow
expect.set_options(timeout=300_000)

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    dags = copy_dags(tmp_path_factory.mktemp("dags"))
    with running_ui(tmp_path_factory, dags) as ui:
        yield ui


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def page(ui, browser):
    page = ui.log_in(browser)
    dialogs, errors, requests = [], [], []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: "airflow-torch/" in (error.stack or "") and errors.append(error))
    page.on("request", lambda request: request.frame.parent_frame and requests.append(request.url))
    yield page
    assert (dialogs, errors) == ([], [])
    assert [url for url in requests if not url.startswith(f"{ui.url}/")] == []


@pytest.fixture(scope="module")
def failed_run(ui):
    run_id = ui.trigger("failing", "prepare").run_id
    ended = lambda: [run["state"] for run in ui.runs("failing")] == ["failed"]  # noqa: E731
    eventually(ended, "the run to fail", seconds=400, pause=1)
    return run_id


def report_path(run_id, task_id, map_index=-1):
    return f"/dags/failing/dagRuns/{run_id}/taskInstances/{task_id}/state-store/{KEY}?map_index={map_index}"


def last_step(plot):
    return int(plot.get_attribute("aria-label").rpartition(" ")[2])


def hover(plot, share):
    area = plot.locator(".u-over")
    area.hover(position={"x": area.bounding_box()["width"] * share, "y": 50})
    return plot.locator(".tip")


def test_a_week_of_the_retrain_example(ui, page):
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

    week = retrain_week.wait_for_week(ui)
    retrain_week.check_week(ui, week)

    train, repartition = week[8]["train"], week[8]["repartition"]
    tab, result = ui.open_tab(page, "retrain", train.run_id, "train"), train.result()
    expect(tab.get_by_text(result["model_uri"])).to_be_visible()
    expect(tab.get_by_text("2 of 2")).to_be_visible()
    assert last_step(tab.get_by_role("img", name="The curve of loss")) == result["steps"]
    tab = ui.open_tab(page, "retrain", train.run_id, "repartition")
    expect(tab.get_by_role("row", name="train")).to_contain_text(f"{repartition.result()['rows']['train']:,}")
    skipped = week[9]["publish"]
    tab, contest = ui.open_tab(page, "retrain", skipped.run_id, "publish"), skipped.xcom("contest")
    expect(tab.get_by_text(f"Not published: {contest['reason']}")).to_be_visible()
    expect(tab.get_by_text(f"{contest['current_score']:g}", exact=True)).to_be_visible()

    retrain_week.check_clear_of_an_old_day(ui, week)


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


def drawn(browser, report):
    """A dataset's report, with no Airflow around it."""
    page, static = browser.new_page(), CHECKOUT / "airflow_torch/ui/static"
    page.route("**/", lambda route: route.fulfill(body="<main></main>", content_type="text/html"))
    page.route("**/*.js", lambda route: route.fulfill(path=static / route.request.url.rpartition("/")[2]))
    page.goto("http://localhost/")
    page.evaluate(
        "async (it) => new (await import('/dataset.js')).DatasetView(document.body).show(it, it.state)",
        report.document(64_000),
    )
    return page


def test_a_dataset_shows_what_was_left_out(browser, tmp_path):
    dataset = write_dataset(tmp_path, {"train": pa.table({"a": [1]})}, kind="parquet")
    dataset.manifest.details.update(left_out={"title": 2, "empty": 1200}, notes=[HOSTILE])
    (report := DatasetReport()).show(dataset)
    page = drawn(browser, report)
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
    page = drawn(browser, prepare._report)
    expect(page.locator(".stats dd")).to_contain_text(["Updated", "6", "2", "4"])
    expect(page.locator("section", has_text="Drift").locator("td")).to_have_text(
        ["c", "50% (was 0%)", "", "100% (was 0%)", HOSTILE, "0% (was 0%)", "-2.00", ""]
    )

    prepare.max_drift = {"shift": 1}
    with pytest.raises(DataError):
        prepare.execute({})
    page = drawn(browser, prepare._report)
    expect(page.locator("tbody tr").first.locator(".exceeded")).to_have_text("-2.00, past its limit")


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
    for headers, heading in (({}, "You are not logged in"), (token, "You may not see this task")):
        with browser.new_context(extra_http_headers=headers) as context:
            page = context.new_page()
            page.goto(f"{ui.url}/airflow-torch/index.html?{query}")
            expect(page.locator("h2")).to_have_text(heading)
            assert "crashed" not in page.content()


def test_only_a_better_model_is_published(ui):
    last = ui.trigger("publishing", "better")
    last.wait_for("success", "failed", "skipped")

    worse = TaskInstance(ui, "publishing", last.run_id, "worse")
    assert worse.details()["state"] == "skipped"
    assert "auc 0.6 does not beat 0.7" in worse.log()
    events = ui.api.get("/assets/events", params={"source_dag_id": "publishing"}).json()["asset_events"]
    assert sorted(event["extra"]["metrics"]["auc"] for event in events) == [0.7, 0.8]
    assert sorted(file.parent.name for file in ui.home.dags.glob("*/published.json")) == ["better", "first"]


def test_it_listens_on_loopback_alone(ui):
    parents = [psutil.Process(process.pid) for process in ui.processes]
    family = {member.pid for parent in parents for member in (parent, *parent.children(recursive=True))}
    listening = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in family]
    assert set(listening) == {"127.0.0.1"}
