"""`load_predictor` on raw rows."""

import base64
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from airflow_torch import features, load_predictor, training
from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.datasets.writer import write_shard
from airflow_torch.errors import ConfigurationError, DataError, UserCodeError
from airflow_torch.inference.raw_values import to_column
from airflow_torch.packaging.stored_function import StoredFunction
from airflow_torch.storage.location import Location
from tests.inference.test_scoring import assert_same
from tests.support.datasets import write_dataset
from tests.support.predict import NEW, FareNet, fare_model, predict, saved
from tests.support.prepare import run_prepare
from tests.support.text import save_tokenizer


def picture(colour):
    Image.new("RGB", (9, 7), colour).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


TYPED = pa.table(
    {
        "day": [date(2024, 5, 1), date(2024, 5, 3), None],
        "at": pa.array([datetime(2024, 5, 1, 9, 30, tzinfo=UTC), None, datetime(1969, 1, 1, tzinfo=UTC)]),
        "clock": [time_of_day(9, 30), time_of_day(0, 0, 1), None],
        "wait": [timedelta(days=1, minutes=5), None, timedelta(seconds=1.5)],
        "price": [Decimal("1.10"), Decimal("2.00"), None],
        "km": pa.array([1.0, None, 2.5], pa.float32()),
        "seats": pa.array([1, 2, None], pa.int16()),
        "paid": [True, False, None],
        "place": [{"zip": "007"}, {"zip": None}, None],
        "point": [[1.0, 2.0], [3.0, 4.0], None],
        "photo": list(map(picture, ("red", "green", "blue"))),
        "kind": ["cab", "van", "cab"],
    }
)
PHOTOS = [base64.b64encode(content).decode() for content in TYPED["photo"].to_pylist()]
AS_JSON = [
    {"day": "2024-05-01", "at": "2024-05-01T11:30:00+02:00", "clock": "09:30", "wait": "P1DT5M", "price": 1.1}
    | {"km": 1, "seats": 1.0, "paid": True, "place": {"zip": "007"}, "point": [1, 2.0], "photo": PHOTOS[0]},
    {
        "day": "2024-05-03T00:00:00Z",
        "at": None,
        "clock": "00:00:01",
        "price": "2",
        "seats": "2",
        "paid": "false",
    }
    | {"km": "NA", "place": {}, "point": [3, 4], "photo": f"data:image/png;base64,{PHOTOS[1]}", "id": [1]},
    {"at": "1969-01-01 00:00", "wait": "PT1.5S", "km": 2.5, "photo": picture("blue"), "kind": 7},
]
FEATURES = {
    "x": features.Numeric(["day", "at", "clock", "wait", "price", "km", "seats", "paid", "point"]),
    "c": features.Categorical(["day", "at", "price", "seats", "paid", "place.zip"]),
    "pixels": features.Image("photo", size=4),
    "kind": features.Label("kind"),
}


def checking_types(rows):
    """Like many a transform, it counts on its columns' types, and is ready for no label but not for nulls."""
    assert (
        rows.drop_columns(list({"kind"} & set(rows.schema.names))).schema.types[:5] == TYPED.schema.types[:5]
    )
    assert pc.min(rows["km"]).as_py() != -1, "a negative distance"
    columns = {name: rows[name] for name in rows.schema.names}
    return columns | (
        {"kind": [one.lower() for one in rows["kind"].to_pylist()]} if "kind" in columns else {}
    )


def typed_model(folder, **arguments):
    """The predictor, and the loader's batch without its label."""
    rows = write_dataset(folder, {"train": TYPED}, kind="parquet").uri
    dataset = run_prepare(folder, rows, features=FEATURES, **arguments)
    [batch] = training.Loader(dataset, batch_size=3, shuffle=False)
    del batch["kind"]
    uri = saved(nn.Linear(10, 1), dataset, folder)
    return load_predictor(uri, build=lambda _: nn.Linear(10, 1), predict=first, **arguments), batch


def first(model, batch):
    return model(batch["x"])[:, 0]


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    return typed_model(tmp_path_factory.mktemp("typed"))


