"""What a run and the Trainer make of a loader's transform and of its lists."""

import pyarrow as pa
import pytest
import torch
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding

from airflow_torch import training
from airflow_torch.training.integrations.hf_batches import Collator
from tests.support.datasets import write_dataset


@pytest.mark.parametrize(
    "shaped",
    [lambda b: b, lambda b: (b["text"], b["n"]), lambda b: {"inputs": b}],
    ids=["dict", "tuple", "nested"],
)
def test_evaluate_weights_by_rows_whatever_a_transform_returns(tmp_path, monkeypatch, shaped):
    monkeypatch.chdir(tmp_path)
    dataset = write_dataset(tmp_path, {"train": pa.table({"text": list("abcdefg"), "n": range(7)})}).uri

    def mean(batch):
        return (batch[1] if isinstance(batch, tuple) else batch.get("inputs", batch)["n"]).double().mean()

    with training.start() as run:
        loader = run.loader(dataset=dataset, batch_size=5, transform=shaped, workers=0)
        assert run.evaluate(loader, mean) == pytest.approx(3)


@pytest.mark.parametrize("kind", ["none", "padding", "causal", "own"])
def test_packed_text_keeps_its_documents_apart_and_its_end_tokens_in_the_loss(kind):
    ids, positions, labels = torch.tensor([[[5, 9, 6, 9]], [[0, 1, 0, 1]], [[-100, 9, -100, 9]]])
    collators = {
        "none": None,
        "padding": DataCollatorWithPadding(None),
        "causal": DataCollatorForLanguageModeling(None, mlm=False),
        "own": lambda rows: {"input_ids": rows[0]["input_ids"][None], "attention_mask": 1, "labels": labels},
    }
    collate = Collator(collators[kind], ["input_ids", "attention_mask", "position_ids", "labels"])

    inputs = collate({"input_ids": ids, "input_ids_positions": positions})

    torch.testing.assert_close(inputs, {"input_ids": ids, "position_ids": positions, "labels": labels})
