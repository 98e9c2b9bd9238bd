import json
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from airflow_torch import open_dataset, training
from airflow_torch.errors import ConfigurationError
from airflow_torch.features import Categorical, Label, Numeric, Tokens
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.saving import ModelWriter
from airflow_torch.rank.status import rank_status
from airflow_torch.settings.environment import RunSettings
from airflow_torch.storage.location import Location
from tests.support.prepare import run_prepare
from tests.support.training import Task

DAILY = """
import json, os, sys
import pyarrow as pa, torch
from torch import nn
from airflow_torch import training
from airflow_torch.prepare.encoding.apply import apply_features

class Net(nn.Module):
    def __init__(self, fitted):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(n, 4) for n in fitted["where"].cardinalities)
        self.words = nn.Embedding(fitted["words"].vocab_size, 4)
        self.numbers, self.head = nn.Linear(1, 4), nn.Linear(4, fitted["y"].num_classes)

    def forward(self, batch):
        embedded = sum(table(batch["where"][:, i]) for i, table in enumerate(self.tables))
        hidden = (embedded + self.words(batch["words"]).sum(1) + self.numbers(batch["x"])).tanh()
        # A matrix product may add up in another order once the head has more rows.
        return (hidden[:, None] * self.head.weight).sum(2) + self.head.bias

def outputs(model, fitted, rows):
    encoded = apply_features(fitted, pa.record_batch(json.loads(rows))).to_pydict()
    with torch.no_grad():
        scores = model({name: torch.tensor(values) for name, values in encoded.items()})
    return dict(zip(fitted["y"].classes, scores.T.tolist()))

with training.start(seed=int(sys.argv[1])) as run:
    train = run.loader("train", global_batch_size=6)
    model = run.wrap(Net(train.features))
    seen = {"before": outputs(model, train.features, sys.argv[2])}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in train:
        run.backward(nn.functional.cross_entropy(model(batch), batch["y"]))
        run.step(optimizer)
    run.save_model(model)
    seen["after"] = outputs(model, train.features, sys.argv[3])
    if run.rank == 0:
        with open(os.environ["AIRFLOW_TORCH_OUTPUT"] + "/seen.json", "w") as file:
            json.dump(seen, file)
"""
FEATURES = {"where": Categorical(["city", "shop"]), "words": Tokens("text"), "y": Label("kind")}


def day(cities, shops="st"):
    cities = list(cities) * 4
    return {
        "city": cities,
        "shop": [shops[row % len(shops)] for row in range(len(cities))],
        "text": [f"to {city} now" for city in cities],
        "kind": [city.upper() for city in cities],
        "x": [float(ord(city) ** 2) for city in cities],
    }


def prepared(folder, rows, features=FEATURES, **arguments):
    file = folder / f"{len(list(folder.iterdir()))}.parquet"
    pq.write_table(pa.table(rows), file)
    return run_prepare(folder / "workspace", file, features=features, **arguments)


@pytest.mark.slow
def test_three_daily_retrains_each_begin_with_yesterdays_outputs(tmp_path):
    days, model, seen = [day("cde"), day("bcd"), day("abc", "rs")], None, []
    ranks = [{"nproc_per_node": 1}, {"nproc_per_node": 1}, {"nproc_per_node": 2, "strategy": "fsdp"}]
    for number, rows in enumerate(days):
        dataset = prepared(tmp_path, rows, {**FEATURES, "x": Numeric("x")}, fitted_from=model)
        args = [number, json.dumps(days[max(number - 1, 0)]), json.dumps(rows)]
        task = Task(tmp_path / f"day-{number}", DAILY, dataset=dataset, start_from=model, args=args)
        model = task.run(**ranks[number])
        seen.append(json.loads(Path(model["output_uri"], "seen.json").read_text()))

    assert [list(one["before"]) for one in seen] == [list("CDE"), list("CDEB"), list("CDEBA")]
    assert seen[0]["before"] != seen[0]["after"]
    for yesterday, today in pairwise(seen):
        assert {kind: today["before"][kind] for kind in yesterday["after"]} == yesterday["after"]


def tables(fitted):
    model = nn.ModuleDict({"where": nn.ModuleList(nn.Embedding(n, 2) for n in fitted["where"].cardinalities)})
    model["words"] = nn.Embedding(fitted["words"].vocab_size, 2)
    model["next_word"] = nn.Linear(2, fitted["words"].vocab_size)
    model["next_word"].weight = model["words"].weight
    model["head"] = nn.Linear(2, fitted["y"].num_classes)
    return model


def fitted_of(dataset):
    return training.Loader(dataset, batch_size=2).features


@pytest.fixture
def yesterday(tmp_path, monkeypatch):
    """Saves a model of the cities b, c and d, and makes it the `start_from` of this process."""

    def save(build=tables, features=FEATURES, max_file_bytes=1 << 20, **columns):
        dataset = prepared(tmp_path, day("bcd") | columns, features)
        inputs = ModelInputs.from_manifest(open_dataset(dataset).manifest)
        writer = ModelWriter(build(fitted_of(dataset)).state_dict(), max_file_bytes)
        file = Path(writer.write(Location.parse(tmp_path), inputs).uri)
        settings = RunSettings(str(tmp_path / "run"), str(tmp_path / "run"), "", start_from=str(file))
        monkeypatch.setenv("AIRFLOW_TORCH_SETTINGS", settings.to_json())
        monkeypatch.setattr(rank_status, "has_loaded_start_from", False)
        return file

    return save


def started(dataset, model):
    with training.start() as run:
        run.loader("train", dataset=dataset, batch_size=2)
        return run.wrap(model).module


