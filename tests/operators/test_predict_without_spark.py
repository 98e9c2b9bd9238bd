"""The operator on plain files, where it starts no JVM."""

import json
import os
import shutil
from datetime import date

import pyarrow as pa
import pyarrow.csv
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
import torch
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import PredictOperator, SparkTorchHook, load_predictor
from airflow_torch.errors import DataError
from airflow_torch.prepare import pool
from airflow_torch.sources import pieces
from tests.support.predict import NEW, FareNet, fare_model, predict

WRITERS = {
    "parquet": pq.write_table,
    "orc": pyarrow.orc.write_table,
    "csv": pyarrow.csv.write_csv,
    "jsonl": lambda rows, file: file.write_text("\n".join(map(json.dumps, rows.to_pylist()))),
}


class SparkStartedError(Exception):
    pass


@pytest.fixture(autouse=True)
def no_spark(monkeypatch):
    def session(*_, **__):
        raise SparkStartedError

    monkeypatch.setattr(SparkTorchHook, "session", session)


@pytest.fixture(scope="module")
def fares(tmp_path_factory):
    result, *_ = fare_model(tmp_path_factory.mktemp("fares"))
    return {"model": result, "build": FareNet}


def by_day(folder, ending):
    for day, rows in (("2024-05-01", NEW[:60]), ("2024-05-02", NEW[60:])):
        (folder / f"day={day}").mkdir(parents=True)
        WRITERS[ending](rows, folder / f"day={day}/rows.{ending}")
    return folder


def assert_as_served(scored, fares):
    wanted = load_predictor(**fares).predict(NEW.to_pylist())["prediction"].to_pylist()
    assert scored.sort_by("id")["prediction"].to_pylist() == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("ending", WRITERS)
def test_each_format_gives_what_a_predictor_does(fares, tmp_path, ending):
    result = predict(tmp_path / "w", source=by_day(tmp_path / "in", ending), keys=["id", "day"], **fares)

    assert_as_served(scored := pq.read_table(result["uri"]), fares)
    assert scored.sort_by("id")["day"].to_pylist() == [date(2024, 5, 1)] * 60 + [date(2024, 5, 2)] * 41


def test_a_large_source_is_scored_in_workers(fares, tmp_path, monkeypatch):
    def with_process(model, batch):
        return {"prediction": model(**batch), "process": torch.full((len(batch["x"]),), os.getpid())}

    monkeypatch.setattr(pool, "SMALL_BYTES", 0)
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    monkeypatch.setattr(pieces, "_LARGEST_TASK_BYTES", 1 << 16)

    result = predict(tmp_path / "w", source=by_day(tmp_path / "in", "csv"), predict=with_process, **fares)

    assert_as_served(scored := pq.read_table(result["uri"]), fares)
    assert len(set(scored["process"].to_pylist()) - {os.getpid()}) == 2


def test_a_failure_names_the_row_and_leaves_nothing(fares, tmp_path):
    km = pa.array(["1"] * 77 + ["far"] + ["2"] * 23)
    pq.write_table(NEW.set_column(1, "km", km), source := tmp_path / "rows.parquet")

    with pytest.raises(DataError, match=r"The row with id 77 cannot be scored.*column 'km'.*'far'"):
        predict(tmp_path / "w", source=source, keys="id", **fares)
    with pytest.raises(AirflowFailException, match="build is needed"):
        predict(tmp_path / "w", source=source, model=fares["model"])
    assert not list((tmp_path / "w").rglob("*.parquet"))


def test_a_model_that_is_replaced_during_scoring_fails_with_a_retry(tmp_path):
    result, *_ = fare_model(tmp_path / "model")

    def replacing(model, batch):
        shutil.copy(result["model_uri"], tmp_path / "next").replace(result["model_uri"])
        return model(**batch)

    with pytest.raises(DataError, match="changed while the rows were being scored"):
        predict(
            tmp_path / "w",
            source=by_day(tmp_path / "in", "csv"),
            model=result,
            build=FareNet,
            predict=replacing,
        )


@pytest.mark.parametrize(
    "arguments",
    [
        {"refine": lambda rows: rows},
        {"spark_conf": {"spark.sql.session.timeZone": "Europe/Oslo"}},
        {"source_schema": "id BIGINT"},
        {"options": {"mode": "permissive"}},
    ],
)
def test_what_is_left_to_spark(fares, tmp_path, arguments):
    with pytest.raises(SparkStartedError):
        predict(tmp_path / "w", source=by_day(tmp_path / "in", "jsonl"), **fares, **arguments)


def test_the_tab_shows_the_folder_that_pyarrow_reads(fares, tmp_path):
    source = by_day(tmp_path / "in", "parquet")
    operator = PredictOperator(task_id="t", workspace=tmp_path / "w", source=source, **fares)

    result = operator.execute({})

    assert operator._report._body(60_000)["uri"] == result["uri"]