@pytest.fixture(scope="module")
def fares(tmp_path_factory):
    result, model, batch = fare_model(tmp_path_factory.mktemp("fares"))
    with torch.no_grad():
        wanted = model(*(batch[name] for name in ("x", "zones", "words", "words_lengths", "stops")))
    return result, wanted.tolist()


def predicted(predictor, rows):
    return pytest.approx(predictor.predict(rows)["prediction"].to_pylist(), abs=1e-6)


def test_dicts_a_frame_and_a_table_give_the_models_own_output(fares):
    predictor = load_predictor(fares[0], build=FareNet, batch_size=40)
    sparse = [{key: value for key, value in row.items() if value is not None} for row in NEW.to_pylist()]
    frame = NEW.to_pandas()

    for rows in (
        json.loads(json.dumps(sparse)),
        NEW,
        frame,
        frame.to_dict("records"),
        pd.DataFrame(sparse, dtype=object),
    ):
        assert predicted(predictor, rows) == fares[1]
    assert [predictor.predict([row])["prediction"][0].as_py() for row in sparse] == predicted(predictor, NEW)
    assert predictor.predict([]).num_rows == predictor.predict(NEW[:0]).num_rows == 0
    assert (predictor.model.training, predictor.features["x"].width) == (False, 2)


def test_every_type_as_json_spells_it_gives_the_loaders_batch(typed):
    predictor, wanted = typed
    rows = [*AS_JSON[:2], AS_JSON[2] | {"kind": None}]
    texts = TYPED.drop_columns("kind").set_column(0, "day", TYPED["day"].cast(pa.string()))

    for given_rows in (rows, AS_JSON, pd.DataFrame(rows, dtype=object), texts, texts.to_pandas()):
        assert_same(predictor.encode(given_rows), wanted)
    for number, row in enumerate(AS_JSON):
        assert_same(predictor.encode([row]), {name: one[number : number + 1] for name, one in wanted.items()})


def test_a_transform_gets_the_types_that_it_had_in_training(tmp_path):
    predictor, wanted = typed_model(tmp_path, transform=checking_types)
    rows = [*AS_JSON[:2], AS_JSON[2] | {"kind": None}]

    assert_same(predictor.encode(rows), wanted)
    with pytest.raises(UserCodeError, match=r"Row 3 cannot be scored.*a negative distance"):
        predictor.predict([*rows, rows[0] | {"km": -1}, *rows])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"km": "far"}, "'km' needs a number, and found 'far'"),
        ({"km": True}, "'km' needs a number"),
        ({"km": [1]}, "'km' needs a number"),
        ({"km": 1e300}, "'km'.*too large for float32"),
        ({"seats": 10**30}, "'seats' cannot hold"),
        ({"paid": 2}, "'paid' needs true or false"),
        ({"day": "01/05/2024"}, "'day' needs a date"),
        ({"day": "2024-05-01T09:00"}, "'day' needs a date"),
        ({"at": 1714555800}, "'at' needs a time"),
        ({"wait": 5}, "'wait' needs a duration"),
        ({"place": "007"}, "'place' needs an object"),
        ({"photo": "/photos/1.jpg"}, "'photo' needs a file's bytes"),
        ({"photo": b"no picture"}, "column 'photo'"),
        ({"photo": None}, "column 'photo'"),
    ],
)
def test_a_wrong_value_is_named_by_row_and_column(typed, change, message):
    with pytest.raises(DataError, match=f"Row 4 cannot be scored.*{message}"):
        typed[0].predict([*AS_JSON, AS_JSON[0], AS_JSON[0] | change, *AS_JSON])


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ({"km": 1}, ConfigurationError, "Put a single row in a list"),
        ([{"stops": 1}, 5], DataError, "Row 1 .* must be a dict"),
        ([{"stops": 1, "seats": 1}, {"stops": 1, "Seat": 1}], DataError, "Row 1 .*'seats', and has 'Seat'"),
        ([{"rows": []}], DataError, "none of the model's columns"),
        ([{"km": 1}], ConfigurationError, "asked for 'stops'"),
        ([{"stops": 1}] * 5 + [{}], DataError, "Row 5 .*column 'stops'.*holds a null"),
        ([{"stops": 1}] * 5 + [{"stops": 1.5}], DataError, "Row 5 .*column 'stops'.*does not fit int64"),
        (NEW.drop_columns("km"), ConfigurationError, "needs the column 'km'"),
    ],
)
def test_wrong_rows(fares, rows, error, message):
    with pytest.raises(error, match=message):
        load_predictor(fares[0], build=FareNet, batch_size=2).predict(rows)


