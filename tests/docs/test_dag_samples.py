"""Samples that make tasks. Those that need no JVM and no torchrun are executed too."""

import io
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from airflow.sdk import Asset
from airflow.sdk.definitions.asset import AssetAll
from PIL import Image

from airflow_torch import TorchrunOperator, open_dataset
from airflow_torch.launch.config import LaunchConfig
from airflow_torch.training import Loader
from tests.docs.manual import result_keys
from tests.docs.stage import trips
from tests.nvml.conftest import install  # noqa: F401

samples = pytest.mark.samples


def whole(result):
    return next(iter(Loader(result, batch_size=1000, shuffle=False)))


def launch(task):
    """The operator's own checks of what it would start."""
    return LaunchConfig.checked(vars(task)), task._work({}).program


@samples("README#airflow-torch")
def test_the_readmes_dag(stage):
    stage.write("train.py", "")
    stage.run()
    stage.results["rows"] = stage.upstream(trips()).output

    assert stage.task("shards", "fares").upstream_task_ids == {"rows"}
    batch = whole(stage.execute("shards", "fares"))
    assert (batch["x"].shape, batch["y"].dtype) == ((600, 2), torch.float32)
    assert launch(stage.rendered("train", "fares"))[0].nproc_per_node == 2


@samples("prepare#prepare-from-columns-to-tensors")
def test_features(stage):
    stage.run(rows=stage.upstream(trips()))
    result = stage.execute("prepare")

    assert {name: tuple(values.shape) for name, values in whole(result).items()} == {
        "x": (600, 2),
        "zones": (600, 2),
        "y": (600,),
    }
    assert set(result) == result_keys("datasets")


@samples("prepare#your-own-transform")
def test_a_transform(stage):
    stage.run(rows=stage.upstream(pa.table({"text": ["good", "no"], "stars": [5, 1]})))

    assert whole(stage.execute("prepare", max_length=3))["bytes"].tolist() == [list(b"goo"), list(b"no\0")]


@samples("prepare#files-that-rows-point-to")
def test_fetched_images(stage):
    Image.new("RGB", (9, 5), (10, 20, 30)).save(file := stage.folder / "cat.png")
    stage.run(rows=stage.upstream(pa.table({"image": [str(file)] * 2, "label": [0, 1]})))

    pixels = whole(stage.execute("prepare"))["pixels"]
    assert (pixels.shape, pixels[1, 63, 63].tolist()) == ((2, 64, 64, 3), [10, 20, 30])


@samples("migrating#petastorm+")
def test_petastorms_arrays(stage):
    matrices = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    for matrix, stream in zip(matrices, streams := [io.BytesIO() for _ in matrices], strict=True):
        np.save(stream, matrix)
    table = pa.table({"id": range(4), "matrix": [stream.getvalue() for stream in streams]})
    stage.write("lake/petastorm/part-0.parquet", table)
    stage.write("lake/petastorm/_common_metadata", "no rows")
    stage.run()

    assert whole(stage.execute("prepare"))["matrix"].tolist() == matrices.tolist()


@samples("repartition#repartition", "sources#conll", "storage#databases")
def test_sources_are_planned(stage, monkeypatch):
    stage.write("lake/trips/part-0.parquet", trips())
    stage.run(0)
    assert stage.rendered("repartition")._plan().refine_kwargs == {"day": "2026-01-20"}

    for split in ("train", "dev"):
        stage.write(f"ner/{split}.conll", "Oslo B-LOC\n")
    stage.run(1)
    assert set(stage.rendered("sentences")._plan().source.listings) == {"train", "valid"}

    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", "postgres://reader@127.0.0.1/shop")  # nothing connects
    stage.run(2)
    jdbc = stage.rendered("repartition")._plan().source.jdbc
    assert (jdbc["url"], jdbc["numpartitions"]) == ("jdbc:postgresql://127.0.0.1/shop", "8")


