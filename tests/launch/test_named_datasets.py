"""`dataset={name: dataset}`: each one counts as a single one does."""

import json
from pathlib import Path

import pyarrow as pa
import pytest
from airflow.sdk.exceptions import AirflowFailException
from safetensors.numpy import save_file

from airflow_torch import features, open_dataset
from airflow_torch.errors import ConfigurationError, UserCodeError
from airflow_torch.inference.model_inputs import record_features
from airflow_torch.launch.datasets import name_datasets
from airflow_torch.launch.training import Training
from airflow_torch.storage.location import Location
from airflow_torch.training.environment import RunEnvironment
from tests.support.datasets import write_dataset
from tests.support.prepare import run_prepare
from tests.support.tables import Delta
from tests.support.training import Task

RESULT = {"version": 1, "uri": "/data", "fingerprint": "0", "rows": {"uri": 3}}


def numbers(workspace, count):
    return write_dataset(workspace, {"train": pa.table({"id": range(count)})}, kind="parquet").uri


@pytest.mark.parametrize("one", [RESULT, {"uri": "/data"}, "/data", Path("/data")])
def test_a_result_is_not_taken_for_names(one):
    assert name_datasets(one) == {"": one}
    assert name_datasets({"version": one, "rows": one}) == {"version": one, "rows": one}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"dataset": {}}, "1 to 256 datasets, not 0"),
        ({"dataset": {f"d{n}": "/data" for n in range(257)}}, "not 257"),
        ({"dataset": {"uri": "/data", "faq": RESULT}}, "cannot be named 'uri'"),
        ({"dataset": {"../up": "/data"}}, "cannot be named '../up'"),
        ({"dataset": {1: "/data"}}, "cannot be named 1"),
        ({"dataset": {"a-b": "/data", "A_b": "/data"}}, "would share AIRFLOW_TORCH_DATASET_A_B"),
        ({"dataset": {"faq": None}}, r"In dataset\['faq'\]: dataset must be"),
        ({"dataset": {"faq": "/data"}, "args": ["${AIRFLOW_TORCH_DATASET}"]}, "Did you mean.*DATASET_FAQ"),
        ({"dataset": "/data", "args": ["${AIRFLOW_TORCH_DATASET_FAQ}"]}, "does not set"),
    ],
)
def test_what_is_refused(tmp_path, arguments, complaint):
    with pytest.raises(AirflowFailException, match=complaint):
        Task(tmp_path, "", **arguments).run()


def test_any_script_finds_each_and_cleanup_keeps_each(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_DATASET_OTHER", "of another job")
    named = {"web-2": numbers(tmp_path / "one", 5), "faq": numbers(tmp_path / "two", 3)}
    script = """
        import json, os, shutil, sys
        found = {name[14:]: value for name, value in os.environ.items() if "_TORCH_DATASET" in name}
        json.dump([sys.argv[1], found], open("<folder>/found.json", "w"))
        shutil.copytree(os.environ["AIRFLOW_TORCH_DATA_DIR"], "<folder>/staged")
    """
    Task(tmp_path / "dags", script, dataset=named, stage=True, args=["${AIRFLOW_TORCH_DATASET_WEB_2}"]).run()

    assert json.loads((tmp_path / "dags/found.json").read_text()) == [
        named["web-2"],
        {"DATASET_WEB_2": named["web-2"], "DATASET_FAQ": named["faq"], "DATASETS": json.dumps(named)},
    ]
    assert [open_dataset(tmp_path / "dags/staged" / name / "train").rows["train"] for name in named] == [5, 3]
    assert all(list((tmp_path / name).glob("usage/*/*.json")) for name in ("one", "two"))


COUNTS_TRIES = """
    import os, pathlib
    from airflow_torch import open_dataset

    with open("tries", "a") as file:
        file.write("x")
    rows = open_dataset(os.environ["AIRFLOW_TORCH_DATASET_B"]).rows["train"]
    raise ValueError(f"try {len(pathlib.Path('tries').read_text())} saw {rows} rows")
"""


def test_a_retry_keeps_each_tables_snapshot_and_another_dataset_starts_afresh(tmp_path):
    table = Delta(Location.parse(tmp_path / "table"))
    table.write(pa.table({"id": range(10)}))
    named = {"a": numbers(tmp_path, 5), "b": str(tmp_path / "table")}
    task = Task(tmp_path / "dags", COUNTS_TRIES)

    def expect(outcome, dataset):
        with pytest.raises(UserCodeError, match=outcome):
            task.retry(dataset=dataset)

    expect("try 1 saw 10", named)
    table.write(pa.table({"id": range(2)}))
    expect("try 2 saw 10", named)
    expect("try 1 saw 12", named | {"a": numbers(tmp_path, 6)})


def test_start_from_must_suit_every_one(tmp_path):
    def prepared(words):
        rows = write_dataset(tmp_path, {"train": pa.table({"word": words})}, kind="parquet").uri
        return run_prepare(tmp_path, rows, features={"word": features.Categorical("word")})

    first, other = prepared(["a", "b"]), prepared(["y", "z"])
    save_file({}, model := tmp_path / "model.safetensors")
    record_features(Location.parse(model), open_dataset(first).manifest)

    with pytest.raises(AirflowFailException, match="would misread"):
        Task(tmp_path / "dags", "", dataset={"a": first, "b": other}, start_from=str(model)).run()


def test_the_library_has_them_by_name(tmp_path, monkeypatch):
    named = {"web": numbers(tmp_path, 5), "faq": numbers(tmp_path, 3)}
    monkeypatch.setenv("AIRFLOW_TORCH_DATASETS", json.dumps(named))
    environment = RunEnvironment()

    assert environment.dataset == environment.choose_dataset(None) == named
    assert environment.choose_dataset("faq") == named["faq"]
    assert environment.choose_dataset("/lake/other") == "/lake/other"
    with pytest.raises(ConfigurationError, match=r"no dataset named 'faqs'\. Did you mean 'faq'"):
        environment.choose_dataset("faqs")
    monkeypatch.setenv("AIRFLOW_TORCH_DATASETS", "web=/data")
    with pytest.raises(ConfigurationError, match="must be JSON"):
        environment.choose_dataset(None)


def test_each_opens_with_the_tasks_credentials(tmp_path, monkeypatch, bucket):
    remote = write_dataset(bucket.uri, {"train": pa.table({"id": range(3)})}, options=bucket.options).uri
    monkeypatch.setenv("AIRFLOW_TORCH_DATASETS", json.dumps({"web": numbers(tmp_path, 5), "faq": remote}))
    monkeypatch.setenv("AIRFLOW_TORCH_STORAGE", json.dumps({"s3": bucket.options}))

    assert [open_dataset(uri).rows["train"] for uri in RunEnvironment().dataset.values()] == [5, 3]


def test_one_more_or_another_order_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr(Training, "_run_job", lambda _, attempt, *__: {"uri": attempt.run_folder.uri})
    a, b = numbers(tmp_path, 5), numbers(tmp_path, 3)
    task, tries = Task(tmp_path / "dags", ""), [{"a": a}, {"a": a}, {"a": a, "b": b}, {"b": b, "a": a}]
    runs = [task.retry(dataset=named)["uri"] for named in tries]

    assert runs[0] == runs[1]
    assert len(set(runs)) == 3
