"""What operators that have really run report. tests/product/test_demo.py has the provider's whole events."""

import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk import DAG, Asset, task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from deltalake import write_deltalake
from torch import nn

from airflow_torch import PredictOperator, PrepareOperator, PublishOperator, features
from airflow_torch.hooks.lineage import describer
from airflow_torch.hooks.lineage import task as task_lineage
from airflow_torch.hooks.lineage.nodes import describe_files
from airflow_torch.operators import base
from airflow_torch.sources.listing import Source, list_source
from airflow_torch.sources.window import narrow_to_window, parse_window
from tests.support.assets import FakeAsset
from tests.support.lineage import reported
from tests.support.predict import NEW, FareNet, fare_model, saved
from tests.support.tables import Iceberg, rows
from tests.support.training import Task

FARE = {"fare": features.Numeric(["fare"])}


@pytest.fixture
def enabled(monkeypatch):
    monkeypatch.setattr(base, "is_enabled", lambda: True)


def prepare(folder, dataset, task_id="prepare", **arguments):
    with DAG("daily"):
        return PrepareOperator(
            task_id=task_id, workspace=folder / "w", dataset=dataset, features=FARE, **arguments
        )


def test_each_day_is_a_version_of_the_same_names_and_a_reused_dataset_keeps_its_builders(tmp_path):
    found = []
    for day, task_id in ((1, "prepare"), (2, "prepare"), (2, "other")):
        if not (folder := tmp_path / f"trips/day={day}").exists():
            folder.mkdir(parents=True)
            pq.write_table(rows(range(10 * day)), folder / "a.parquet")
        result = (operator := prepare(tmp_path, folder, task_id)).execute({})
        inputs, outputs = reported(operator)
        source, output = (
            inputs.pop(("file", f"{tmp_path}/trips")),
            outputs.pop(("file", f"{tmp_path}/w/datasets/daily/prepare")),
        )
        assert not inputs | outputs
        assert (source.rows, output.rows, output.version) == (10 * day, 10 * day, result["uri"])
        found.append(source.version)

    assert result["reused"]
    assert found[0] != found[1] == found[2]
    assert source.columns["fare"] == "double"


def test_a_table_of_a_catalog_goes_by_its_folder_and_its_snapshot(tmp_path, connect):
    (lake := Iceberg(tmp_path, f"file://{tmp_path}/lake")).table.append(rows(range(9)))
    conn_id = connect({"conn_type": "iceberg", "extra": {"uri": lake.uri, "catalog_name": "lake"}})
    (operator := prepare(tmp_path, f"iceberg://{conn_id}/city.trips")).execute({})

    table = reported(operator)[0]["file", lake.table.location().removeprefix("file://")]

    assert (table.version, table.rows) == (str(lake.table.current_snapshot().snapshot_id), 9)


def test_a_source_is_described_by_the_partitions_in_its_window(tmp_path):
    write_deltalake(tmp_path / "table", rows(range(9)), partition_by=["day"])
    pq.write_to_dataset(rows(range(30)), tmp_path / "files", partition_cols=["day"])
    found = {name: list_source(name, start=tmp_path, format_name=None) for name in ("table", "files")}
    window = parse_window({"day": ("2026-01-02", None)})

    table, files = describe_files(
        Source({name: narrow_to_window(one, window) for name, one in found.items()}), {}
    )

    assert (table.name, table.version, table.rows) == (("file", f"{tmp_path}/table"), "0", 6)
    assert (files.name, files.files, files.rows) == (("file", f"{tmp_path}/files"), 2, 20)
    assert table.columns["day"] == files.columns["day"] == "date32[day]"


def test_a_training_that_is_woken_reports_the_version_that_its_job_has_read(tmp_path):
    write_deltalake(tmp_path / "trips", rows(range(9)))
    pq.write_table(rows(range(4)), tmp_path / "extra.parquet")
    datasets = {"trips": str(tmp_path / "trips"), "extra": str(tmp_path / "extra.parquet")}
    training = Task(tmp_path / "code", "# open_dataset", dataset=datasets)
    result = training.run()
    write_deltalake(tmp_path / "trips", rows(range(5)), mode="append")
    training.operator._lineage.datasets.clear()  # in another process, as after a deferral

    inputs, outputs = reported(training.operator)

    assert {name: one.rows for (_, name), one in inputs.items()} == {
        datasets["trips"]: 9,
        datasets["extra"]: 4,
    }
    assert inputs["file", datasets["trips"]].version == "0"
    assert outputs["file", f"{tmp_path}/code/workspace/models/dag/train"].version == result["uri"]


