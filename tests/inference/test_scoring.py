"""What one worker does with its rows. It needs no Spark."""

from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from airflow_torch import features, open_dataset, training
from airflow_torch.errors import ConfigurationError, DataError, OutOfMemoryError, UserCodeError
from airflow_torch.inference.batches import BatchBuilder
from airflow_torch.inference.config import ScoringConfig
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.predictor import Predictor
from airflow_torch.inference.report import ScoringReport
from airflow_torch.prepare.encoding.fitted import dump_features
from airflow_torch.prepare.encoding.kinds.categorical import FittedCategorical
from airflow_torch.prepare.files import FileColumns
from airflow_torch.prepare.transform import Transform
from airflow_torch.storage.location import Location
from tests.support.predict import NEW, FareNet, fare_model, saved
from tests.support.prepare import run_prepare

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def fares(tmp_path_factory):
    result, _, batch = fare_model(tmp_path_factory.mktemp("fares"))
    return Location.parse(result["model_uri"]), batch


def batch_of(inputs, rows):
    return BatchBuilder(inputs, CPU)(pa.table(rows).to_batches()[0], ScoringReport())


def changed(**columns):
    return pa.table({**dict(zip(NEW.column_names, NEW.columns, strict=True)), **columns})


def score(model, rows=NEW, build=FareNet, keys=("id",), report=None, **settings):
    scorer = Predictor(ScoringConfig(model, build, **settings), CPU)
    return pa.Table.from_batches(scorer.score(rows.to_batches(17), keys, report or ScoringReport()))


def assert_same(batch, wanted):
    torch.testing.assert_close(dict(batch), dict(wanted), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [pa.int64(), pa.int8(), pa.float32(), pa.string(), pa.decimal128(22, 2)])
def test_a_batch_is_the_loaders_whatever_type_holds_the_numbers(fares, kind):
    model, wanted = fares
    rows = changed(**{name: NEW[name].cast(kind) for name in ("seats", "month", "stops")})

    batch = batch_of(ModelInputs.read_beside(model), rows)

    assert_same(batch, {name: tensor for name, tensor in wanted.items() if name not in ("fare", "kind")})


@pytest.mark.parametrize("nothing", [pa.nulls(101), pa.nulls(101, pa.string()), pa.nulls(101, pa.int32())])
def test_columns_with_no_value_and_labels_that_are_still_null(fares, nothing):
    empty = dict.fromkeys(("km", "zone", "month", "note", "fare", "kind"), nothing)
    batch = batch_of(ModelInputs.read_beside(fares[0]), changed(**empty, seats=["NA"] * 101))

    assert (batch["x"].abs().max(), batch["zones"].max(), batch["words"].shape) == (0, 0, (101, 0))
    with pytest.raises(DataError, match=r"The model asked for 'kind'.*a label is null"):
        batch["kind"]


@pytest.mark.parametrize(
    ("vocabulary", "values", "ids"),
    [
        (["007", "7", "9E", "010"], [7, 10, 8, None], [3, 5, 1, 0]),
        (["007", "7"], ["7", "07", "NA"], [3, 1, 1]),
        ([7, 2**62 + 1], ["007", str(2**62 + 1), str(2**62), "NA"], [2, 3, 1, 0]),
        (["1.50", "2.00"], [1.5, 2.0, 2.5], [2, 3, 1]),
        (["1.5", "2.0"], [Decimal("1.50"), Decimal("2.00"), Decimal("1.51"), None], [2, 3, 1, 0]),
        ([float(np.float32(0.1))], [0.1, 0.2], [2, 1]),
        ([0.1], pa.array([0.1], pa.float32()), [2]),
        ([False, True], ["TRUE", "false"], [3, 2]),
        (["False", "True", "maybe"], [True], [3]),
    ],
)
def test_categories_keep_their_ids_in_another_type(vocabulary, values, ids):
    inputs = ModelInputs(dump_features({"c": FittedCategorical(["c"], [vocabulary])}))
    assert batch_of(inputs, {"c": values})["c"][:, 0].tolist() == ids