@samples("launching#launching-training", "existing-scripts#scripts-that-you-already-have")
def test_a_scripts_arguments(stage):
    script = stage.write("fares/train.py", "")
    stage.run(0, shards=stage.upstream(trips()))
    _, program = launch(stage.rendered("train", epochs=7))
    assert (program.target, program.args[:2]) == (str(script), ["--epochs", "7"])

    stage.run(1)
    assert launch(stage.rendered("train"))[1].code == str(script.parent)


@samples("clusters#running-on-a-cluster")
def test_a_clusters_settings_reach_each_task(stage):
    stage.write("fares/train.py", "")
    stage.run()

    assert {task.spark_conn_id for task in stage.dags["fares"].tasks} == {"spark"}
    request, _ = launch(stage.task("train", "fares"))
    assert (request.on_spark, request.nnodes, request.nproc_per_node) == (True, 2, 4)


@samples("strategies#choosing-a-strategy")
def test_strategies(stage):
    stage.write("train.py", "")
    stage.run()

    assert launch(stage.rendered("chosen", strategy="fsdp"))[0].strategy == {"name": "fsdp"}
    assert launch(stage.rendered("fixed"))[0].strategy["averaging_frequency"] == 10


@samples("gpus#gpus", "gpus#waiting-without-a-worker-slot", "spark-hook#gpus")
def test_gpus_on_a_pretend_driver(stage, install, capsys):  # noqa: F811
    install(4)
    stage.write("train.py", "")
    stage.run(0)
    request, _ = launch(stage.rendered("train"))
    assert (request.nproc_per_node, request.min_gpu_memory) == (4, 20 * 2**30)

    sensor = stage.run(1, train=(train := TorchrunOperator(task_id="train", script="train.py")))["free"]
    assert train.upstream_task_ids == {"free"}
    assert sensor.poke({})

    capsys.readouterr()
    stage.run(2)
    assert capsys.readouterr().out.count("Pretend A100") == 4


@samples("functions#functions-and-sweeps")
def test_a_sweep_of_a_function(stage):
    names = stage.run()

    assert stage.task("pick_best", "tuning").upstream_task_ids == {"train"}
    values = [names["train"].function(rate, stage.dags["tuning"].params) for rate in (0.001, 0.1)]
    best = names["pick_best"].function(values)
    assert best["learning_rate"] == 0.1
    assert best["loss"] < 0.01


@samples("functions#sweeps")
def test_a_sweep_of_a_script(stage):
    stage.write("data/trips/part-0.parquet", trips())
    stage.run()

    assert open_dataset(stage.execute("prepare", "rates")).rows == {"train": 600}
    sweep = stage.task("train", "rates")
    assert (sweep.upstream_task_ids, len(sweep.expand_input.value["args"])) == ({"prepare"}, 3)


@samples("predict#predict")
def test_the_functions_of_a_prediction(stage):
    loader = Loader(stage.prepared_trips(), batch_size=7)
    stage.run()
    task = stage.rendered("predict", "price_quotes")

    assert task.predict(task.build(loader.features), next(iter(loader)))["fare"].shape == (7,)
    assert task.destination.endswith("day=2026-01-20")


@samples("ui#assets")
def test_assets_chain_the_dags(stage, capsys):
    names = stage.run()
    model = Asset("fare-model")

    assert stage.task("publish", "retrain_fares").outlets == [model]
    assert stage.dags["deploy_fares"].timetable.asset_condition == AssetAll(model)
    assert stage.task("publish", "retrain_fares").upstream_task_ids == {"train"}
    names["deploy"].function({model: [SimpleNamespace(extra={"model_uri": uri}) for uri in ("old", "new")]})
    assert capsys.readouterr().out.endswith("new\n")


@samples("cleanup#cleaning-up-a-workspace")
def test_a_cleanup_keeps_what_is_new(stage):
    dataset = stage.prepared_trips()
    stage.run()
    result = stage.execute("cleanup", "tidy")

    assert set(result) == result_keys("cleanup")
    assert (result["folders"], open_dataset(dataset).rows["train"]) == (0, 600)
    assert sum(result["kept"].values()) == 2
