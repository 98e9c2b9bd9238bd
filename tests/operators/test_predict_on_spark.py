"""The operator on real Spark. It is one module so that it shares one JVM, and its workers' torch."""

import os
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from airflow.sdk.exceptions import AirflowFailException
from pyspark import TaskContext
from safetensors.torch import load_file

from airflow_torch import SparkTorchHook, features, open_dataset
from airflow_torch.datasets.commit import dataset_result
from airflow_torch.errors import DataError, UserCodeError
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.saving import ModelWriter
from airflow_torch.prepare.file_access import has_remote_rows
from airflow_torch.storage.location import Location
from tests.support.datasets import write_dataset
from tests.support.predict import NEW, FareNet, fare_model, predict
from tests.support.prepare import run_prepare
from tests.support.spark import repartition

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


@pytest.fixture(scope="module")
def spark():
    # One core, so that few workers import torch. A task may fail once, as on a cluster.
    with SparkTorchHook(spark_conf={"spark.master": "local[1,2]"}).session() as session:
        yield session


@pytest.fixture(scope="module")
def fares(tmp_path_factory):
    """The operator's arguments, and the model's own output on the loader's batch of the same rows."""
    folder = tmp_path_factory.mktemp("fares")
    result, model, batch = fare_model(folder)
    assert {0, 1} < set(batch["zones"][:, 0].tolist()) & set(batch["zones"][:, 1].tolist())
    pq.write_table(NEW, source := folder / "new.parquet")
    with torch.no_grad():
        wanted = model(*(batch[name] for name in ("x", "zones", "words", "words_lengths", "stops")))
    return {"model": result, "build": FareNet, "source": source, "keys": "id"}, wanted


def assert_predicted(table, wanted):
    table = table.sort_by("id")
    assert table["id"].to_pylist() == list(range(101))
    torch.testing.assert_close(torch.tensor(table["prediction"].to_pylist()), wanted)


def test_101_rows_give_the_models_own_101_predictions(spark, fares, tmp_path):
    def build(fitted, notes):
        with Path(notes).open("a") as stream:
            print(os.getpid(), torch.get_num_threads(), file=stream)
        return FareNet(fitted)

    arguments, wanted = fares
    rows = NEW.append_column("at", pa.array([datetime(2024, 5, 1, tzinfo=UTC)] * 101))
    rows = rows.append_column("a.price", pa.array([Decimal("1.50")] * 101))
    source = write_dataset(tmp_path, {"train": rows[:70], "valid": rows[70:]}, kind="parquet")
    arguments = arguments | {
        "source": dataset_result(source, reused=False),
        "refine": lambda rows: rows.repartition(6),
        "build": build,
        "build_kwargs": {"notes": tmp_path / "built"},
        "keys": ["id", "at", "a.price", "zone"],
        "batch_size": 8,
        "reuse": True,
    }

    result = predict(tmp_path / "w", **arguments)

    assert (result["rows"], result["reused"]) == ({"train": 101}, False)
    assert_predicted(table := pq.read_table(result["uri"]), wanted)
    assert table.sort_by("id").drop_columns("prediction").equals(rows.select(arguments["keys"]))
    assert_predicted(open_dataset(result).to_arrow(), wanted)
    assert_predicted(spark.read.parquet(result["uri"]).toArrow(), wanted)
    builds = Counter((tmp_path / "built").read_text().splitlines())
    assert len(builds) < len(open_dataset(result).files()) == 6
    assert {(count, worker.split()[1]) for worker, count in builds.items()} == {(1, "1")}
    assert predict(tmp_path / "w", **arguments) == result | {"reused": True, "rows_built": 0}


def test_without_spark_the_result_is_the_same(fares, tmp_path):
    odd = {
        "at": pa.array([datetime(2024, 5, 1, tzinfo=UTC)] * 101, pa.timestamp("ns", "Europe/Oslo")),
        "small": pa.array([1] * 101, pa.uint8()),
        "name": pa.array(["a"] * 101).dictionary_encode(),
    }
    (folder := tmp_path / "in/day=2024-05-01").mkdir(parents=True)
    pq.write_table(pa.table(NEW.to_pydict() | odd), folder / "rows.parquet")
    arguments = fares[0] | {"source": folder.parent, "keys": None}

    ways = (predict(tmp_path / "w", **arguments, **way) for way in ({}, {"refine": lambda rows: rows}))
    here, on_spark = (pq.read_table(result["uri"]) for result in ways)

    assert here.equals(on_spark)


def test_a_model_in_several_files_is_reused_until_one_changes(fares, tmp_path):
    arguments, wanted = fares
    original = Location.parse(arguments["model"]["model_uri"])
    writer = ModelWriter(load_file(original.uri), max_file_bytes=200)
    index = writer.write(Location.parse(tmp_path / "model"), ModelInputs.read_beside(original))
    arguments = arguments | {"model": index.parent.uri, "reuse": True}

    result = predict(tmp_path / "w", **arguments)

    assert_predicted(pq.read_table(result["uri"]), wanted)
    assert result["model_uri"] == index.uri
    assert predict(tmp_path / "w", **arguments)["reused"]
    [shard] = tmp_path.glob("model/model-00002-*")
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert not predict(tmp_path / "w", **arguments)["reused"]