def test_a_model_of_plain_parquet_gets_the_loaders_batch_too(tmp_path):
    table = pa.table(
        {
            "name": ["a", "b", "c"],
            "x": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "ragged": pa.array([[[1], [2, 3]], None, [[]]], pa.list_(pa.list_(pa.int16()))),
            "place": [{"zip": 1}, {"zip": 2}, {"zip": 3}],
            "day": [date(2024, 1, day) for day in (1, 2, 3)],
            "price": [Decimal("1.10"), None, Decimal("2.25")],
            "paid": [True, False, True],
        }
    )
    pq.write_table(table, file := tmp_path / "rows.parquet")
    [wanted] = training.Loader(file, batch_size=3, shuffle=False, columns=table.column_names[1:])
    inputs = ModelInputs.from_manifest(open_dataset(file).manifest)

    assert_same(batch_of(inputs, table.to_pydict()), wanted)  # as doubles, longs and lists of any length
    assert_same(batch_of(ModelInputs(), table), wanted)
    with pytest.raises(DataError, match="must have the shape of training's"):
        batch_of(inputs, {"x": [[1.0]]})["x"]


@pytest.mark.parametrize("fitted", [None, {"size": features.Numeric("size")}])
def test_the_transform_and_the_files_are_as_in_training(tmp_path, fitted):
    def measure(batch, unit):
        return {"size": np.array([[len(file) / unit] for file in batch["file"].to_pylist()], np.float32)}

    for size in range(1, 6):
        (tmp_path / f"{size}.bin").write_bytes(b"x" * size)
    rows = pa.table({"file": [str(tmp_path / f"{size}.bin") for size in range(1, 6)]})
    pq.write_table(rows, source := tmp_path / "rows.parquet")
    arguments = {"transform": measure, "transform_kwargs": {"unit": 2}, "prefetch_files": "file"}
    dataset = run_prepare(tmp_path, source, features=fitted, **arguments)
    [batch], model = training.Loader(dataset, batch_size=5, shuffle=False), nn.Linear(1, 3)

    scored = score(
        Location.parse(saved(model, dataset, tmp_path)),
        rows,
        build=lambda _: nn.Linear(1, 3),
        predict=lambda model, batch: model(batch["size"]),
        transform=Transform(measure, {"unit": 2}),
        files=FileColumns({"file": "file"}, {}),
        keys=["file"],
    )

    inputs = ModelInputs.read_beside(Location.parse(tmp_path / "model.safetensors"))
    differences = [inputs.describe_difference(Transform(measure, {"unit": unit})) for unit in (2, 3)]
    assert (inputs.transform, differences) == ("measure", [None, "other transform_kwargs"])
    assert scored["file"].equals(rows["file"])
    torch.testing.assert_close(torch.tensor(scored["prediction"].to_pylist()), model(batch["size"]))


def test_outputs_of_any_shape_and_what_is_noticed(fares):
    def several(model, batch):
        assert torch.is_inference_mode_enabled()
        rows = len(batch["x"])
        return {
            "rows": torch.full((rows,), rows),
            "padded": batch["words"],
            "grid": torch.ones(rows, 2, 3, dtype=torch.float16) / batch["stops"][:, None, None],
            "name": ["cab"] * rows,
        }

    scored = score(fares[0], predict=several, batch_size=50, report=(report := ScoringReport()))

    assert scored["rows"].to_pylist() == [50] * 100 + [1]
    assert scored.schema.types[2:] == [pa.list_(pa.int64()), pa.list_(pa.list_(pa.float32())), pa.string()]
    assert [len(scored["padded"][row]) for row in (0, 100)] == [5, 3]
    assert scored["grid"][2].as_py() == [[0.5] * 3] * 2
    assert (+report.non_finite, report.unseen["zone"]) == ({"grid": 26}, 25)
    assert report.finite == {"grid"}
    assert set(report.left_out) == {"fare", "kind"}
    assert all("usual for a target" in reason for reason in report.left_out.values())


def test_a_forward_that_names_no_entry_gets_the_whole_batch(fares):
    class Whole(FareNet):
        def forward(self, rows):
            return rows["stops"] + ("fare" in rows)

    assert score(fares[0], build=Whole)["prediction"].equals(NEW["stops"])


def test_an_optional_parameter_never_gets_what_may_be_a_target(fares):
    class Labelled(FareNet):
        def forward(self, stops, kind=None):
            return stops + (kind is not None)

    class Priced(FareNet):
        def forward(self, stops, fare=None, **_):
            return stops + (fare is not None)

    for rows in (NEW, changed(kind=["cab"] * 101)):
        assert score(fares[0], rows, Labelled)["prediction"].equals(NEW["stops"])
    for rows in (NEW, changed(fare=[1.0] * 101)):
        with pytest.raises(ConfigurationError, match=r"takes 'fare' as an option.*Pass predict"):
            score(fares[0], rows, Priced)
    scored = score(fares[0], NEW, Priced, predict=lambda model, batch: model(**batch))
    assert scored["prediction"].equals(NEW["stops"])


