"""Samples that make tasks. Those that need a cluster, a database or a real GPU are only built."""

from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
from airflow.sdk import Asset
from airflow.sdk.definitions.asset import AssetAll
from PIL import Image

from airflow_torch import TorchrunOperator, open_dataset
from airflow_torch.launch.registry import choose_launcher
from airflow_torch.training import Loader
from tests.docs.manual import result_keys
from tests.docs.stage import trips
from tests.nvml.conftest import install  # noqa: F401

samples = pytest.mark.samples


def whole(result):
    return next(iter(Loader(result, batch_size=1000, shuffle=False)))


@samples("prepare#features")
def test_features(stage):
    stage.run(rows=stage.upstream(trips()))
    result = stage.execute("prepare")

    assert {name: tuple(values.shape) for name, values in whole(result).items()} == {
        "x": (600, 2),
        "zones": (600, 2),
        "y": (600,),
    }
    assert set(result) == {*result_keys("datasets"), "drift"}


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


@samples("launching#a-function-in-place-of-a-script")
def test_a_sweep_of_a_function(stage):
    names = stage.run()

    assert stage.task("pick_best", "tuning").upstream_task_ids == {"train"}
    values = [names["train"].function(rate, stage.dags["tuning"].params) for rate in (0.001, 0.1)]
    best = names["pick_best"].function(values)
    assert best["learning_rate"] == 0.1
    assert best["loss"] < 0.01


@samples("retraining#comparing-logged-metrics")
def test_assets_chain_the_dags(stage, capsys):
    names = stage.run()
    model = Asset("fare-model")

    assert stage.task("publish", "retrain_fares").outlets == [model]
    assert stage.dags["deploy_fares"].timetable.asset_condition == AssetAll(model)
    assert stage.task("publish", "retrain_fares").upstream_task_ids == {"train"}
    names["deploy"].function({model: [SimpleNamespace(extra={"model_uri": uri}) for uri in ("old", "new")]})
    assert capsys.readouterr().out.endswith("new\n")


@samples("operating#cleaning-up")
def test_a_cleanup_keeps_what_is_new(stage):
    dataset = stage.prepared_trips()
    stage.run()
    result = stage.execute("cleanup", "tidy")

    assert set(result) == result_keys("cleanup")
    assert (result["folders"], open_dataset(dataset).rows["train"]) == (0, 600)
    assert sum(result["kept"].values()) == 2


@samples("launching#launching-training")
def test_a_script_gets_its_dataset_and_an_output_folder(stage):
    dataset = stage.write("lake/trips/part-0.parquet", trips()).parent
    stage.write("fares/train.py", "import sys; open(sys.argv[4] + '/data.txt', 'w').write(sys.argv[2])")
    stage.run()
    result = stage.execute("train")

    assert result["world_size"] == 2
    assert Path(result["output_uri"], "data.txt").read_text() == str(dataset)


@samples("data#databases", "faults#retries-stops-and-hangs", "training#strategies")
def test_the_operators_accept_the_samples_arguments(stage):
    stage.run(0)
    assert stage.rendered("repartition").options["numPartitions"] == 8

    stage.run(1)
    assert stage.rendered("train").hang_timeout == 600

    stage.run(2)
    assert stage.rendered("chosen", strategy="fsdp").strategy == "fsdp"
    assert stage.rendered("fixed").strategy.averaging_frequency == 10


@samples("clusters#running-on-spark")
def test_a_clusters_settings_reach_each_task(stage):
    stage.run()

    assert [task.spark_conn_id for task in stage.dags["fares"].tasks] == ["spark", "spark"]


@samples("slurm#training-on-slurm")
def test_the_slurm_request(stage):
    stage.run()

    options = choose_launcher(stage.rendered("train").launcher, None).settings.options
    assert options == {"partition": "gpu", "time": "240", "cpus-per-task": "64", "mem": "400G", "qos": "high"}


@samples("kubernetes#training-on-kubernetes")
def test_the_kubernetes_request(stage):
    stage.run()

    settings = choose_launcher(stage.rendered("train").launcher, None).settings
    assert settings.resources == {"cpu": "64", "memory": "400Gi"}
    assert settings.pod["spec"]["tolerations"][0]["key"] == "nvidia.com/gpu"


@samples("gpus#training-on-gpus", "gpus#waiting-without-a-worker-slot")
def test_the_sensor_finds_the_gpus_of_a_fake_driver(stage, install):  # noqa: F811
    install(4)
    stage.run(0)
    assert stage.rendered("train").gpus_per_node == 4

    sensor = stage.run(1, train=(train := TorchrunOperator(task_id="train", script="train.py")))["free"]
    assert train.upstream_task_ids == {"free"}
    assert sensor.poke({})


@samples("mlflow#mlflow")
def test_one_default_gives_both_tasks_the_mlflow_connection(stage):
    stage.run()

    assert [task.mlflow_conn_id for task in stage.dags["tracked"].tasks] == ["mlflow", "mlflow"]
    assert stage.task("publish", "tracked").mlflow_alias == "champion"
