"""The photos and corpora examples, with tiny models that start from random weights, and then served."""

import base64
import json
import math
import runpy
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from airflow_torch import open_dataset
from tests.support.airflow_cli import CHECKOUT, new_home, run_dag
from tests.support.predict import predict
from tests.support.serving import serve_a_copy

pytestmark = pytest.mark.slow


def run_example(tmp_path_factory, dag_id, **form):
    """The results, and the folders that a served model must do without."""
    dags = shutil.copytree(CHECKOUT / "dags", tmp_path_factory.mktemp("example") / "dags")
    home = new_home(tmp_path_factory, dags, env={"HF_HUB_OFFLINE": "1"})
    run = run_dag(home, dag_id, {"ranks": 1, "learning_rate": 0.01, **form})
    assert run.succeeded, run.log
    return run.results, [dags, home.folder, form["model"]]


def assert_served_alike(tmp_path_factory, trained, rows, scored, **how):
    served = serve_a_copy(tmp_path_factory.mktemp("serving"), trained["model_uri"], rows, **how)
    assert served == [pytest.approx(row, abs=1e-3) for row in (*scored, scored[-1])]


def test_photos_learns_its_rare_classes_too(tmp_path, tmp_path_factory):
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic", num_labels=5)
    ResNetForImageClassification(config).save_pretrained(tmp_path)

    folder = tmp_path_factory.mktemp("photos")
    for colour, count in {"red": 100, "green": 20, "blue": 5}.items():
        (folder / colour).mkdir()
        for number in range(count):
            Image.new("RGB", (40 + number, 30), colour).save(folder / colour / f"{number}.JPG")

    results, used = run_example(
        tmp_path_factory, "photos", folder=str(folder), model=str(tmp_path), size=16, epochs=10
    )

    held_out = open_dataset(results["repartition"]).to_arrow("valid")["label"].to_pylist()
    assert Counter(held_out) == {"red": 20, "green": 4, "blue": 1}
    assert results["train"]["metrics"]["accuracy"] == 1
    assert len(load_file(results["train"]["model_uri"])["classifier.1.bias"]) == 3

    workspace = tmp_path_factory.mktemp("scores")
    result = predict(workspace, model=results["train"], source=folder, format="imagefolder")
    scored = pq.read_table(result["uri"]).to_pylist()
    assert [row.pop("label") for row in scored] == [row["predicted"] for row in scored]
    rows = [
        {"path": row.pop("path"), "content": base64.b64encode(row.pop("content")).decode()} for row in scored
    ]
    assert_served_alike(
        tmp_path_factory, results["train"], rows, scored, delete=used, extras=["huggingface", "images"]
    )


def test_photos_draws_its_own_pictures_once(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    folder = runpy.run_path(str(CHECKOUT / "dags/photos.py"))["folder"].function

    def drawn():
        return {file: file.stat().st_mtime_ns for file in Path(folder({"folder": None})).glob("*/*")}

    assert Counter(file.parent.name for file in drawn()) == {"circle": 300, "square": 100, "triangle": 40}
    assert drawn() == drawn()


def test_corpora_learns_both(tmp_path, tmp_path_factory):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    GPT2Tokenizer(vocab={token: at for at, token in enumerate(tokens)}, merges=[]).save_pretrained(tmp_path)
    torch.manual_seed(0)
    sizes = {"n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokens), **sizes)).save_pretrained(tmp_path)

    results, used = run_example(tmp_path_factory, "corpora", model=str(tmp_path), steps=40)
    trained = results["train"]

    assert trained["steps"] == 40
    for name in "ab":
        assert trained["metrics"][f"pretrained_loss_{name}"] == pytest.approx(math.log(len(tokens)), abs=0.2)
        assert 1 < trained["metrics"][f"valid_loss_{name}"] < 3.6

    rows = [{"text": "def median(data):"}, {"text": "Größe " * 40}, {"text": None}, {}, {"text": "the class"}]
    (source := tmp_path_factory.mktemp("texts") / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = predict(tmp_path_factory.mktemp("scores"), model=trained, source=source)
    scored = pq.read_table(result["uri"], columns=["loss", "tokens"]).to_pylist()
    assert [row["tokens"] for row in scored] == [16, 63, 0, 0, 8]
    assert_served_alike(tmp_path_factory, trained, rows, scored, delete=used, extras=["huggingface", "text"])