def test_narrow_rows_are_encoded_together_and_reach_the_model_in_batches(tmp_path):
    table = pa.table({"km": range(10)})
    rows = write_dataset(tmp_path, {"train": table}, kind="parquet").uri
    dataset = run_prepare(tmp_path, rows, features={"x": features.Numeric("km", standardize=False)})
    predictor = load_predictor(
        saved(nn.Linear(1, 1), dataset, tmp_path),
        build=lambda _: nn.Linear(1, 1),
        predict=lambda _, batch: {"km": batch["x"][:, 0], "rows": [len(batch["x"])] * len(batch["x"])},
        batch_size=4,
    )

    assert predictor.predict(table).to_pydict() == {"km": list(range(10)), "rows": [4] * 8 + [2] * 2}


def test_threads_share_a_model_that_keeps_state(fares):
    class Stateful(FareNet):
        def forward(self, x, zones, words, words_lengths, stops):
            self.kept = super().forward(x, zones, words, words_lengths, stops)
            time.sleep(0.001)
            return self.kept

    predictor = load_predictor(fares[0], build=Stateful)
    calls = [[row] if row["id"] % 2 else pa.Table.from_pylist([row]) for row in NEW.to_pylist()]

    with ThreadPoolExecutor(8) as threads:
        scored = pa.concat_tables(threads.map(predictor.predict, calls))

    assert scored["prediction"].to_pylist() == pytest.approx(fares[1], abs=1e-6)


def test_wrong_arguments(fares):
    with pytest.raises(ConfigurationError, match="device must be one"):
        load_predictor(fares[0], build=FareNet, device="gpu")
    with pytest.raises(ConfigurationError, match="predict_kwargs is set, but predict is not"):
        load_predictor(fares[0], build=FareNet, predict_kwargs={"a": 1})


@given(st.lists(st.none() | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.text(max_size=3)))
def test_a_number_comes_through_unchanged_or_is_refused(values):
    try:
        column = to_column("n", values, pa.float64()).to_pylist()
    except DataError:
        return
    assert not any(isinstance(value, bool) for value in values)
    assert all(
        found == value for found, value in zip(column, values, strict=True) if not isinstance(value, str)
    )


def test_the_stored_code_is_the_default_and_with_build_none_of_it_runs(tmp_path, monkeypatch):
    def doubled(rows, factor):
        return {"km": pc.multiply(rows["km"], factor)}

    def named(model, batch, name):
        return {name: batch["x"][:, 0]}

    def build(fitted):
        return nn.Linear(fitted["x"].width, 1)

    pq.write_table(pa.table({"km": [1.0, 2.0]}), source := tmp_path / "rows.parquet")
    transform = {"transform": doubled, "transform_kwargs": {"factor": 2}}
    dataset = run_prepare(
        tmp_path, source, features={"x": features.Numeric("km", standardize=False)}, **transform
    )
    uri = saved(nn.Linear(1, 1), dataset, tmp_path, build=build, predict=named, predict_kwargs={"name": "a"})

    assert load_predictor(uri).predict([{"km": 4}]).to_pylist() == [{"a": 8}]
    assert load_predictor(uri, predict_kwargs={"name": "b"}).predict([{"km": 4}]).column_names == ["b"]
    with pytest.raises(ConfigurationError, match="other transform_kwargs"):
        load_predictor(uri, transform_kwargs={"factor": 3})
    operate = partial(predict, tmp_path / "w", model=uri, source=source)
    assert pq.read_table(operate()["uri"]).to_pydict() == {"km": [1, 2], "a": [2, 4]}
    assert [operate(**way)["reused"] for way in ({}, {"reuse": True}, {"reuse": True})] == [
        False,
        False,
        True,
    ]

    monkeypatch.setattr(StoredFunction, "load", lambda *_: pytest.fail("Stored code was run"))
    with pytest.raises(ConfigurationError, match="Pass predict and transform too"):
        load_predictor(uri, build=build)
    own = load_predictor(uri, build=build, predict=named, predict_kwargs={"name": "c"}, **transform)
    assert own.predict([{"km": 4}]).to_pylist() == [{"c": 8}]


