"""The samples of the page on text. Folders with the names of its models stand in for the hub."""

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support.text import END, ids_of, save_tokenizer

samples = pytest.mark.samples


def prepare_and_train(stage, monkeypatch, name, table):
    """The script's globals. It must have changed the weights."""
    save_tokenizer(folder := stage.folder / name)
    (before := GPT2LMHeadModel(GPT2Config(vocab_size=53, n_embd=8, n_layer=1, n_head=2))).save_pretrained(
        folder
    )
    stage.run(0, rows=stage.upstream(table))
    monkeypatch.setenv("AIRFLOW_TORCH_DATASET", stage.execute("prepare")["uri"])
    names = stage.run(1)
    after = load_file(stage.folder / "airflow-torch-output/model.safetensors")["lm_head.weight"]
    assert not torch.equal(after, before.lm_head.weight)
    return names


@samples("text#packing", "text#packing+")
def test_the_loss_covers_each_packed_token_but_the_first_of_its_document(stage, monkeypatch):
    names = prepare_and_train(
        stage, monkeypatch, "distilbert/distilgpt2", pa.table({"body": ["1 2 3", "4 5"]})
    )
    assert names["labels"].shape == (1, 1024)
    assert names["labels"][names["labels"] != -100].tolist() == [*ids_of("2 3"), END, *ids_of("5"), END]


@samples("text#chat-fine-tuning", "text#chat-fine-tuning+")
def test_the_loss_covers_only_the_answers(stage, monkeypatch):
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in [("1 2 3 4", "5"), ("6", "7 8")]
    ]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    names = prepare_and_train(stage, monkeypatch, model, pa.table({"messages": chats}))
    learnt = sorted(row[row != -100].tolist() for row in names["labels"])
    assert learnt == [[*ids_of("5"), END], [*ids_of("7 8"), END]]
