import numpy as np
import pyarrow as pa
import pytest
import torch

from airflow_torch.training import Loader
from tests.support.datasets import write_dataset

A_LONG_WHILE = 2_000_000_000  # clock cycles: about a second


@pytest.fixture
def dataset(tmp_path):
    ids = np.arange(4000)
    narrow = pa.field("narrow", pa.int16(), metadata={"dtype": "int64"})
    schema = pa.schema([("id", pa.int64()), ("words", pa.list_(pa.int32())), narrow])
    table = pa.table({"id": ids, "words": [[i] * (i % 9) for i in ids], "narrow": ids}, schema)
    table = table.append_column("flag", [ids % 3 == 0])
    for number in range(70):  # so many alike travel as one
        table = table.append_column(f"wide{number}", [ids / (number + 1)])
    return write_dataset(tmp_path, {"train": table}).uri


def batches(dataset, device):
    return Loader(dataset, batch_size=64, bucket_by="words", device=device)


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_dropped_batch_is_not_overwritten_while_the_gpu_lags_behind(dataset, own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        copies = []
        for batch in batches(dataset, "cuda"):
            torch.cuda._sleep(A_LONG_WHILE // 100)
            copies.append({name: tensor.clone() for name, tensor in batch.items()})
    torch.cuda.synchronize()

    torch.testing.assert_close(copies, list(batches(dataset, "cpu")), rtol=0, atol=0, check_device=False)


def test_a_batch_is_handed_out_while_the_gpu_is_busy(dataset):
    loader = batches(dataset, "cuda")
    list(loader)  # the allocators wait for the GPU when they grow
    torch.cuda.synchronize()
    torch.cuda._sleep(A_LONG_WHILE)
    (awake := torch.cuda.Event()).record()

    assert next(iter(loader))["id"].is_cuda
    assert not awake.query()


def test_batches_that_were_copied_together_are_as_tensors_of_their_own(dataset):
    first, *others = batches(dataset, "cuda")
    product = torch.ones(1, device="cuda", requires_grad=True) * first["narrow"]
    for batch in others:
        assert all(batch[name].is_contiguous() for name in batch)
        assert all(batch[name].data_ptr() % 256 == 0 for name in ("id", "narrow", "words", "flag"))
        batch["narrow"].zero_()

    product.sum().backward()  # which refuses a tensor that has been changed
    assert torch.equal(first["narrow"], first["id"])