def one_weight(_):
    return nn.Linear(1, 1)


def echoing(folder, source, x, **arguments):
    """A predictor whose output is its batch's `x`."""
    if isinstance(source, dict):
        source = write_dataset(folder, {"train": pa.table(source)}, kind="parquet").uri
    dataset = run_prepare(folder, source, features={"x": x}, **arguments)
    uri = saved(nn.Linear(1, 1), dataset, folder, build=one_weight, predict=lambda _, batch: batch["x"][:, 0])
    predictor = load_predictor(uri)
    return lambda rows: predictor.predict(rows)["prediction"].to_pylist()


KM = features.Numeric("km", standardize=False)


def without_unlabelled(rows):
    rows = rows.filter(rows["kind"].is_valid()) if "kind" in rows.schema.names else rows
    return {"km": rows["km"].fill_null(-1)}


def lowering_the_label(rows):
    label = {"kind": list(map(str.lower, rows["kind"].to_pylist()))} if "kind" in rows.schema.names else {}
    return {"km": rows["km"].fill_null(-1), **label}


@pytest.mark.parametrize("transform", [without_unlabelled, lowering_the_label])
def test_a_transform_that_looks_for_the_label_scores_rows_without_it(tmp_path, transform):
    score = echoing(tmp_path, {"km": [1.0, 2.0], "kind": ["cab", "van"]}, KM, transform=transform)

    assert score([{"km": 4}, {"km": None}]) == [4, -1]
    assert score([{"km": None}]) == [-1]


def test_a_transform_gets_a_frames_categories_as_text_and_no_guessed_time(tmp_path):
    def year_and_more(rows):
        return {"km": pc.add(pc.year(rows["at"]), pc.add(pc.utf8_length(rows["zone"]), rows["epoch"]))}

    table = {"at": [datetime(2024, 5, 1)] * 2, "zone": ["south", "east"], "epoch": [1, 1]}
    score, frame = echoing(tmp_path, table, KM, transform=year_and_more), pd.DataFrame(table)

    assert score(frame.astype({"zone": "category"})) == [2030, 2029]
    with pytest.raises(DataError, match=r"Row 0 .*'at' held timestamp.*now holds int64"):
        score(frame.assign(at=1714555800))
    with pytest.raises(DataError, match=r"Row 0 .*'epoch' held int64.*now holds timestamp"):
        score(frame.assign(epoch=frame["at"]))


CLIENT = None


def with_a_lazy_client(rows):
    global CLIENT
    CLIENT = CLIENT or threading.Lock()
    with CLIENT:
        return rows


def test_a_transform_is_stored_as_it_was_before_it_ran(tmp_path):
    assert echoing(tmp_path, {"km": [1.0, 2.0]}, KM, transform=with_a_lazy_client)([{"km": 4}]) == [4]


def from_csv(folder, values, **details):
    """As repartition stores a CSV whose column `zone` had an `N/A`."""
    table = pa.table({"zone": pa.array(values, pa.string())})
    details["csv"] = {"columns": {"zone": {"type": "string", "missing": ["N/A"]}}}
    with begin_dataset(Location.parse(folder), None) as attempt:
        shard = write_shard(attempt.folder, "train", 0, table.to_batches(), kind="parquet")
        return attempt.commit("parquet", table.schema, {"train": [shard]}, details=details).uri


ZONES = [{"zone": zone} for zone in ("north", "", "N/A", "moon")]


@pytest.mark.parametrize(("other", "wanted"), [(None, [2, 0, 0, 1]), ("N/A", [3, 0, 2, 1])])
def test_a_text_that_a_csv_gave_as_null_is_no_unseen_category(tmp_path, other, wanted):
    source = from_csv(tmp_path, ["north", "north", other], refined=True)
    score, frame = echoing(tmp_path, source, features.Categorical("zone")), pd.DataFrame(ZONES)

    assert score(ZONES) == score(frame) == score(frame.astype("category")) == wanted


