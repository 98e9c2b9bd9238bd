"""Which model an Asset stands for."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk import Asset
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import PredictOperator
from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location
from airflow_torch.workspace import claims
from airflow_torch.workspace.pins import Pin
from tests.cleanup.workspaces import EVERYTHING, FunctionTask, Workspace
from tests.support.assets import FakeAsset, day

MODEL = Asset("model")


@pytest.fixture
def asset(monkeypatch):
    return FakeAsset(monkeypatch)


@pytest.fixture
def ask(asset, tmp_path):
    def ask(date, run_type="scheduled"):
        task = FunctionTask(task_id="ask", workspace=tmp_path, work=lambda task: task._last_published(MODEL))
        return asset.run(task, date, run_type).get("model_uri")

    return ask


@pytest.fixture
def train(asset, tmp_path):
    def train(date, run_type="scheduled", uri=None):
        result = {"model_uri": uri or f"of day {date}"}
        asset.run(
            FunctionTask(task_id="t", workspace=tmp_path, work=lambda _: result, outlets=[MODEL]),
            date,
            run_type,
        )

    return train


def test_a_dag_run_keeps_its_first_answer_even_if_that_was_none(ask, train):
    assert ask(5) is None
    train(1)
    assert (ask(5), ask(6)) == (None, "of day 1")
    train(2)
    assert (ask(5), ask(6), ask(7)) == (None, "of day 1", "of day 2")


@pytest.mark.parametrize("run_type", ["backfill", "manual"])
def test_a_run_of_the_past_gets_no_model_from_its_future(ask, train, run_type):
    for date in (3, 5, 9):
        train(date)

    assert [ask(date, run_type) for date in (2, 4, 5, 8)] == [None, "of day 3", "of day 5", "of day 5"]


def test_a_long_backfill_does_not_hide_the_latest_model(asset, ask, train):
    train(200)
    for date in range(1, 150):
        asset.send({"model_uri": f"of day {date}", "as_of": day(date).isoformat()})
    asset.send({"note": "made by hand"})

    assert (ask(201), ask(20)) == ("of day 200", "of day 20")


def test_an_event_without_a_date_counts_from_when_it_was_sent(asset, ask):
    asset.send({"model_uri": "undated", "as_of": "some day"})

    assert (ask(1), ask(100_000)) == (None, "undated")


def test_tasks_that_ask_at_once_get_one_model(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_PAUSE_SECONDS", 0.01)
    versions = itertools.count()

    def choose():
        time.sleep(0.05)
        return {"model_uri": next(versions)}

    def ask(index):
        me = claims.Claimant("dag", "run", "train", index, 1, True)
        pin = Pin(Location(str(tmp_path)), ["model"], ["run"])
        return pin.read_or_choose(choose, me, lambda _: True, lambda: None, keeps_none=True)

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == [{"model_uri": 0}] * 16
    assert len([file for file in tmp_path.rglob("*") if file.is_file()]) == 1


def test_cleanup_leaves_a_dag_run_its_model(asset, train, tmp_path):
    workspace = Workspace(tmp_path, tmp_path)
    model = workspace.train("earlier") / "try-1/output/model.safetensors"
    train(1, uri=str(model))
    asset.run(
        FunctionTask(task_id="ask", workspace=tmp_path, work=lambda t: t._last_published(MODEL) and {}), 2
    )

    workspace.running.add("scheduled-2")
    workspace.clean(**EVERYTHING)
    assert model.exists()
    workspace.running.clear()
    workspace.clean(**EVERYTHING)
    assert not model.exists()


def test_predict_needs_a_model_and_gets_one_when_it_is_cleared(asset, train, tmp_path):
    (source := tmp_path / "rows.csv").write_text("x\n1\n")
    task = PredictOperator(
        task_id="predict", workspace=tmp_path / "workspace", model=MODEL, build=lambda _: None, source=source
    )
    with pytest.raises(AirflowFailException, match="'model' has no model for this DAG run"):
        asset.run(task, 2)

    (model := tmp_path / "model.safetensors").touch()
    train(1, uri=str(model))
    assert task._scoring_config(1, remote=False).model.uri == str(model)


def test_a_pin_of_version_1_is_read_and_a_later_one_refused(tmp_path):
    (file := tmp_path / "pins/78e3f0970594280216cef2d3ba20b987.json").parent.mkdir()
    pin = Pin(Location(str(tmp_path)), ["model"], ["run"])

    def read(version):
        file.write_text(json.dumps({"version": version, "result": {"model_uri": "/model.safetensors"}}))
        return pin.read_or_choose(None, None, None, None, keeps_none=True)

    assert read(1) == {"model_uri": "/model.safetensors"}
    with pytest.raises(ConfigurationError, match="version"):
        read(2)
