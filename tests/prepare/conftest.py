import pytest

from airflow_torch.prepare import chunks, pool
from tests.support.datasets import write_dataset


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def source(tmp_path):
    """Makes an input dataset: `source(train=table_or_tables, valid=...)`."""
    return lambda **splits: write_dataset(tmp_path / "input", splits, kind="parquet").uri


@pytest.fixture
def chunk_per_block(monkeypatch):
    monkeypatch.setattr(chunks, "MIN_CHUNK_BYTES", 1)


@pytest.fixture
def in_workers(monkeypatch, chunk_per_block):
    """Treats small data as large."""
    monkeypatch.setattr(pool, "SMALL_BYTES", 0)
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)


@pytest.fixture
def lake(tmp_path):
    """A folder of plain Parquet, whose files come and go by `land`."""
    (folder := tmp_path / "lake").mkdir()
    return folder