def length_or_minus_one(rows):
    return {"km": pc.utf8_length(rows["zone"]).fill_null(-1)}


@pytest.mark.parametrize("reader", ["transform", "Tokens", "Text"])
def test_a_service_and_the_operator_read_a_csvs_nulls_alike(tmp_path, reader):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", template="<s> $A </s>")
    arguments, wanted = {
        "transform": ({"features": {"x": KM}, "transform": length_or_minus_one}, [5, -1, -1, 4]),
        "Tokens": ({"features": {"x": features.Tokens("zone")}}, [1, 0, 0, 1]),
        "Text": ({"features": {"x": features.Text("zone", tokenizer=tokenizer)}}, [3, 0, 0, 3]),
    }[reader]
    dataset = run_prepare(tmp_path, from_csv(tmp_path, ["north", "south", None]), **arguments)

    def length(_, batch):
        return batch["x_lengths"] if "x_lengths" in batch else batch["x"][:, 0]

    uri = saved(nn.Linear(1, 1), dataset, tmp_path, build=one_weight, predict=length)
    (source := tmp_path / "new.csv").write_text("id,zone\n1,north\n2,\n3,N/A\n4,moon\n")
    operated = pq.read_table(predict(tmp_path / "w", model=uri, source=source, keys=["id"])["uri"])

    assert operated.sort_by("id")["prediction"].to_pylist() == wanted
    assert load_predictor(uri).predict(ZONES)["prediction"].to_pylist() == wanted


@pytest.mark.parametrize(
    ("left", "wanted"),
    [([None], [5, -1, -1, 4]), ([None, ""], [5, 0, -1, 4]), ([""], [5, 0, 3, 4]), ([], [5, 0, 3, 4])],
)
def test_a_transform_gets_no_null_for_a_text_that_refine_may_have_made(tmp_path, left, wanted):
    source = from_csv(tmp_path, ["north", "east", *left], refined=True)

    assert echoing(tmp_path, source, KM, transform=length_or_minus_one)(ZONES) == wanted


@pytest.mark.parametrize(("labels", "placeholder"), [(["cab", "van"], 0), ([1, 2], "unknown"), ([1, 2], [])])
def test_with_a_transform_a_label_may_hold_any_placeholder(tmp_path, labels, placeholder):
    rows = write_dataset(tmp_path, {"train": pa.table({"km": [1.0, 2.0], "kind": labels})}, kind="parquet")
    encoded = {"x": KM, "y": features.Label("kind")}
    dataset = run_prepare(tmp_path, rows.uri, features=encoded, transform=lambda batch: batch)
    uri = saved(
        nn.Linear(1, 1), dataset, tmp_path, build=one_weight, predict=lambda _, batch: batch["x"][:, 0]
    )
    predictor, new = load_predictor(uri), [{"km": 4, "kind": placeholder}]

    for given_rows in (new, pd.DataFrame(new), pa.Table.from_pylist(new)):
        assert predictor.predict(given_rows).to_pylist() == [{"prediction": 4}]
    with pytest.raises(DataError, match="'km' needs a number"):
        predictor.predict([{"km": "far", "kind": placeholder}])


def test_the_operators_build_may_import_the_training_script_from_code(tmp_path):
    def build(_):
        from train_doubling import Doubling

        return Doubling(1, 1)

    (code := tmp_path / "scripts").mkdir()
    (code / "train_doubling.py").write_text(
        "import torch\nclass Doubling(torch.nn.Linear):\n    def forward(self, x): return 2 * x[:, 0]\n"
    )
    pq.write_table(pa.table({"km": [1.0, 2.0]}), source := tmp_path / "rows.parquet")
    uri = saved(nn.Linear(1, 1), run_prepare(tmp_path, source, features={"x": KM}), tmp_path)

    scored = predict(tmp_path / "w", model=uri, source=source, code=code, build=build)

    assert pq.read_table(scored["uri"])["prediction"].to_pylist() == [2, 4]
