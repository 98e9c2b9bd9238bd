"""Trainings beside each other, in real Chromium on a real Airflow."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.airflow_cli import CHECKOUT
from tests.support.browser import HOSTILE, drawn, look
from tests.support.scheduler import TaskInstance
from tests.support.servers import eventually
from tests.ui.airflow_ui import hover
from tests.ui.stored import StoredDag, contest, model_of, training

pytestmark = pytest.mark.slow


def open_comparison(ui, page, dag_id):
    page.goto(f"{ui.url}/dags/{dag_id}/plugin/torch-compare")
    return page.frame_locator("iframe[title=Torch]")


def column(view, heading):
    """The cells under it, from the top."""
    expect(view.locator(".trainings table")).to_be_visible()
    headings = view.locator(".trainings th").all_text_contents()
    return view.locator(f".trainings td:nth-child({headings.index(heading) + 1})")


def sort_by(view, heading):
    view.locator(".trainings").get_by_role("button", name=heading, exact=True).click()


def listed(ui, user, dag_id, /, **filters):
    return ui.client(user).get(f"{ui.url}/airflow-torch/api/dags/{dag_id}/trainings", params=filters)


def sample(kind):
    return json.loads((CHECKOUT / f"tests/formats/v1/reports/{kind}.json").read_text())


def run_sweep(ui, rates):
    """Its last task, and its trials' results."""
    best = ui.trigger("sweep", "pick_best", learning_rates=rates)
    run = f"/dags/sweep/dagRuns/{best.run_id}"
    eventually(lambda: ui.api.get(run).json()["end_date"], "the sweep", seconds=600, pause=2)
    assert best.details()["state"] == "success"
    train = TaskInstance(ui, "sweep", best.run_id, "train")
    return best, [train.xcom(f"return_value?map_index={index}") for index in range(len(rates))]


@pytest.fixture(scope="module")
def sweeps(ui):
    # The best is neither first nor last.
    return run_sweep(ui, [0.00001, 0.01, 0.0003]), run_sweep(ui, [0.03])


def errors_of(trials):
    return [trial["value"]["valid_error"] for trial in trials]


def test_the_trials_of_the_sweep_example_share_one_dataset_and_the_best_is_picked(ui, sweeps):
    picked, trials = sweeps[0]

    assert [trial["value"]["learning_rate"] for trial in trials] == [0.00001, 0.01, 0.0003]
    slowest, best, slow = errors_of(trials)
    assert best < slow < slowest
    assert best < 14  # minutes; always guessing the median is over 20 off
    assert picked.result() == {**trials[1]["value"], "model_uri": trials[1]["model_uri"]}
    assert len({Path(trial["model_uri"]).read_bytes() for trial in trials}) == 3
    reports = [one["report"] for one in listed(ui, "admin", "sweep").json()["trainings"]]
    shards = TaskInstance(ui, "sweep", picked.run_id, "prepare").result()["uri"]
    assert [[dataset["uri"] for dataset in report["datasets"]] for report in reports] == [[shards]] * 4


def test_sweeps_are_compared_and_a_trial_says_what_lies_behind_it(ui, page, sweeps):
    (_, first), (again, second) = sweeps
    errors = errors_of(second + first)
    view = open_comparison(ui, page, "sweep")

    expect(view.locator(".trainings th")).to_have_text(
        ["Run", "valid_error last", "learning_rate", "loss last", "loss lowest", "Time", "Dataset"]
    )
    expect(column(view, "learning_rate")).to_have_text(["0.03", "1e-05", "0.01", "0.0003"])
    marks = ["Best", "", "Best of 3", ""] if errors[0] < errors[2] else ["", "", "Best", ""]
    expect(column(view, "valid_error last")).to_have_text(
        [f"{error:.4g}{mark}" for error, mark in zip(errors, marks, strict=True)]
    )
    expect(column(view, "Time")).to_have_text([re.compile(r"\d s$")] * 4)
    expect(column(view, "Dataset")).to_have_text([re.compile(r"^\w{6} 26,398 rows$")] * 4)
    loss = view.get_by_role("img", name="The curves of loss")
    expect(hover(loss, 0.5).locator(".swatch")).to_have_count(4)
    look(page, "compare-sweep")

    view.get_by_role("checkbox", name="1e-05").uncheck()
    expect(view.locator("figure", has=loss).locator(".ends .swatch")).to_have_count(3)
    expect(hover(loss, 0.4)).not_to_contain_text("1e-05")
    sort_by(view, "learning_rate")
    expect(column(view, "learning_rate")).to_have_text(["1e-05", "0.0003", "0.01", "0.03"])
    sort_by(view, "learning_rate")
    expect(column(view, "learning_rate")).to_have_text(["0.03", "0.01", "0.0003", "1e-05"])

    column(view, "Run").get_by_role("link").first.click()
    expect(page).to_have_url(f"{ui.url}/dags/sweep/runs/{again.run_id}/tasks/train/mapped/0/plugin/torch")
    expect(view.locator(".legend.runs label")).to_have_text(
        re.compile(
            r"^\d+ \w+.* \d\d:\d\d\S* · best of 3 trials, by lowest valid_error · "
            rf"learning_rate 0.01 \(here 0.03\) · last valid_error {errors[2]:.4g} \(here {errors[0]:.4g}\)$"
        )
    )
    # A metric with one point, at the last step, is at the right edge.
    one_point = view.get_by_role("img", name="The curve of valid_error, up to step 186")
    expect(hover(one_point, 0.9)).to_contain_text(f"{errors[2]:.6g}")
    assert 0.95 < place_of_last_mark(one_point) < 1.05
    look(page, "compare-trial")
    page.go_back()
    expect(view.locator(".trainings")).to_be_visible()


