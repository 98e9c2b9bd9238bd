"""What a run and the Trainer make of a loader's transform and of its lists."""

import pyarrow as pa
import pytest
import torch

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


def test_the_trainer_s_model_gets_a_packed_row_s_positions_and_no_text():
    ids, positions = torch.tensor([[5, 6, 7]]), torch.tensor([[0, 1, 0]])
    batch = {"input_ids": ids, "input_ids_positions": positions, "source": ["web"]}

    inputs = Collator(None, ["input_ids", "attention_mask", "position_ids"])(batch)

    assert inputs == {"input_ids": ids, "position_ids": positions}
