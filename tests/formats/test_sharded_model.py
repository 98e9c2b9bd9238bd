"""A model in several files opens in every later release.

`python -m tests.formats.test_sharded_model FOLDER` writes a sample.
"""

import sys
from pathlib import Path

import torch
from torch import nn

from airflow_torch import training
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.saving import ModelWriter
from airflow_torch.storage.location import Location

SAMPLE = Path(__file__).parent / "v2/sharded_model"
STATE = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.tensor([0.5, -1], dtype=torch.bfloat16)}


def write(folder):
    return ModelWriter(STATE, max_file_bytes=24).write(Location.parse(folder), ModelInputs(transform="scale"))


def test_the_sample_loads_with_its_features():
    index = Location.parse(SAMPLE / "model.safetensors.index.json")
    training.load_model(model := nn.Linear(3, 2), index.uri)
    (inputs := ModelInputs.read_beside(index)).check_saved_with(index)

    assert (model.weight.tolist(), model.bias.tolist()) == ([[0, 1, 2], [3, 4, 5]], [0.5, -1])
    assert inputs.transform == "scale"


def test_the_layout_has_not_changed_without_a_new_sample(tmp_path):
    write(tmp_path)
    written, stored = (
        {one.name: one.read_bytes() for one in place.iterdir()} for place in (tmp_path, SAMPLE)
    )
    assert written == stored


if __name__ == "__main__":
    write(sys.argv[1])