def test_csv_and_a_destination(spark, fares, tmp_path):
    arguments, wanted = fares
    pyarrow.csv.write_csv(NEW.set_column(4, "month", padded(NEW["month"])), source := tmp_path / "new.csv")
    (destination := tmp_path / "scores").mkdir()
    (destination / "_README").write_text("theirs")
    arguments = arguments | {"source": source, "keys": None, "destination": destination, "reuse": True}

    predict(tmp_path / "w", **arguments | {"refine": lambda rows: rows.where("id < 5")})
    result = predict(tmp_path / "w", **arguments)

    assert_predicted(table := pq.read_table(destination), wanted)
    assert table.column_names == [*NEW.column_names, "prediction"]
    assert table["month"].type == pa.string()
    assert spark.read.parquet(str(destination)).count() == 101
    assert sorted(file.name for file in destination.iterdir()) == ["_README", "predictions.parquet"]

    (file := Path(result["destination"])).unlink()
    assert predict(tmp_path / "w", **arguments)["reused"]
    pq.write_table(pq.read_table(file), file)  # now it is someone else's
    with pytest.raises(AirflowFailException, match="not written by airflow-torch"):
        predict(tmp_path / "w", **arguments)


def test_by_default_rows_are_scored_again_and_the_same_scores_are_the_same_input(fares, tmp_path):
    def shifted(model, batch):
        return batch["stops"] + int((tmp_path / "shift").read_text())

    def run(shift):
        (tmp_path / "shift").write_text(shift)
        result = predict(tmp_path / "w", **fares[0], predict=shifted)
        prepared = run_prepare(tmp_path / "w", result, features={"p": features.Numeric("prediction")})
        reused = [one["reused"] for one in (result, prepared, repartition(tmp_path / "w", source=result))]
        return min(pq.read_table(result["uri"])["prediction"].to_pylist()), reused

    assert [run("1"), run("2"), run("2")] == [(1, [False] * 3), (2, [False] * 3), (2, [False, True, True])]


def test_an_output_with_no_finite_number_is_not_published(fares, tmp_path):
    with pytest.raises(DataError, match="'prediction' is NaN or infinite in all 101 rows"):
        predict(tmp_path, **fares[0], predict=lambda _, batch: batch["x"] * torch.nan)
    assert not list(tmp_path.rglob("*.parquet"))


def test_rows_from_elsewhere_name_local_files_only_in_prefetch_folders(fares, tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    arguments = fares[0] | {
        "source": None,
        "sql": f"SELECT 1 AS id, '{tmp_path}/file' AS file",
        "prefetch_files": "file",
        "transform": lambda batch: {"stops": [len(file) for file in batch["file"].to_pylist()]},
        "predict": lambda _, batch: batch["stops"],
    }
    with pytest.raises(AirflowFailException, match="add its folder to prefetch_folders"):
        predict(tmp_path / "w", **arguments)
    result = predict(tmp_path / "w", prefetch_folders=tmp_path, **arguments)

    assert pq.read_table(result["uri"])["prediction"].to_pylist() == [3]
    assert has_remote_rows(open_dataset(result))


def padded(months):
    return pa.array([month and f"{month:02}" for month in months.to_pylist()])


def test_no_rows_and_a_wrong_key(fares, tmp_path):
    with pytest.raises(DataError, match="it has no rows after refine"):
        predict(tmp_path, **fares[0], refine=lambda rows: rows.where("id < 0"))
    with pytest.raises(AirflowFailException, match=r"keys names 'idd'.*Did you mean 'id'"):
        predict(tmp_path, **fares[0] | {"keys": "idd"})
    assert not list(tmp_path.rglob("*.parquet"))


def test_a_retried_task_repeats_no_row_and_a_failed_job_changes_nothing(fares, tmp_path):
    def failing(model, batch, attempts):
        task = TaskContext.get()
        if task.partitionId() == 1 and task.attemptNumber() < attempts and len(batch["x"]) < 40:
            (tmp_path / "failed").touch()
            raise RuntimeError("the last batch")
        return model(*(batch[name] for name in ("x", "zones", "words", "words_lengths", "stops")))

    arguments, wanted = fares
    arguments = arguments | {"predict": failing, "batch_size": 40, "destination": tmp_path / "scores"}
    arguments["refine"] = lambda rows: rows.repartition(2)

    result = predict(tmp_path / "w", predict_kwargs={"attempts": 1}, **arguments)
    assert (tmp_path / "failed").exists()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.parquet")}
    with pytest.raises(UserCodeError, match=r"predict raised RuntimeError.'the last batch'"):
        predict(tmp_path / "w", predict_kwargs={"attempts": 2}, **arguments)

    assert {file: file.read_bytes() for file in tmp_path.rglob("*.parquet")} == before
    assert_predicted(pq.read_table(result["uri"]), wanted)
    assert_predicted(pq.read_table(tmp_path / "scores"), wanted)


def test_a_missing_input_column_is_named_with_the_likely_one(fares, tmp_path):
    with pytest.raises(AirflowFailException, match=r"needs the column 'note'.*Did you mean 'notes'"):
        predict(tmp_path, **fares[0], refine=lambda rows: rows.withColumnRenamed("note", "notes"))