def test_an_optional_parameter_does_not_hide_a_missing_input(fares):
    class Words(FareNet):
        def forward(self, stops, words=None, **_):
            return stops + (words is None)

    class Lengths(FareNet):
        def forward(self, stops, words_lengths=None):
            return stops + (words_lengths is None)

    ways = [
        {"build": Words},
        {"build": Lengths},
        {"build": Words, "predict": lambda model, batch: model(**batch)},
        {"build": Words, "predict": lambda model, batch: model(**{k: v.long() for k, v in batch.items()})},
        {"build": Words, "predict": lambda model, batch: model(batch["stops"], batch.get("words"))},
    ]
    rows = NEW.drop_columns("note")
    for way in ways:
        assert score(fares[0], **way)["prediction"].equals(NEW["stops"])
        with pytest.raises(ConfigurationError, match=r"asked for 'words.*the column 'note'"):
            score(fares[0], rows, **way)
    on_purpose = score(fares[0], rows, Words, predict=lambda model, batch: model(batch["stops"]))
    assert on_purpose["prediction"][0].as_py() == 1


def test_only_a_label_or_a_column_with_no_value_is_left_out(fares):
    inputs = ModelInputs.read_beside(fares[0])
    for nothing in (pa.nulls(101, pa.int64()), ["NA"] * 101):
        batch = batch_of(inputs, changed(stops=nothing, kind=["bus"] * 101))
        assert set(batch.left_out) == {"stops", "kind", "fare"}
    with pytest.raises(DataError, match="holds 'far'"):
        batch_of(inputs, changed(km=["1"] * 100 + ["far"]))


def test_a_model_is_saved_with_the_inputs_of_the_dataset_that_it_was_trained_on(tmp_path, monkeypatch):
    for name in ("operators", "first", "second"):
        pq.write_table(pa.table({name: [1.0]}), tmp_path / f"{name}.parquet")
    monkeypatch.setenv("AIRFLOW_TORCH_DATASET", str(tmp_path / "operators.parquet"))
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path))

    with training.start() as run:

        def columns():
            return ModelInputs.read_beside(Location.parse(run.save_model(nn.Linear(1, 1)))).schema.names

        assert columns() == ["operators"]
        _, second = (run.loader(dataset=tmp_path / f"{n}.parquet", batch_size=1) for n in ("first", "second"))
        assert columns() == ["first"]
        for _ in second:
            run.step()
        assert columns() == ["second"]


def out_of_memory(model, batch):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"rows": NEW.drop_columns("km")}, ConfigurationError, "'x' needs the column 'km'.*need it too"),
        ({"rows": NEW.drop_columns("note")}, ConfigurationError, "asked for 'words'.*the column 'note'"),
        ({"rows": changed(km=["1", "far"] * 50 + ["2"])}, DataError, "column 'km'.*holds 'far'"),
        ({"rows": changed(stops=[0.5] * 101)}, DataError, "column 'stops'.*does not fit int64"),
        ({"predict": lambda _, batch: batch["zone"]}, ConfigurationError, "Did you mean 'zones'"),
        ({"predict": lambda _, batch: batch["x"].sum()}, ConfigurationError, r"101 rows.*shape \(\)"),
        ({"predict": lambda _, batch: batch["x"][1:]}, ConfigurationError, r"101 rows.*\(100, 2\)"),
        ({"predict": lambda _, batch: (batch["x"],)}, ConfigurationError, "gave a tuple"),
        ({"predict": lambda _, batch: {"ID": batch["x"]}}, ConfigurationError, "'id', and so is a key"),
        ({"predict": lambda _, b: {f"n{len(b['x'])}": b["x"]}, "batch_size": 100}, DataError, "n100.*n1:"),
        ({"predict": lambda _, batch: 1 / 0}, UserCodeError, "predict raised ZeroDivisionError"),
        ({"predict": out_of_memory}, OutOfMemoryError, "Lower batch_size"),
        ({"transform": Transform(lambda rows: rows[1:], {})}, ConfigurationError, "made 100 rows of 101"),
        ({"build": lambda _: None}, ConfigurationError, "build must return a torch.nn.Module"),
        ({"build": lambda _: nn.Linear(1, 1)}, ConfigurationError, "not of this model's shape"),
    ],
)
def test_what_is_refused(fares, settings, error, message):
    with pytest.raises(error, match=message):
        score(fares[0], **settings)
