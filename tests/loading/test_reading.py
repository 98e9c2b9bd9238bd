"""What the loader reads, and what it says when it cannot."""

import os
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import DamagedDataError, DataError
from airflow_torch.loading import block_layout, blocks
from airflow_torch.loading.loader import Loader
from tests.support.datasets import write_dataset


def all_ids(*loaders):
    return torch.cat([batch["id"] for loader in loaders for batch in loader]).tolist()


@pytest.fixture
def reads(monkeypatch):
    """The first id in each block that is read."""
    firsts, read = [], ShardReader.read

    def recording(*arguments):
        table = read(*arguments)
        firsts.append(table["id"][0].as_py())
        return table

    monkeypatch.setattr(ShardReader, "read", recording)
    return firsts


def test_a_rank_reads_only_its_own_blocks_and_each_once(numbered, reads):
    seen = all_ids(Loader(numbered(500, 500), batch_size=8, rank=1, world_size=4))
    assert sorted(reads) == sorted({row // 10 * 10 for row in seen})


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_resume_reads_only_what_is_left(numbered, reads, shuffle):
    dataset = numbered(3200)
    loader, resumed = (Loader(dataset, batch_size=32, shuffle=shuffle, prefetch=0) for _ in range(2))
    list(islice(loader, 90))
    resumed.load_state_dict(loader.state_dict())
    reads.clear()
    rest = all_ids(resumed)
    assert sorted(reads) == sorted({row // 10 * 10 for row in rest})


def test_files_of_1000_10_and_1_rows_on_2_ranks(tmp_path):
    for name, rows in {"a": range(1000), "b": range(1000, 1010), "c": [1010]}.items():
        pq.write_table(pa.table({"id": list(rows)}), tmp_path / f"{name}.parquet")
    loaders = [Loader(tmp_path, batch_size=32, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(all_ids(*loaders)) == list(range(1011))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_single_row_group_on_4_ranks_is_never_held_whole(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(block_layout, "PART_BYTES", 1 << 15)
    monkeypatch.setattr("airflow_torch.loading.plan.WINDOW_PART_ROWS", 1000)
    monkeypatch.setattr(blocks, "KEPT_BYTES", 1 << 20)
    monkeypatch.delattr(ShardReader, "read")
    pq.write_table(pa.table({"id": np.arange(300_001)}), tmp_path / "one.parquet")
    loaders = [
        Loader(tmp_path, batch_size=1000, shuffle=shuffle, rank=rank, world_size=4) for rank in range(4)
    ]
    files = psutil.Process().num_fds()
    seen = all_ids(islice(loaders[0], 3))
    assert psutil.Process().num_fds() <= files
    loaders[0].load_state_dict(loaders[0].state_dict())  # so that the unshuffled loop goes on too
    seen += all_ids(*loaders)
    assert (sorted(seen) if shuffle else seen) == list(range(300_001))


def test_a_file_sorted_by_label_gives_mixed_batches(tmp_path):
    pq.write_table(pa.table({"label": np.repeat([0.0, 1.0], 5000)}), tmp_path / "sorted.parquet")
    shares = [batch["label"].mean() for batch in Loader(tmp_path, batch_size=64)]
    assert np.std(shares) < 1.2 * 0.5 / 64**0.5  # as under a permutation


@pytest.mark.parametrize("kind", ["plain", "parquet"])
def test_the_window_is_sized_by_lists_in_memory_not_on_disk(tmp_path, kind):
    zeros = pa.ListArray.from_arrays(np.arange(0, 2_000_001, 5000), np.zeros(2_000_000, np.float32))
    table = pa.table({"x": zeros})
    if kind == "plain":
        pq.write_table(table, tmp_path / "sparse.parquet")
    dataset = tmp_path if kind == "plain" else write_dataset(tmp_path, {"train": table}, kind=kind)
    window_rows = Loader(dataset, batch_size=16).state_dict()["window_steps"] * 16
    assert window_rows * 20_000 < 32 << 20


@pytest.mark.parametrize("prefetch", [0, 4])
@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_a_damaged_or_missing_shard_is_named_in_the_loop(numbered, kind, prefetch):
    dataset = numbered(50, 50, kind=kind)
    shard, offset = Path(dataset.files()[1]), dataset.shards("train")[1].blocks[2].offset + 20
    loader, whole = Loader(dataset, batch_size=8, prefetch=prefetch), shard.read_bytes()
    shard.write_bytes(whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :])
    with pytest.raises(DamagedDataError, match=f"{shard.name} is damaged"):
        list(loader)
    shard.unlink()
    with pytest.raises(DamagedDataError, match=f"{shard.name} is missing"):
        list(loader)
    shard.write_bytes(whole)
    assert sorted(all_ids(loader)) == list(range(100))


def test_a_shard_that_is_changed_after_a_sound_epoch_is_checked_again(numbered, monkeypatch):
    monkeypatch.setattr(blocks, "KEPT_BYTES", 100)
    dataset = numbered(50)
    shard, block = Path(dataset.files()[0]), dataset.shards("train")[0].blocks[2]
    os.utime(shard, (0, 0))  # the kernel's stamps are coarser than this test is long
    loader, content = Loader(dataset, batch_size=8), bytearray(shard.read_bytes())
    list(loader)
    content[block.offset + block.size - 1] ^= 1
    shard.write_bytes(content)
    with pytest.raises(DamagedDataError, match="block 2 does not match its checksum"):
        list(loader)


def test_fewer_rows_than_ranks_is_refused(numbered):
    with pytest.raises(DataError, match=r"fewer rows \(3\) than there are ranks \(4\)"):
        Loader(numbered(3), batch_size=1, rank=0, world_size=4)


def test_an_empty_split_is_refused(tmp_path):
    pq.write_table(pa.table({"id": pa.array([], pa.int64())}), tmp_path / "empty.parquet")
    with pytest.raises(DataError, match=r"Split 'train' of .* is empty"):
        Loader(tmp_path, batch_size=1)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("settings", [{}, {"shuffle": False}, {"bucket_by": "items"}, {"prefetch": 0}])
def test_a_small_dataset_is_read_once_and_then_gives_the_same_batches_from_memory(
    tmp_path, monkeypatch, reads, settings
):
    table = pa.table({"id": range(1001), "items": [[row] * (row % 7) for row in range(1001)]})
    dataset = write_dataset(tmp_path, {"train": table}, block_bytes=400)

    def four_epochs():
        loader, batches = Loader(dataset, batch_size=12, rank=1, world_size=3, **settings), []
        for _ in range(4):
            reads.clear()
            batches += islice(loader, 5)
            loader.load_state_dict(loader.state_dict())
            batches += loader
        return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]

    held = four_epochs()
    assert not reads
    monkeypatch.setattr(blocks, "KEPT_BYTES", 1000)
    assert four_epochs() == held
    assert reads
