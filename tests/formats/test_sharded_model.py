"""A model in several files, and one with a record, open in every later release.

`python -m tests.formats.test_sharded_model FOLDER` writes a sample.
"""

import sys
from pathlib import Path

import torch
from torch import nn

from airflow_torch import training
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.inference.saving import ModelWriter
from airflow_torch.masking import SecretFinder
from airflow_torch.packaging.function_capture import capture_function
from airflow_torch.storage.location import Location

SAMPLE = Path(__file__).parent / "v2/sharded_model"
RECORDED = Path(__file__).parent / "v2/recorded_model"
STATE = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.tensor([0.5, -1], dtype=torch.bfloat16)}
SIZES = {"inputs": 3, "unused": 0}


class Line(nn.Linear):
    def __init__(self, features, outputs, token=None):
        super().__init__(SIZES["inputs"], len(outputs))


def write(folder):
    build = capture_function(Line, {"outputs": range(2), "token": "not-a-real-one"}, SecretFinder())
    record = ModelRecord(build, provenance={"step": 7, "metrics": {"loss": 0.5}})
    writer, inputs = ModelWriter(STATE, max_file_bytes=24), ModelInputs(transform="scale")
    return writer.write(Location.parse(folder), inputs, record, {"config.json": b"{}"})


def test_the_sample_loads_with_its_features():
    index = Location.parse(SAMPLE / "model.safetensors.index.json")
    training.load_model(model := nn.Linear(3, 2), index.uri)
    (inputs := ModelInputs.read_beside(index)).check_saved_with(index)

    assert (model.weight.tolist(), model.bias.tolist()) == ([[0, 1, 2], [3, 4, 5]], [0.5, -1])
    assert (inputs.transform, ModelRecord.read_beside(index)) == ("scale", ModelRecord())


def test_the_recorded_sample_builds_its_module():
    record = ModelRecord.read_beside(Location.parse(RECORDED / "model.safetensors.index.json"))
    build, kwargs = record.build.load("build", {"token": None})
    training.load_model(model := build({}, **kwargs), RECORDED)

    assert (type(model).__name__, model.weight.tolist()) == ("Line", [[0, 1, 2], [3, 4, 5]])
    assert (record.provenance["metrics"], record.files) == ({"loss": 0.5}, ["config.json"])


def test_the_layout_has_not_changed_without_a_new_sample(tmp_path):
    write(tmp_path)
    written, stored = (
        {one.name: one.read_bytes() for one in place.iterdir()} for place in (tmp_path, RECORDED)
    )
    assert written == stored


if __name__ == "__main__":
    write(sys.argv[1])
