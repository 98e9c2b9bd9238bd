"""What the comparison calls best, current and different. These need no running Airflow."""

from contextlib import closing

from airflow.models.asset import AssetEvent, AssetModel
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from airflow_torch.reports.comparison import contest_row, training_row
from airflow_torch.ui.trainings import _publications
from tests.support.browser import drawn
from tests.ui.stored import contest, date_of, model_of, training


def row(day, metrics, *, index=-1, settings=None, state="success", data="5ca1ab1e"):
    """As the route lists it."""
    report = training_row(training(f"day{day}", metrics, settings or {}, state=state))
    report["datasets"][0]["fingerprint"] = data
    return {
        "run_id": f"day{day}",
        "task_id": "train",
        "map_index": index,
        "date": date_of(day).isoformat(),
        "instance": {"state": state, "try_number": 1},
        "report": report | {"has_curves": False},  # which would be fetched
    }


def compared(browser, trainings, contests=(), publications=()):
    listed = {"trainings": trainings, "contests": list(contests), "publications": list(publications)}
    return closing(drawn(browser, "compare.js", "CompareView", listed))


def test_a_model_is_not_published_by_the_event_of_its_predictions():
    extras = {
        "model": {"uri": "/runs/a", "output_uri": "/runs/a/output", "model_uri": model_of("a")},
        "folder": {"uri": "/runs/b", "output_uri": "/runs/b/output", "model_uri": None},
        "by-hand": {"model_uri": model_of("c")},
        "predictions": {"uri": "/datasets/d/train", "fingerprint": "d", "model_uri": model_of("rejected")},
    }
    with Session(database := create_engine("sqlite://")) as session:
        for table in (AssetModel, AssetEvent):
            table.__table__.create(database)
        for number, (name, extra) in enumerate(extras.items()):
            session.execute(AssetModel.__table__.insert().values(id=number, name=name, uri=name))
            event = {"asset_id": number, "extra": extra, "source_dag_id": "daily"}
            session.execute(AssetEvent.__table__.insert().values(event))

        found = _publications(session, "daily", lambda _: True)

    assert {one["asset"] for one in found} == {"model", "folder", "by-hand"}


def test_a_model_that_lost_is_rejected_though_its_training_sent_it_to_an_asset(browser):
    # Day 1 lost only against itself, when its contest was run again.
    lost = [
        contest_row(contest(f"day{day}", "auc", "max", 0.5, "worse") | {"asset": "best"}) for day in (2, 1)
    ]
    sent = [
        {"asset": asset, "model": model_of(name), "is_current": True}
        for asset, name in (("candidates", "day2"), ("best", "day1"))
    ]

    with compared(browser, [row(2, {"auc": [0.4]}), row(1, {"auc": [0.5]})], lost, sent) as page:
        assert page.locator(".badge:not(.best)").all_text_contents() == ["Rejected", "Current"]


def test_a_trial_is_the_best_only_of_those_that_have_finished(browser):
    states = {3: ["success", "running", "running"], 2: ["success", "success", "failed"], 1: ["success"]}
    trials = [
        row(day, {"loss": [day + index]}, index=index, state=state)
        for day, own in states.items()
        for index, state in enumerate(own)
    ]

    with compared(browser, trials) as page:
        assert page.locator(".badge.sweep, .badge.best").all_text_contents() == ["Best of 2", "Best"]
        assert "different data" not in page.inner_text("main")


def test_the_best_of_trainings_on_different_data_comes_with_a_note(browser):
    with compared(browser, [row(day, {"loss": [day]}, data=f"data{day}") for day in (2, 1)]) as page:
        assert "These trainings had different data" in page.inner_text("main")


def test_a_strategy_that_is_not_known_yet_is_no_difference(browser):
    starting = row(3, {}, settings={"lr": "1"}, state="running")
    ddp, fsdp = (
        row(day, {}, settings={"lr": "1", "torchrun.strategy": name})
        for day, name in ((2, "ddp"), (1, "fsdp"))
    )

    for trainings, columns in (([starting, ddp], 0), ([starting, ddp, fsdp], 1)):
        with compared(browser, trainings) as page:
            assert page.locator("th", has_text="strategy").count() == columns