def test_grown_weights_keep_their_old_rows_and_their_initial_ones(tmp_path, yesterday):
    old = load_file(file := yesterday())
    dataset = prepared(tmp_path, day("abcd", "qrs"), fitted_from=file)
    model = tables(fitted_of(dataset))
    initial = {name: value.clone() for name, value in model.state_dict().items()}

    for name, value in started(dataset, model).state_dict().items():
        assert len(value) > len(old[name])
        assert value.equal(torch.cat([old[name], initial[name][len(old[name]) :]]))
    assert model["next_word"].weight is model["words"].weight
    assert rank_status.has_loaded_start_from
    with pytest.raises(ConfigurationError, match="Build the same model"):
        training.load_model(model, file)


def test_a_model_in_several_files_grows_on_the_meta_device(tmp_path, yesterday):
    assert yesterday(max_file_bytes=1).name == "model.safetensors.index.json"
    old = {name: value for file in tmp_path.glob("*.safetensors") for name, value in load_file(file).items()}
    dataset = prepared(tmp_path, day("abcd", "qrs"), fitted_from=tmp_path)
    fitted = fitted_of(dataset)
    with torch.device("meta"):
        model = tables(fitted)

    for name, value in started(dataset, model).state_dict().items():
        kept, added = value[: len(old[name])], value[len(old[name]) :]
        assert kept.equal(old[name])
        assert 0 < added.abs().min() <= added.abs().max() < 6


@pytest.mark.parametrize("cities", ["abc", "abcd", "bc"])
@pytest.mark.parametrize("name", FEATURES)
def test_ids_that_were_fitted_anew_are_refused(tmp_path, yesterday, name, cities):
    yesterday(lambda _: nn.Embedding(9, 2), features := {name: FEATURES[name]})
    with pytest.raises(ConfigurationError, match=rf"Feature '{name}'.* id \d now stands for .*fitted_from"):
        started(prepared(tmp_path, day(cities), features), nn.Embedding(9, 2))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"where": Categorical(["shop", "city"])}, "had the columns"),
        ({"where": Label("city")}, "was Categorical and is now Label"),
        ({"y": Label("shop")}, "It read 'kind'"),
    ],
)
def test_a_feature_that_means_something_else_is_refused(tmp_path, yesterday, features, message):
    dataset = prepared(tmp_path, day("bcd"), features, fitted_from=yesterday(lambda _: nn.Linear(1, 1)))
    with pytest.raises(ConfigurationError, match=message):
        started(dataset, nn.Linear(1, 1))


def test_a_new_name_hides_no_change_of_ids(tmp_path, yesterday):
    file, renamed = yesterday(lambda _: nn.Linear(1, 1)), {"place": FEATURES["where"]}
    started(prepared(tmp_path, day("abc"), renamed, fitted_from=file), nn.Linear(1, 1))
    with pytest.raises(ConfigurationError, match="Feature 'place', column 'city'"):
        started(prepared(tmp_path, day("abc"), renamed), nn.Linear(1, 1))


def test_a_loader_that_is_made_after_wrap_is_checked_too(tmp_path, yesterday):
    yesterday(lambda _: nn.Linear(1, 1))
    with training.start() as run:
        run.wrap(nn.Linear(1, 1))
        with pytest.raises(ConfigurationError, match="fitted_from"):
            run.loader("train", dataset=prepared(tmp_path, day("abc")), batch_size=2)


def test_scales_that_moved_are_no_error_and_no_warning(tmp_path, yesterday, capfd):
    old = load_file(yesterday(lambda _: nn.Linear(1, 1), features := {"x": Numeric("x")}))
    dataset = prepared(tmp_path, day("xyz"), features)
    capfd.readouterr()
    assert started(dataset, nn.Linear(1, 1)).weight.equal(old["weight"])
    said = capfd.readouterr().out
    assert "Starting from the weights" in said
    assert "WARNING" not in said


@pytest.mark.parametrize(
    "build",
    [
        lambda fitted: nn.Embedding(sum(fitted["where"].cardinalities), 2),  # 9 to 10, as the words
        lambda fitted: nn.Embedding(fitted["where"].cardinalities[0] + 1, 2),
        lambda fitted: nn.Linear(fitted["y"].num_classes, 2),
        lambda fitted: nn.Embedding(*[fitted["y"].num_classes] * 2),
    ],
    ids=["one table with offsets", "grown as much as a vocabulary", "second dimension", "both dimensions"],
)
def test_any_other_mismatch_is_named(tmp_path, yesterday, build):
    file = yesterday(build, text=["1 2 3 4 5 6 7"] * 12)
    dataset = prepared(tmp_path, {**day("abc"), "text": ["8"] * 12}, fitted_from=file)
    with pytest.raises(ConfigurationError, match=r"The weight 'weight' has the shape .* 'text' from 9 to 10"):
        started(dataset, build(fitted_of(dataset)))


@pytest.mark.parametrize("saves_compiled", [False, True])
@pytest.mark.parametrize("loads_compiled", [False, True])
def test_a_compiled_submodule_loads_compiled_or_not(tmp_path, yesterday, saves_compiled, loads_compiled):
    def build(is_compiled):
        inner = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        return nn.Sequential(torch.compile(inner, backend="eager") if is_compiled else inner, nn.Linear(2, 1))

    saved = build(saves_compiled)
    file = yesterday(lambda _: saved)
    save_file(saved.state_dict(), own := tmp_path / "saved-by-a-script.safetensors")
    models = [started(prepared(tmp_path, day("bcd")), build(loads_compiled))]
    for source in (file, own):
        models.append(build(loads_compiled))
        training.load_model(models[-1], source)
    for model in models:
        torch.testing.assert_close(list(model.parameters()), list(saved.parameters()), rtol=0, atol=0)
