"""How batches are packed for a GPU, with the CPU standing in for it. tests/gpu has the streams' part."""

from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest
import torch

from airflow_torch.loading import devices
from airflow_torch.training import Loader
from tests.support.datasets import write_dataset


@pytest.fixture
def stream(monkeypatch):
    stream, empty = Mock(device=torch.device("cpu")), torch.empty
    monkeypatch.setattr(devices, "_copy_stream", lambda _: stream)
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **rest: empty(*size, **rest))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    for module in (torch.cuda, torch.accelerator):
        monkeypatch.setattr(module, "current_stream", lambda _: stream)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    return stream


def test_packed_batches_are_those_of_the_cpu_and_each_is_its_own(tmp_path, stream):
    ids = np.arange(300)
    columns = {
        "flag": ids % 3 == 0,
        "words": [[i] * (i % 9) for i in ids],
        "empty": pa.array([[]] * 300, pa.list_(pa.int8())),
        "nested": [[[i] * (i % 3)] * (i % 4) for i in ids],
        "image": [[[i, 1], [2, 3]] for i in ids],
        **{f"wide{number}": ids / (number + 1) for number in range(70)},
    }
    narrow = pa.field("narrow", pa.int16(), metadata={"dtype": "bfloat16"})
    table = pa.table(columns).append_column(narrow, [ids.astype(np.int16)])
    dataset = write_dataset(tmp_path, {"train": table}).uri

    expected, found = (list(Loader(dataset, batch_size=7, device=device)) for device in ("cpu", "cuda"))

    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert 0 < stream.wait_event.call_count < len(found)
    assert all(one.is_contiguous() for batch in found for one in batch.values())
    assert {
        batch[name].storage_offset() * batch[name].itemsize % 256
        for batch in found
        for name in ("narrow", "flag")
    } == {0}
    product = torch.ones(1, requires_grad=True) * found[0]["narrow"]
    found[1]["narrow"].zero_()
    product.sum().backward()  # which refuses a tensor that has been changed


def test_a_transform_s_result_is_copied_after_it_and_text_stays(tmp_path, stream):
    dataset = write_dataset(tmp_path, {"train": pa.table({"text": ["a", "bb", "ccc"], "n": [1, 2, 3]})}).uri

    def measured(batch):
        return {**batch, "size": np.array(list(map(len, batch["text"])))}

    [plain] = Loader(dataset, batch_size=3, shuffle=False, device="cuda")
    [batch] = Loader(dataset, batch_size=3, shuffle=False, device="cuda", transform=measured, workers=0)

    assert plain["text"] == batch["text"] == ["a", "bb", "ccc"]
    assert batch["size"].tolist() == batch["n"].tolist() == [1, 2, 3]
    assert stream.wait_event.call_count == 2