def place_of_last_mark(plot):
    """Of the rightmost pixel in the run's own colour, as a share of the axis."""
    return plot.evaluate("""(plot) => {
      const canvas = plot.querySelector("canvas"), area = plot.querySelector(".u-over");
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      let last = 0;
      for (let at = 0; at < data.length; at += 4) {
        const isBlue = data[at + 3] > 200 && data[at + 2] - data[at] > 120;
        if (isBlue) last = Math.max(last, (at / 4) % canvas.width);
      }
      return (last / devicePixelRatio - area.offsetLeft) / area.offsetWidth;
    }""")


def test_a_week_shows_its_trend_and_which_model_is_current(ui, page, week):
    view = open_comparison(ui, page, "retrain")
    days = [12, 11, 10, 9, 8, 7]  # the 13th stopped before its training

    expect(column(view, "Run")).to_have_text([f"{day} Jan 2013" for day in days])
    expect(column(view, "Published")).to_have_text(
        ["Current", "Earlier", "Earlier", "Rejected", "Earlier", "Earlier"]
    )
    expect(column(view, "Started from")).to_have_text([*(f"{d} Jan 2013" for d in (11, 10, 8, 8, 7)), ""])
    scores = [week[day]["publish"].xcom("contest")["score"] for day in days]
    expect(column(view, "minutes_off (contest)")).to_contain_text([f"{one:.4g}" for one in scores])
    expect(view.locator(".controls")).to_contain_text("as in the contest for publishing")
    expect(view.get_by_role("img", name="The curves of").first).to_be_visible()  # they narrow the trend
    trend = view.get_by_role("img", name="minutes_off (contest) over the scheduled runs: 6 points")
    expect(hover(trend, 0.4)).to_have_text(f"{scores[3]:.6g}9 Jan 2013")
    look(page, "compare-week")

    column(view, "Run").get_by_role("link", name="10 Jan").click()
    run_id = week[10]["train"].run_id
    expect(page).to_have_url(f"{ui.url}/dags/retrain/runs/{run_id}/tasks/train/plugin/torch")
    expect(view.locator(".legend.runs label")).to_have_text(
        [
            f"9 Jan 2013 · other data · minutes_off (contest) {scores[3]:.4g} (here {scores[2]:.4g})",
            re.compile("^8 Jan 2013 · other data · this run's parent · minutes_off"),
            re.compile("^7 Jan 2013 · other data · other parent model · minutes_off"),
        ]
    )
    look(page, "compare-earlier-days")


@pytest.fixture(scope="module")
def stored(ui):
    """Six days of `train`, in every state; two of `trials`; and a report of a release without summaries."""
    dag = StoredDag(ui, "stored")

    def trained(name, values, rate, **more):
        return training(name, {HOSTILE: values}, {HOSTILE: rate, "same": "1"}, **more)

    for day in range(1, 7):
        dag.add_run(day, "manual" if day == 3 else "scheduled")
    dag.store(1, "prepare", sample("dataset"))
    dag.store(1, "other", sample("training"))
    dag.store(2, "other", sample("training"))
    dag.store(3, "other", sample("training") | {"fit": 2})
    dag.store(4, "other", sample("training") | {"version": 99})
    for day, values in {1: [1, 9, 5], 2: [1, 2, 7], 3: [1, 2, 3]}.items():
        dag.store(day, "train", trained(f"day{day}", values, HOSTILE if day == 3 else str(5 * day)))
        dag.store(day, "publish", contest(f"day{day}", HOSTILE, "max", 0, HOSTILE if day == 3 else None))
    # The later event is a backfill's, so it is not the current one.
    dag.publish("stored-model", "day2", 2)
    dag.publish("stored-model", "day1", 1)
    dag.store(4, "train", trained("day4", [1, 99], "20", state="failed"))
    dag.set_state(4, "train", "failed")
    dag.store(5, "train", trained("day5", [1, None], "25", state="running"))  # and then marked as success
    dag.store(6, "train", trained("day6", [1], "30", state="running") | {"is_deferred": True})
    dag.defer(6, "train", trained("day6", [1, 2, 3, 4], "30", state="running"))
    for day, rates in {1: "123", 2: "321"}.items():
        for index, rate in enumerate(rates):
            report = training(f"trial{day}{rate}", {"skill": [0, int(rate) + day / 10]}, {"rate": rate})
            dag.store(day, "trials", report, index)
    return dag


