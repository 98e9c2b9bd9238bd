import numpy as np
import pyarrow as pa
import pytest

from airflow_torch.loading import plan
from tests.support.datasets import write_dataset


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)


@pytest.fixture
def small_windows(monkeypatch):
    """So that a few hundred rows take many windows."""
    monkeypatch.setattr(plan, "WINDOW_PART_ROWS", 4)


@pytest.fixture
def numbered(tmp_path):
    """Writes a dataset whose one column, `id`, counts its rows. A block has 10 of them."""

    def write(*shard_rows, kind="arrow"):
        ids = np.split(np.arange(sum(shard_rows)), np.cumsum(shard_rows)[:-1])
        shards = [pa.table({"id": part}) for part in ids]
        return write_dataset(tmp_path, {"train": shards, "valid": shards[0]}, kind=kind, block_bytes=80)

    return write
