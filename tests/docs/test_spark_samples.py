"""Samples that need a JVM, which they share."""

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from airflow_torch.training import Loader
from tests.docs.manual import result_keys
from tests.docs.manual import samples as blocks
from tests.docs.stage import DAY, trips
from tests.support.assets import FakeAsset
from tests.support.predict import saved
from tests.support.spark import spark  # noqa: F401

samples = pytest.mark.samples
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


@samples("clusters#the-connection")
def test_the_hook(stage, spark, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", '{"conn_type": "spark", "host": "local[2,2]"}')
    spark.range(7).createOrReplaceTempView("trips")

    assert stage.run()["rows"] == 7


@samples("README#airflow-torch")
def test_the_readmes_dag_with_the_training_guides_script(stage):
    stage.write("lake/trips/part-0.parquet", trips())
    stage.write("train.py", blocks()["training#writing-a-training-script"])
    stage.run()
    *_, trained = (stage.execute(task, "fares") for task in ("rows", "shards", "train"))

    assert (trained["world_size"], trained["steps"]) == (2, 6)
    assert set(trained["stats"]) <= result_keys("stats")
    assert load_file(trained["model_uri"])["weight"].shape == (1, 2)


@samples("retraining#retraining")
def test_the_daily_retrain_publishes_its_first_model(stage, monkeypatch):
    FakeAsset(monkeypatch)
    for seed, day in enumerate(("2025-01-01", "2026-01-19", DAY)):
        stage.write(f"lake/trips/day={day}/part-0.parquet", trips(seed=seed).drop_columns("day"))
    stage.write("train.py", blocks()["training#writing-a-training-script"])
    stage.run()

    rows, *_, published = (
        stage.execute(task, "retrain_fares", force=False) for task in ("rows", "data", "train", "publish")
    )

    assert sum(rows["rows"].values()) == 1200
    assert published["contest"]["rows"] == rows["rows"]["valid"]
    assert set(published["contest"]) == result_keys("the-contest")


@samples("data#reading-data")
def test_refine_gets_the_day(stage):
    stage.write("lake/trips/part-0.parquet", table := trips())
    stage.run()
    paid = [row for row in table.to_pylist() if row["fare"] > 0 and row["day"] <= DAY]
    assert sum(stage.execute("repartition")["rows"].values()) == len(paid)


@samples("predict#predicting")
def test_predictions(stage):
    dataset, model = stage.prepared_trips(), torch.nn.Linear(2, 1)
    saved(model, dataset, stage.folder / "models/fares")
    stage.write(
        f"lake/quotes/day={DAY}/part-0.parquet",
        trips().drop_columns("day").rename_columns({"trip_id": "quote_id"}),
    )
    stage.run()
    prices = pq.read_table(stage.execute("predict", "price_quotes")["destination"]).sort_by("quote_id")

    expected = model(next(iter(Loader(dataset, batch_size=600, shuffle=False)))["x"]).squeeze(1)
    assert prices["fare"].to_pylist() == pytest.approx(expected.tolist(), abs=1e-5)
