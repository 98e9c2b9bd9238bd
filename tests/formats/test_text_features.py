"""A dataset with a stored tokenizer, and its features.json, open in every later release.

`python -m tests.formats.test_text_features FOLDER` writes a sample.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow as pa

from airflow_torch import features, open_dataset, training
from airflow_torch.inference.model_inputs import ModelInputs, trained_features
from airflow_torch.storage.location import Location
from tests.support.datasets import write_dataset
from tests.support.prepare import run_prepare
from tests.support.text import save_tokenizer

SAMPLE = Path(__file__).parent / "v2/text"


def write(folder):
    os.chdir(tempfile.mkdtemp())
    workspace = "memory://samples"  # so that the manifest names no path of the machine that wrote it
    rows = write_dataset(workspace, {"train": pa.table({"body": ["1 2", "3"]})}, kind="parquet")
    text = features.Text("body", tokenizer=save_tokenizer("tiny"), pack=3)
    dataset = open_dataset(run_prepare(workspace, rows.uri, features={"ids": text}))
    for entry in dataset.folder.files():
        entry.location.download(folder / "dataset" / entry.location.relative_to(dataset.folder))
    ModelInputs.from_manifest(dataset.manifest).write_beside(Location.parse(folder / "model.safetensors"))


def test_the_dataset_loads_with_its_tokenizer():
    [batch] = loader = training.Loader(str(SAMPLE / "dataset"), batch_size=2, shuffle=False)
    assert loader.features["ids"].tokenizer.batch_decode(batch["ids"]) == ["1 2 </s>", "3 </s> </s>"]
    assert batch["ids_positions"].tolist() == [[0, 1, 2], [0, 1, 0]]


def test_a_models_features_hold_the_tokenizer(tmp_path):
    shutil.copy(SAMPLE / "features.json", tmp_path)
    (tmp_path / "model.safetensors").touch()
    fitted = trained_features(Location.parse(tmp_path / "model.safetensors"))["ids"]
    assert fitted.encode("ids", pa.record_batch({"body": ["7"]})).to_pylist() == [[10]]


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