def test_the_decorator_reports_as_its_operator_does(tmp_path):
    pq.write_table(rows(range(4)), file := tmp_path / "trips.parquet")
    with DAG("daily"):
        operator = task.torchrun(
            lambda: 1, task_id="train", workspace=tmp_path / "w", dataset=str(file)
        )().operator
    base.WorkspaceOperator.execute.__wrapped__(operator, Task(tmp_path).context)

    assert list(map(list, reported(operator))) == [
        [("file", str(file))],
        [("file", f"{tmp_path}/w/models/dag/train")],
    ]


def test_only_a_model_that_is_published_reaches_the_asset(tmp_path, monkeypatch):
    pq.write_table(rows(range(4)), file := tmp_path / "trips.parquet")
    prepared, asset = prepare(tmp_path, file).execute({}), FakeAsset(monkeypatch)
    uri = saved(nn.Linear(1, 1), prepared, tmp_path / "model")
    model = {"uri": str(tmp_path / "model"), "model_uri": uri, "metrics": {"loss": 1}}
    rule = {"workspace": tmp_path / "w", "model": model, "metric": "loss", "mode": "min"}
    winner, loser = (PublishOperator(task_id="publish", outlets=[Asset("fares")], **rule) for _ in range(2))
    asset.run(winner, 1)
    with pytest.raises(AirflowSkipException):
        asset.run(loser, 2)

    inputs, outputs = reported(winner)
    [(name, read)] = inputs.items()

    assert (name, list(read.columns)) == (("file", str(Path(uri).parent)), ["fare"])
    assert {name: one.version for name, one in outputs.items()} == {
        ("airflow://default", "fares"): read.version
    }
    assert reported(loser) == [inputs, {}]


def test_predictions_are_reported_in_their_destination_too(tmp_path):
    model, *_ = fare_model(tmp_path / "w")
    pq.write_table(NEW, file := tmp_path / "new.parquet")
    places = {"workspace": tmp_path / "w", "source": file, "destination": tmp_path / "scores/day=1"}
    operator = PredictOperator(task_id="predict", model=model, build=FareNet, keys="id", **places)
    operator.execute({})

    inputs, outputs = reported(operator)

    assert set(inputs) == {("file", str(file)), ("file", str(Path(model["model_uri"]).parent))}
    assert list(inputs["file", str(file)].columns) == NEW.column_names
    assert [one.rows for one in (inputs["file", str(file)], *outputs.values())] == [101] * 3
    assert "id" in outputs["file", f"{tmp_path}/scores"].columns


@pytest.mark.usefixtures("enabled")
def test_a_task_that_fails_has_inputs_and_no_output(tmp_path):
    pq.write_table(pa.table({"other": [1]}), file := tmp_path / "trips.parquet")
    operator = prepare(tmp_path, file, inlets=[Asset("file:///zones.csv")], outlets=[Asset("fares")])
    with pytest.raises(AirflowFailException, match="fare"):
        operator.execute({})

    assert list(map(set, reported(operator))) == [{("file", str(file)), ("file", "/zones.csv")}, set()]


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("fault", ["error", "silence"])
def test_a_fault_in_lineage_loses_that_part_and_fails_no_task(tmp_path, monkeypatch, fault):
    def describe_dataset(_):
        is_over.wait(30 if fault == "silence" else 0)
        raise OSError("the store is away")

    is_over = threading.Event()
    monkeypatch.setattr(describer, "describe_dataset", describe_dataset)
    monkeypatch.setattr(task_lineage, "MOST_SECONDS", 1)
    pq.write_table(rows(range(4)), file := tmp_path / "trips.parquet")

    result = (operator := prepare(tmp_path, file)).execute({})
    inputs, outputs = reported(operator)
    is_over.set()

    assert (inputs, [one.version for one in outputs.values()]) == ({}, [result["uri"]])


def test_without_the_provider_nothing_is_described(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "airflow.providers.openlineage", None)
    pq.write_table(rows(range(4)), file := tmp_path / "trips.parquet")

    assert (operator := prepare(tmp_path, file)).execute({})["rows"] == {"train": 4}
    assert not operator._lineage.is_described
