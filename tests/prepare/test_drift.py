import json
import shutil

import numpy as np
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import open_dataset
from airflow_torch.errors import DataError
from airflow_torch.features import Categorical, Column, Numeric
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.saving import ModelWriter
from airflow_torch.storage.location import Location
from tests.support.prepare import land, run_prepare

ROWS = 1000
FEATURES = {
    "x": Numeric(["distance", "time"]),
    "c": Categorical(["carrier", "day", "user"]),
    "y": Column("fare"),
}


@pytest.fixture
def arrive(lake):
    """Lands a day. `time`, `day` and `user` are new every day, which is no fault."""

    def run(day, rows=ROWS, **changes):
        random = np.random.default_rng(day)
        columns = {
            "distance": random.normal(1000, 700, rows),
            "time": np.full(rows, np.datetime64("2013-01-01T00:00:00")) + day**2 * 86_400,
            "carrier": random.choice(list("abcd"), rows),
            "day": [day] * rows,
            "user": np.arange(rows) + day * ROWS,
            "fare": random.normal(100, 10, rows),
        }
        land(lake, day, **columns | {name: change(columns[name]) for name, change in changes.items()})

    return run


@pytest.fixture
def prepare(workspace, lake):
    return lambda model, **more: run_prepare(workspace, lake, features=FEATURES, fitted_from=model, **more)


@pytest.fixture
def model(arrive, prepare):
    for day in range(5):
        arrive(day)
    return prepare(None)


def in_kilometres(miles):
    return miles * 1.609


def test_an_ordinary_day_passes_and_has_its_figures(model, arrive, prepare):
    assert model["drift"] is None
    arrive(9, 500, carrier=lambda old: ["new"] * 50 + [None] * 25 + list(old[75:]), fare=lambda old: old - 20)
    drift = json.loads(json.dumps(prepare(model)["drift"], allow_nan=False))

    assert (drift["rows"], drift["rows_ratio"], drift["fitted_rows"]) == (500, 0.5, 5 * ROWS)
    shares = {"nulls": 0.05, "fitted_nulls": 0, "unseen": 50 / 475, "fitted_unseen": 0}
    assert drift["columns"]["carrier"] == pytest.approx(shares, abs=1e-12)  # only the tab rounds
    shifts = [drift["columns"][name]["shift"] for name in ("distance", "fare")]
    assert shifts == pytest.approx([0, -2], abs=0.15)
    assert (drift["columns"]["time"]["shift"] > 10, drift["columns"]["user"]["unseen"]) == (True, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"distance": in_kilometres},
            r"'distance', in 1,000 new rows, has shifted by 0\.\d+ .*'shift' is 0.5",
        ),
        ({"fare": lambda old: old * 100}, r"'fare'.*from a mean of 99.*'shift' is 3\."),
        ({"fare": lambda old: np.where(np.arange(ROWS) < 300, np.nan, old)}, r"'fare'.*30.0% nulls"),
        ({"carrier": np.char.upper}, r"'carrier'.*100.0% unseen values, against 0.0%"),
    ],
)
def test_the_defaults_stop_a_bad_day_among_good_new_ones(model, arrive, prepare, changes, message):
    for day in range(5, 9):
        arrive(day, **changes if day == 6 else {})
    with pytest.raises(DataError, match=f"{message}.*max_drift"):
        prepare(model)


def test_a_counter_passes_even_before_there_are_parts_to_show_it(workspace, lake):
    features, model = {"x": Numeric("second"), "id": Column("id")}, None
    for day in range(4):
        land(lake, day, second=np.arange(ROWS) + day * ROWS, id=np.arange(ROWS) + day * 10**6)
        model = run_prepare(workspace, lake, features=features, fitted_from=model)
    assert model["drift"]["columns"]["second"]["shift"] > 2


