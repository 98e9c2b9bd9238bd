import torch

from airflow_torch.datasets.columns.to_numpy import LENGTHS_SUFFIX
from airflow_torch.training.integrations.hf_batches import Collator


def test_without_a_collator_a_model_that_takes_a_mask_gets_one():
    batch = {
        "input_ids": torch.tensor([[5, 0, 7], [6, 0, 0]]),
        f"input_ids{LENGTHS_SUFFIX}": torch.tensor([3, 1]),
    }

    assert Collator(None, ["input_ids", "attention_mask"])(batch)["attention_mask"].tolist() == [
        [1, 1, 1],
        [1, 0, 0],
    ]
    assert list(Collator(None, ["input_ids"])(batch)) == ["input_ids"]
