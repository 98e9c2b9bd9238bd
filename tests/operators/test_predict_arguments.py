"""What is refused before Spark starts, and what the reuse key covers."""

import json

import pyarrow.parquet as pq
import pytest
import torch
from airflow.sdk.exceptions import AirflowFailException
from safetensors.torch import load_file, save_file

from airflow_torch import PredictOperator, SparkTorchHook
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.saving import ModelWriter
from airflow_torch.prepare.transform import Transform
from airflow_torch.storage.location import Location
from tests.support.datasets import write_dataset
from tests.support.predict import NEW, predict


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(SparkTorchHook, "session", lambda *_, **__: pytest.fail("Spark was started"))
    (tmp_path / "in").mkdir()
    pq.write_table(NEW, tmp_path / "in/new.parquet")
    (model := tmp_path / "model.safetensors").write_bytes(b"weights")
    return {"model": model, "build": lambda fitted, **_: None, "source": tmp_path / "in"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"model_uri": None}}, "a training result that has a model"),
        ({"build": "models.Net"}, "build must be a function"),
        ({"predict": lambda batch: 0}, "predict must take the model, a batch"),
        ({"keys": []}, "keys must be a column's name"),
        ({"batch_size": "0"}, "batch_size must be at least 1"),
        ({"source": {"train": "a.csv"}}, "there are no splits"),
        ({"destination": "scores"}, "an absolute path or a URI"),
    ],
)
def test_bad_arguments(tmp_path, arguments, change, message):
    with pytest.raises(AirflowFailException, match=message):
        predict(tmp_path / "w", **arguments | change)


def test_a_missing_transform_and_encoded_rows(tmp_path, arguments):
    with pytest.raises(AirflowFailException, match="is a prepared dataset"):
        predict(tmp_path / "w", **arguments | {"source": write_dataset(tmp_path, {"train": NEW}).uri})
    ModelInputs(transform="tokenize").write_beside(Location.parse(arguments["model"]))
    with pytest.raises(AirflowFailException, match="went through the transform tokenize"):
        predict(tmp_path / "w", **arguments)


def test_weights_beside_the_features_of_another_model(tmp_path, arguments):
    model, weights = arguments["model"], {"w": torch.ones(1)}
    ModelWriter(weights).write(Location.parse(model).parent, ModelInputs({}, NEW.schema))
    ModelWriter(weights).write(
        Location.parse(newer := tmp_path / "new/model.safetensors").parent, ModelInputs()
    )
    file, operator = tmp_path / "features.json", PredictOperator(task_id="t", **arguments)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2, sort_keys=True))
    assert operator._config().inputs.schema == NEW.schema

    newer.replace(model)
    with pytest.raises(AirflowFailException, match=r"saved with another features\.json.*Copy both"):
        predict(tmp_path / "w", **arguments)
    file.rename(aside := tmp_path / "aside")
    with pytest.raises(AirflowFailException, match=r"none lies beside it. Copy both"):
        predict(tmp_path / "w", **arguments)
    save_file(weights, model)  # with no digest
    assert operator._config().inputs == ModelInputs()
    aside.rename(file)
    assert operator._config().inputs.schema == NEW.schema


def test_equal_models_have_equal_bytes(tmp_path):
    file, weights, contents = tmp_path / "model.safetensors", {"größe": torch.ones(1)}, set()
    for _ in range(12):
        ModelWriter(weights).write(Location.parse(file).parent, ModelInputs({}, NEW.schema))
        contents.add(file.read_bytes())

    assert len(contents) == 1
    assert load_file(file) == weights


def test_other_transform_kwargs_than_trainings_are_refused(arguments):
    def scale(batch, a=0, b=0):
        return batch

    def unlabelled(batch, a=0, b=0):
        return batch

    def plan(inputs, transform, **kwargs):
        inputs.write_beside(Location.parse(arguments["model"]))
        operator = PredictOperator(task_id="t", transform=transform, transform_kwargs=kwargs, **arguments)
        return operator._config().inputs

    scaled = ModelInputs({}, NEW.schema, "scale", Transform(scale, {"a": 1, "b": {2}}).kwargs_digest)
    for function in (scale, unlabelled):
        assert plan(scaled, function, b={2}, a=1) == scaled
        for kwargs in ({"a": 1, "b": {3}}, {"a": 1}, {}):
            with pytest.raises(ConfigurationError, match="prepared by scale with other transform_kwargs"):
                plan(scaled, function, **kwargs)
    assert plan(scaled, lambda batch: scale(batch, a=2)) == scaled
    for unknown in (ModelInputs({}, NEW.schema, "scale"), ModelInputs({}, NEW.schema)):
        assert plan(unknown, scale, a=5) == unknown


def test_a_destination_that_a_glob_would_find(tmp_path, arguments):
    def plan(source, folder):
        places = {"source": tmp_path / source, "destination": tmp_path / folder}
        return PredictOperator(task_id="t", **arguments | places)._config()

    for source, folder in {"*/*.parquet": "scores", "i*": "into/scores", "**/*.parquet": "a/b"}.items():
        with pytest.raises(ConfigurationError, match="lies in the source"):
            plan(source, folder)
    assert plan("*/*.parquet", "a/b")
    assert plan("*/new*.parquet", "scores")


def test_a_destination_that_would_harm_other_files(tmp_path, arguments):
    pq.write_table(NEW, tmp_path / "predictions.parquet")
    refusals = {"": "was not written by airflow-torch", "model.safetensors": "is a file", "in/x": "lies in"}
    for folder, message in refusals.items():
        with pytest.raises(AirflowFailException, match=message):
            predict(tmp_path / "w", destination=tmp_path / folder, **arguments)


def test_whatever_moves_a_prediction_changes_the_reuse_key(arguments):
    def key(**change):
        operator = PredictOperator(task_id="t", **arguments | change)
        return operator._config().reuse_key(operator._spark_hook().settings())

    changes = [
        {},
        {"build": lambda fitted: 1},
        {"build_kwargs": {"size": 2}},
        {"predict": lambda model, batch: 1},
        {"transform": lambda batch: batch},
        {"refine": lambda rows: rows},
        {"keys": "id"},
        {"batch_size": 3},
    ]
    keys = [key(**change) for change in changes]
    assert key() == keys[0]
    arguments["model"].write_bytes(b"other weights")
    assert len({None, *keys, key()}) == len(changes) + 2
    assert key(prefetch_files="note") is None


def test_a_cluster_is_asked_for_a_gpu_for_each_task(arguments):
    conf = {"spark.master": "spark://127.0.0.1:9"}
    settings = (
        PredictOperator(task_id="t", gpus_per_node="2", spark_conf=conf, **arguments)._spark_hook().settings()
    )

    assert settings.master == conf["spark.master"]
    assert settings.conf == {"spark.executor.resource.gpu.amount": "2", "spark.task.resource.gpu.amount": "1"}