def test_every_kind_of_row_and_hostile_names(ui, page, stored):
    view = open_comparison(ui, page, "stored")
    expect(view.locator(".trainings tbody tr")).to_have_count(15)
    expect(view.locator("#notices")).to_contain_text("Reports that cannot be read are left out: 1.")
    expect(view.locator(".trainings th", has_text="same")).to_have_count(0)
    look(page, "compare-stored")

    view.get_by_label("Task", exact=True).select_option("train")
    expect(column(view, "State")).to_have_text(["Running", "Stopped", "Failed", "Done", "Done", "Done"])
    # Only its contest says that higher is better, and the failed run's 99 does not count.
    expect(column(view, f"{HOSTILE} last")).to_have_text(["4", "not finite", "99", "3", "7Best", "5"])
    expect(column(view, f"{HOSTILE} highest")).to_have_text(["4", "1", "99", "3", "7", "9"])
    expect(column(view, "Published")).to_have_text(["", "", "", "Rejected", "Current", "Earlier"])
    expect(view.get_by_text("Rejected")).to_have_attribute("title", HOSTILE)
    expect(view.locator(".trend")).to_contain_text("Without 1 run started by hand")
    expect(view.get_by_role("img", name=f"The curves of {HOSTILE}, up to step 4")).to_be_visible()
    sort_by(view, HOSTILE)
    expect(column(view, HOSTILE)).to_have_text(["5", "10", "20", "25", "30", HOSTILE])
    sort_by(view, f"{HOSTILE} last")
    expect(column(view, HOSTILE)).to_have_text(["20", "10", "5", "30", HOSTILE, "25"])
    look(page, "compare-states")

    view.get_by_label("Task", exact=True).select_option("other")
    expect(column(view, f"{HOSTILE} last")).to_have_text(["0.005"] * 3)
    expect(column(view, f"{HOSTILE} highest")).to_have_text(["9"] * 3)


def test_a_guessed_direction_is_shown_and_a_choice_holds_in_the_trials_tabs(ui, page, stored):
    view = open_comparison(ui, page, "stored")
    view.get_by_label("Task", exact=True).select_option("trials")
    expect(view.locator(".controls")).to_contain_text("a guess")
    expect(column(view, "skill last")).to_have_text(["3.2", "2.2", "1.2Best of 3", "1.1Best", "2.1", "3.1"])

    view.get_by_label("Which is better").select_option("Higher is better")
    expect(column(view, "skill last")).to_have_text(["3.2Best", "2.2", "1.2", "1.1", "2.1", "3.1Best of 3"])

    # The same trial had another map index the day before.
    tab = ui.open_tab(page, "stored", "day2", "trials", 2)
    expect(tab.locator(".legend.runs label")).to_have_text(
        [
            "This sweep · best other trial, by highest skill · rate 3 (here 1) · last skill 3.2 (here 1.2)",
            "1 Mar 2020 · the same trial · same settings and data · last skill 1.1 (here 1.2)",
        ]
    )
    page.evaluate("localStorage.removeItem('airflow-torch/stored')")


def test_stored_samples_open_and_an_earlier_run_is_laid_over_the_curve(ui, page, stored):
    expect(ui.open_tab(page, "stored", "day1", "prepare").get_by_text("104 values")).to_be_visible()
    tab = ui.open_tab(page, "stored", "day2", "other")
    overlay = tab.get_by_role("checkbox", name="1 Mar 2020")
    expect(overlay).to_be_checked()
    expect(tab.locator(".legend.runs")).to_contain_text(f"settings not recorded · last {HOSTILE} 0.005")
    expect(hover(tab.locator(".plot"), 0.5).locator(".swatch")).to_have_count(2)
    look(page, "compare-earlier-sample")
    overlay.uncheck()
    expect(hover(tab.locator(".plot"), 0.4).locator(".swatch")).to_have_count(1)

    # A script's second training has steps of its own, which an earlier run's first does not share.
    with page.expect_response("**/trainings?*"):
        tab = ui.open_tab(page, "stored", "day3", "other")
    expect(tab.get_by_text("No. 2")).to_be_visible()
    expect(hover(tab.locator(".plot"), 0.5).locator(".swatch")).to_have_count(1)


