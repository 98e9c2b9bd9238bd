"""The samples of the guide to images."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.docs.stage import trips
from tests.support.spark import spark  # noqa: F401

samples = pytest.mark.samples


@pytest.mark.slow
@pytest.mark.usefixtures("spark")
@samples("images#from-a-folder-to-batches", "images#training-on-them")
def test_a_folder_of_pictures_is_learnt(stage, monkeypatch):
    for number in range(40):
        file = stage.write(f"data/pets/{('cat', 'dog')[number % 2]}/{number}.jpg", "")
        colour = np.roll([200, 40 + number, 40], number % 2)
        Image.new("RGB", (60, 45), tuple(colour)).save(file)
    stage.write("data/pets/cat/broken.jpg", "<html>")
    stage.run()
    stage.execute("rows", "pets")
    monkeypatch.setenv("AIRFLOW_TORCH_DATASET", stage.execute("data", "pets")["uri"])
    stage.run(1)

    lines = (stage.folder / "airflow-torch-output" / "metrics.jsonl").read_text().splitlines()
    losses = [row["valid_loss"] for line in lines if "valid_loss" in (row := json.loads(line)["metrics"])]
    assert len(losses) == 3
    assert losses[-1] < 0.1


@samples("images#a-transform-of-your-own")
def test_a_transform_gets_text(stage, capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1024")  # so that one worker is started
    stage.write("data/trips.parquet", trips(512))

    assert stage.run()["batch"]["size"].tolist() == [5] * 256
    assert capsys.readouterr().out.splitlines() == ["torch.Size([256])"] * 2
