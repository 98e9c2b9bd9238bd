"""Plain Parquet on a store that is not the local disk. fsspec's local:// stands for one."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import DamagedDataError
from airflow_torch.loading.block_layout import BlockSlice
from airflow_torch.loading.cache_warmer import CacheWarmer
from airflow_torch.loading.plan import Sampling
from airflow_torch.loading.split_blocks import SplitBlocks
from airflow_torch.sources.open_dataset import open_dataset
from airflow_torch.storage.location import Location

ROWS = 2000  # in a row group


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("airflow_torch.datasets.reader._PAGE_BYTES", 8192)
    return tmp_path / "rows"


def write(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    values = np.full(3 * ROWS, value)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 1), "xs": values, "y": values})
    pq.write_table(table, file, row_group_size=ROWS, compression="none", use_dictionary=False)
    os.utime(file, (value, value))
    return file.stat().st_size


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_file_written_again_at_the_same_size_is_not_mixed_in(folder, cache_folder, is_cached):
    size = write(folder / "a.parquet", 1.0)
    dataset = open_dataset(f"local://{folder}")
    reader = blocks_of(dataset).blocks[0][0] if is_cached else dataset.readers("train")[0]
    reader.read(0)
    cached = set(cache_folder.glob("*/*-*"))
    assert write(folder / "a.parquet", 2.0) == size
    with pytest.raises(DamagedDataError, match="has changed"):
        reader.read(1)
    assert set(cache_folder.glob("*/*-*")) == cached


def blocks_of(uri):
    return SplitBlocks([dataset := open_dataset(uri)], "train", dataset.schema, Sampling())


def test_a_store_without_marks_is_read_but_a_short_reply_is_not(folder, monkeypatch):
    write(folder / "a.parquet", 1.0)
    (file := Location.parse(f"memory://{folder}/a.parquet".replace("///", "//"))).upload(folder / "a.parquet")
    reader = blocks_of(file.uri).blocks[0][0]
    assert reader.read(0).num_rows == ROWS
    monkeypatch.setattr(Location, "read_bytes", lambda *_: b"cut")
    with pytest.raises(DamagedDataError, match="sent 3 bytes for 8,192"):
        reader.read(1)
    file.remove()


@pytest.mark.parametrize("columns", [["x"], ["y", "day"], ["x", "xs", "y"]])
def test_the_chosen_columns_are_read_ahead_and_no_others(folder, monkeypatch, columns):
    for day in "ab":
        write(folder / f"day={day}/a.parquet", 1.0)
    split = blocks_of(f"local://{folder}")
    warmed, read = set(), set()
    monkeypatch.setattr(split.cache, "warm", lambda key, _: warmed.add(key))
    pieces = [[BlockSlice(block, 0, ROWS) for block in range(6)]]
    warmer = CacheWarmer(split, split.cache, columns, pieces, lambda: False)
    monkeypatch.setattr(warmer._pool, "submit", lambda call, *arguments: call(*arguments))
    warmer.before_read(0)
    warmer.close()

    for reader, index in split.blocks:
        reader.read(index, columns)  # the footers are known from here on
    monkeypatch.setattr(ShardReader, "_bytes", lambda self, span: read.add(span.key) or self.fetch(span))
    for reader, index in split.blocks:
        reader.read(index, columns)
    assert warmed == read