def test_another_corpus_takes_the_ids_and_has_only_the_limits_that_it_names(model, arrive, prepare, lake):
    for file in lake.iterdir():
        file.unlink()
    arrive(5, carrier=np.char.upper)
    assert prepare(model)["drift"]["columns"]["carrier"]["unseen"] == 1
    with pytest.raises(DataError, match="'carrier'"):
        prepare(model, max_drift={"columns": {"carrier": {"unseen": 0.5}}})


def test_limits_are_set_for_all_columns_or_for_one(model, arrive, prepare):
    arrive(5, 400, distance=in_kilometres)
    free = {"distance": {"shift": "2"}, "time": False}
    assert prepare(model, max_drift={"shift": 0.5, "rows": 3, "columns": free})["rows_built"] == 400
    for limits, message in [({"rows": 2}, "400 rows, where 1,000 are usual"), ({"unseen": 0.9}, "'user'")]:
        with pytest.raises(DataError, match=message):
            prepare(model, max_drift={**limits, "columns": free})


def test_a_bad_day_is_stopped_until_it_is_gone_or_a_model_has_accepted_it(model, arrive, prepare, lake):
    def assert_stopped():
        with pytest.raises(DataError, match="'distance'"):
            prepare(model)

    arrive(5, distance=in_kilometres)
    assert_stopped()
    assert_stopped()  # with its part stored
    arrive(6)
    assert_stopped()
    accepted = prepare(model, max_drift="False")
    assert (accepted["rows_built"], accepted["drift"]["columns"]["distance"]["shift"] > 0.5) == (0, True)
    assert_stopped()  # with the whole dataset stored
    arrive(7, distance=in_kilometres)
    assert prepare(accepted, max_drift={"columns": {"distance": {"shift": 0.5}}})["drift"]["rows"] == ROWS
    for day in (5, 7):
        (lake / f"day-{day:03}.parquet").unlink()
    assert prepare(model)["drift"]["rows"] == ROWS


def test_a_merge_does_not_hide_a_day_that_was_stopped(model, arrive, prepare, monkeypatch):
    arrive(5, distance=in_kilometres)
    with pytest.raises(DataError):
        prepare(model)
    monkeypatch.setattr("airflow_torch.prepare.units.group_units", lambda s: [[*s][:1], [*s][1:]])
    with pytest.raises(DataError, match="'distance', in 1,000 new rows"):
        prepare(model)
    arrive(5)
    assert prepare(model)["rows"] == {"train": 6 * ROWS}


def test_a_model_carries_the_profile_outside_its_digest(model, arrive, prepare, tmp_path, caplog):
    import torch

    inputs = ModelInputs.from_manifest(open_dataset(model).manifest)
    new = ModelWriter({"w": torch.zeros(1)}).write(Location.parse(tmp_path / "new"), inputs)
    shutil.copytree(tmp_path / "new", tmp_path / "old")
    document = json.loads((file := tmp_path / "old/features.json").read_text())
    del document["profile"]
    file.write_text(json.dumps(document))
    arrive(5, distance=in_kilometres)

    assert prepare(tmp_path / "old/model.safetensors")["drift"] is None
    assert "no statistics of its rows, so drift is not checked" in caplog.text
    with pytest.raises(DataError, match="'distance'"):
        prepare(new.uri)
    assert prepare(new.uri, max_drift=False)["reused"]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (0.5, "must be a dict of limits"),
        ({"shfit": 1}, "Did you mean 'shift'"),
        ({"nulls": 10}, r"max_drift\['nulls'\] must be at most 1"),
        ({"rows": 0.5}, "at least 1"),
        ({"columns": {"distanse": False}}, "Did you mean 'distance'"),
        ({"columns": {"fare": {"rows": 2}}}, "has no limit 'rows'"),
    ],
)
def test_wrong_limits_are_refused_before_there_is_a_model(arrive, prepare, limits, message):
    arrive(0)
    with pytest.raises(AirflowFailException, match=message):
        prepare(None, max_drift=limits)
