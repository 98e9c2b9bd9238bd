"""What a release has stored opens, whole, in every later one."""

import itertools
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from airflow_torch import open_dataset, training
from airflow_torch.datasets.parts import read_parts
from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.code_snapshot import load_snapshot
from airflow_torch.launch.resume import begin_attempt
from airflow_torch.metrics.mlflow.record import RunRecord
from airflow_torch.reports.training import TrainingReport
from airflow_torch.storage.location import Location
from airflow_torch.workspace.usage_marks import read_marks
from tests.formats.checkpoints import FROZEN_SIZE
from tests.formats.order import REFERENCE, version_1_order
from tests.formats.records import RECORD, RESULT, pinned
from tests.formats.samples import INPUTS, TABLE, USE, framework_store, train
from tests.formats.strategies import SAVED_STEP, STRATEGIES, on_two_ranks
from tests.scripts import adapters
from tests.support.datasets import write_days

V2 = Path(__file__).with_name("v2")  # of the formats that have changed since v1


@pytest.fixture(params=["v1"])
def sample(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "sample")


def test_datasets_and_their_features(sample):
    loader = training.Loader(sample / "arrow", batch_size=40, shuffle=False)
    [batch] = loader

    assert open_dataset(sample / "parquet").to_arrow().equals(TABLE)
    assert batch["id"].tolist() == list(range(40))
    assert batch["zone"][:4, 0].tolist() == [3, 4, 0, 2]
    assert batch["words"][:2].tolist() == [[3, 2], [4, 5]]
    assert list(loader.features["y"].classes) == ["late again", "on time"]
    assert list(loader.features["x"].mean) == [9.75]


def test_a_dag_runs_model_and_what_mlflow_has_missed(tmp_path):
    folder = Location.parse(shutil.copytree(V2 / "records", tmp_path / "records"))
    assert pinned(folder, {"model_uri": "a newer one"}) == RESULT
    assert RunRecord.read(folder) == RECORD


def test_a_dataset_of_parts_and_a_part_to_reuse(tmp_path):
    workspace = shutil.copytree(V2 / "parts", tmp_path / "workspace")
    [manifest] = workspace.glob("datasets/*/*/manifest.json")
    old = open_dataset(manifest.parent)

    assert old.to_arrow()["id"].to_pylist() == list(range(10, 30))
    assert [part.attachment.read() for part in read_parts(old)] == [b"counts"] * 2
    assert write_days(workspace, [2, 3]).files()[0] == old.files()[1]


def test_a_prepared_dataset_of_parts():
    [manifest] = V2.glob("prepared_parts/datasets/*/*/manifest.json")
    [batch] = loader = training.Loader(manifest.parent, batch_size=20, shuffle=False)

    assert batch["id"].tolist() == list(range(10, 30))
    assert list(loader.features["x"].mean) == [19.5]
    assert [part.details["rows"] for part in read_parts(open_dataset(manifest.parent))] == [{"train": 10}] * 2


def test_features_that_a_user_pickled(sample):
    features = pickle.loads((sample / "features.pickle").read_bytes())

    assert (features["n"].width, features["n"].mean) == (1, [2.0])
    assert list(features["c"].cardinalities) == [4]
    assert (features["l"].num_classes, features["t"].vocab_size, features["v"].columns) == (2, 4, ["v"])


def test_a_run_resumes_with_its_model_and_its_metrics(sample, tmp_path):
    model = torch.nn.Linear(1, 2)
    training.load_model(model, sample / "task/1/model.safetensors")
    with version_1_order(REFERENCE):
        _, _, after_four = train(sample / "arrow", tmp_path / "four", last_step=4)
        _, whole_epoch, expected = train(sample / "arrow", tmp_path / "unbroken")
    torch.testing.assert_close(model.state_dict(), after_four)

    this = begin_attempt(Location.parse(sample / "task"), INPUTS, 0)
    resumed, seen, weights = train(sample / "arrow", Path(this.run_folder.uri))

    assert (this.number, resumed, seen) == (2, 4, whole_epoch[16:])
    torch.testing.assert_close(weights, expected)
    rows = map(json.loads, (sample / "task/1/metrics.jsonl").read_text().splitlines())
    assert [row["metrics"]["first_id"] for row in rows] == whole_epoch[::4]


@pytest.mark.slow
def test_each_strategy_resumes_on_two_ranks(sample, tmp_path):
    folders = sample / "strategies", shutil.copytree(V2 / "strategies", tmp_path / "v2")
    references = tmp_path / REFERENCE, tmp_path / "unbroken"
    log = on_two_ranks(sample / "arrow", 10, *folders, *references)

    assert log.count(f"Resumed from the checkpoint of step {SAVED_STEP}") == 2 * len(STRATEGIES)
    for name, pair in itertools.product(STRATEGIES, zip(folders, references, strict=True)):
        torch.testing.assert_close(*(load_file(one / name / "model.safetensors") for one in pair))


def test_frozen_weights_that_an_earlier_checkpoint_wrote(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path))
    monkeypatch.setenv("AIRFLOW_TORCH_CHECKPOINTS", str(shutil.copytree(V2 / "frozen", tmp_path / "frozen")))

    assert adapters.train(0, size=FROZEN_SIZE) == 2


def test_a_snapshot_of_code(sample):
    assert load_snapshot(Location.parse(sample / "snapshot"), "the key") == b"the bundle"


def test_a_usage_mark(sample):
    assert [mark.usage for mark in read_marks(Location.parse(sample / "marks"))] == [USE]


def test_a_retry_carries_a_stored_report_on(sample):
    stored, report = json.loads((sample / "reports/training.json").read_text()), TrainingReport(3)
    report.carry_on(stored)

    carried = report.document(64_000)
    for part in ("curves", "axes", "checkpoints", "starts", "failures"):
        assert carried[part] == stored[part] != []


def test_the_receipt_of_a_frameworks_checkpoint(sample):
    assert framework_store(sample).find_newest() == (7, sample / "fit-1/checkpoint-7", {"loss": 0.5}, True)
    assert framework_store(V2).find_newest() == (7, V2 / "fit-1/checkpoint-7", {"loss": 0.5}, False)


def test_a_newer_format_asks_for_an_upgrade(sample):
    manifest = sample / "arrow/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))

    with pytest.raises(ConfigurationError, match="Upgrade airflow-torch"):
        open_dataset(sample / "arrow")