def test_a_lost_request_is_made_again_and_a_lost_script_leaves_no_blank_frame(ui, page, stored):
    page.route("**/trainings?*", lambda route: route.abort(), times=1)
    tab = ui.open_tab(page, "stored", "day2", "other")
    expect(tab.get_by_role("checkbox", name="1 Mar 2020")).to_be_checked()

    page.route("**/compare.js", lambda route: route.abort(), times=1)
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/compare.js")):
        view = open_comparison(ui, page, "stored")
    expect(view.locator("main")).to_have_text("Loading. If this stays, reload the page.")
    page.reload()
    expect(view.locator(".trainings")).to_be_visible()
    assert "Loading" not in view.locator("main").inner_text()


def test_a_long_list_is_cut_between_runs_and_says_so(ui, page, stored):
    cut = listed(ui, "admin", "stored", task_id="trials", limit=5).json()
    assert ([one["run_id"] for one in cut["trainings"]], cut["is_cut"]) == (["day2"] * 3, True)
    assert not listed(ui, "admin", "stored", task_id="trials", limit=6).json()["is_cut"]
    assert listed(ui, "admin", "stored", limit=501).status_code == 422

    page.route("**/trainings?", lambda route: route.continue_(url=f"{route.request.url}limit=2"))
    view = open_comparison(ui, page, "stored")
    expect(view.get_by_text("Only the latest 2 trainings are compared")).to_be_visible()


def test_a_task_that_has_just_woken_keeps_the_report_of_its_trigger(ui, page, stored):
    stored.set_state(6, "train", "running")

    assert listed(ui, "admin", "stored").json()["trainings"][0]["report"]["metrics"][0]["last"] == 4
    tab = ui.open_tab(page, "stored", "day6", "train")
    expect(tab.get_by_role("img", name=f"The curve of {HOSTILE}, up to step 4")).to_be_visible()
    stored.set_state(6, "train", "scheduled")


def test_which_way_is_better_by_name(browser):
    ways = {
        ("min", "name"): ["val_loss", "eval/loss", "top1_error", "RMSE", "f1_loss", "perplexity"],
        ("max", "name"): ["valid_auc", "eval/accuracy", "acc@1", "mAP", "F1Score", "rougeL"],
        ("min", "guess"): ["minutes_off", "accumulated", "lr", "constructor"],
    }
    page = drawn(browser, "training.js", "TrainingView", sample("training"), "failed", [])
    ask = "async (name) => Object.values(new (await import('./ranking.js')).Ranking([], []).direction(name))"

    for way, names in ways.items():
        assert [tuple(page.evaluate(ask, name)) for name in names] == [way] * len(names)
    page.close()


def test_a_dag_without_trainings(ui, page):
    expect(open_comparison(ui, page, "flights_arrive").locator("h2")).to_have_text("No trainings to compare")
    look(page, "compare-none")


def test_a_user_without_rights_is_given_no_list(ui, failed_run):
    """test_access.py looks at the page."""
    statuses = [listed(ui, user, "failing").status_code for user in ("admin", None, "outsider")]
    assert statuses == [200, 401, 403]
    assert listed(ui, "outsider", "~").status_code == 400
    assert listed(ui, "outsider", "publishing", dag_id="failing").json()["trainings"] == []
    for path in ("docs", "openapi.json"):
        assert ui.client(None).get(f"{ui.url}/airflow-torch/api/{path}").status_code == 404


def test_xcoms_and_events_are_only_for_those_who_may_read_them(ui, stored):
    """The last test of `stored`, since another DAG takes over its asset."""
    stored.publish("stored-model", "secret", 9, sender="failing")
    admin, outsider, clerk = (listed(ui, user, "stored").json() for user in ("admin", "outsider", "clerk"))

    def current(reply):
        return [event["model"] for event in reply["publications"] if event["is_current"]]

    assert (current(admin), current(outsider)) == ([model_of("secret")], [model_of("day2")])
    assert "secret" not in json.dumps(outsider)
    assert clerk["publications"] is None
    running = [reply["trainings"][0] for reply in (admin, clerk)]
    assert [(one["is_deferred"], one["report"]["metrics"][0]["last"]) for one in running] == [
        (True, 4),
        (False, 1),
    ]
