"""The loader on a remote store, with bytes counted by the store itself."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch.datasets.prefetch import Prefetcher
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.loading import block_layout, cache_warmer, plan
from airflow_torch.loading.cache import disk
from airflow_torch.loading.cache.node_cache import MEMORY_BYTES, NodeCache
from airflow_torch.loading.loader import Loader
from tests.support.datasets import write_dataset

ROWS = 48_000
BLOCK = 60_000
NOISE = np.random.default_rng(0).bytes(BLOCK)


def table(seed=0):
    values = np.random.default_rng(seed).random(ROWS * 32)
    return pa.table({"id": np.arange(ROWS), "x": pa.FixedSizeListArray.from_arrays(values, 32)})


def stored(bucket, kind="arrow", seed=0, block_bytes=200_000):
    """The URI and the size of a new dataset."""
    rows = table(seed)
    if kind == "plain":
        with (bucket / "rows.parquet").atomic_write() as draft:
            pq.write_table(rows, draft, row_group_size=3000)
        return bucket.uri, (bucket / "rows.parquet").size()
    shards = {"train": [rows.slice(start, ROWS // 3) for start in range(0, ROWS, ROWS // 3)]}
    dataset = write_dataset(bucket.uri, shards, kind=kind, options=bucket.options, block_bytes=block_bytes)
    return dataset.uri, sum(shard.size for shard in dataset.shards("train"))


def loader(uri, bucket, **settings):
    return Loader(uri, global_batch_size=2048, storage_options=bucket.options, **settings)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def cached_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*/*-*"))


@pytest.mark.parametrize("kind", ["arrow", "parquet", "plain"])
def test_two_nodes_fetch_the_dataset_about_once_in_three_epochs(s3, bucket, tmp_path, monkeypatch, kind):
    uri, size = stored(bucket, kind)
    before, ranks = s3.sent_bytes(), []
    for rank in range(4):
        monkeypatch.setenv("AIRFLOW_TORCH_CACHE_DIR", str(tmp_path / f"node-{rank // 2}"))
        ranks.append(loader(uri, bucket, rank=rank, world_size=4))

    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            assert sorted(n for part in pool.map(ids, ranks) for n in part) == list(range(ROWS))

    fetched = (s3.sent_bytes() - before) / size
    print(f"{kind}: fetched {fetched:.3f} times the dataset")
    assert 0.99 <= fetched <= 1.2
    assert all(cached_bytes(tmp_path / f"node-{node}") < 0.65 * size for node in range(2))


def test_a_later_run_fetches_only_what_is_damaged_in_the_cache(s3, bucket, cache_folder):
    uri, size = stored(bucket)
    first = ids(loader(uri, bucket))
    cut, changed, *_ = cache_folder.glob("*/*-*")
    cut.write_bytes(cut.read_bytes()[:9])
    changed.write_bytes(changed.read_bytes()[:-999] + bytes(999))
    before = s3.sent_bytes()
    assert ids(loader(uri, bucket)) == first
    assert 200_000 < s3.sent_bytes() - before < size / 20


def test_plain_parquet_that_was_written_again_is_not_served_from_the_cache(bucket):
    for seed in (1, 2):
        uri, _ = stored(bucket, "plain", seed)
        assert next(iter(loader(uri, bucket, shuffle=False)))["x"][0].tolist() == pytest.approx(
            table(seed)["x"][0].as_py()
        )


def test_restarting_the_store_in_an_epoch_loses_nothing(s3, bucket, monkeypatch):
    uri, _ = stored(bucket)
    monkeypatch.setattr("airflow_torch.loading.plan.WINDOW_PART_ROWS", 128)
    monkeypatch.setattr(plan, "STREAMS", 16)  # or the first window would need every block
    monkeypatch.setattr("airflow_torch.loading.cache_warmer._PREFETCH_BLOCKS", 4)
    batches = iter(loader(uri, bucket, prefetch=1))
    seen = ids([next(batches)])
    s3.stop()
    restart = threading.Timer(1.5, s3.start)
    restart.start()
    seen += ids(batches)
    restart.join()
    assert sorted(seen) == list(range(ROWS))
    assert s3.sent_bytes() > 1_000_000  # the new server was needed


def test_a_damaged_shard_is_named_and_not_cached(bucket):
    uri, _ = stored(bucket)
    shard = next(entry for entry in bucket.files() if entry.location.name.endswith(".arrow")).location
    whole = shard.read_bytes()
    shard.write_bytes(whole[:5000] + bytes(99) + whole[5099:])
    with pytest.raises(DamagedDataError, match=shard.name):
        ids(loader(uri, bucket))
    shard.write_bytes(whole)
    assert sorted(ids(loader(uri, bucket))) == list(range(ROWS))


@pytest.mark.parametrize("trouble", ["small", "off", "unwritable"])
def test_a_poor_cache_only_costs_speed(s3, bucket, cache_folder, monkeypatch, caplog, trouble):
    scale = 64  # a rank's share is then twice the memory
    monkeypatch.setattr("airflow_torch.loading.cache.node_cache.MEMORY_BYTES", MEMORY_BYTES // scale)
    for module, name in [
        (cache_warmer, "_PREFETCH_BYTES"),
        (plan, "WINDOW_PART_BYTES"),
        (block_layout, "PART_BYTES"),
    ]:
        monkeypatch.setattr(module, name, getattr(module, name) // scale)
    # As beside a slow loop, the fetches are always as far ahead as they may be.
    monkeypatch.setattr(Prefetcher, "submit", lambda _, call: call())
    uri, size = stored(bucket, block_bytes=(1 << 20) // scale)
    if trouble == "unwritable":
        cache_folder.write_text("a file")
    else:
        monkeypatch.setenv("AIRFLOW_TORCH_CACHE_SIZE", "500KB" if trouble == "small" else "0")
    batches = loader(uri, bucket, rank=0, world_size=4)
    before = s3.sent_bytes()
    seen = ids(batches)
    assert len(set(seen)) == len(seen) == ROWS // 4
    assert s3.sent_bytes() - before < 1.05 * size / 4
    assert cached_bytes(cache_folder) <= (500_000 if trouble == "small" else 0)
    assert caplog.text.count("cannot keep every block") == (trouble != "off")


def test_a_cache_smaller_than_the_dataset_serves_the_second_epoch(s3, bucket, cache_folder, monkeypatch):
    rows = table().set_column(1, "x", pa.FixedSizeListArray.from_arrays(np.arange(ROWS * 32), 32))
    dataset = write_dataset(bucket.uri, {"train": rows}, options=bucket.options, block_bytes=200_000)
    monkeypatch.setenv("AIRFLOW_TORCH_CACHE_SIZE", str(rows.nbytes // 2))
    monkeypatch.setattr("airflow_torch.loading.cache.node_cache.MEMORY_BYTES", 0)
    monkeypatch.setattr("airflow_torch.loading.cache.compressor._QUEUE_BYTES", 1)
    monkeypatch.setattr("airflow_torch.loading.blocks.KEPT_BYTES", 0)
    batches = loader(dataset.uri, bucket)
    ids(batches)
    before = s3.sent_bytes()
    second = np.concatenate([batch["x"].numpy() for batch in batches])
    assert s3.sent_bytes() == before
    assert (np.sort(second, axis=0).ravel() == np.arange(ROWS * 32)).all()
    assert cached_bytes(cache_folder) <= rows.nbytes // 2


def fill(cache, numbers):
    for number in numbers:
        assert cache.get(f"{number:x}-1", lambda n=number: bytes([n]) + NOISE)[0] == number


def kept(folder):
    return {int(file.name[:-2], 16) for file in folder.glob("*/*-1")}


def last_used(folder, nanoseconds):
    for file in folder.glob("*/*-1"):
        os.utime(file, ns=(nanoseconds, nanoseconds))


def test_earlier_runs_make_room_but_this_run_keeps_its_blocks(cache_folder, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_CACHE_SIZE", "640KB")
    fill(NodeCache(), range(10))
    last_used(cache_folder, 1)
    (cache_folder / "blocks-v1/notes.txt").write_text("not ours")
    fill(NodeCache(), [0, *range(20, 40)])
    assert kept(cache_folder) == {0, *range(20, 29)}
    assert (cache_folder / "blocks-v1/notes.txt").exists()


def test_a_later_loader_leaves_the_blocks_of_its_process(cache_folder, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_CACHE_SIZE", "640KB")
    fill(NodeCache(), range(10))
    fill(NodeCache(), [20])
    assert kept(cache_folder) == set(range(10))


def test_an_older_run_keeps_its_blocks_while_it_lives(cache_folder):
    fill(NodeCache(), range(10))
    last_used(cache_folder, 5)
    [ours] = (cache_folder / "blocks-v1/runs").iterdir()
    older = ours.rename(ours.with_name("4.1"))  # with its lock

    def stores(key):
        with disk.DiskCache(cache_folder, 640_000).claim(key) as store:
            return store((b"", NOISE))

    assert not stores("aa-1")
    older.unlink()
    older.touch()  # as its end leaves it
    assert stores("aa-1")
    assert list(ours.parent.iterdir()) == [ours]


def test_memory_drops_what_was_read_before_what_waits(monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_CACHE_SIZE", "0")
    monkeypatch.setattr("airflow_torch.loading.cache.node_cache.MEMORY_BYTES", 2)
    cache, fetched = NodeCache(), []
    for step in ["warm a", "warm b", "get a", "warm c", "get b", "warm b", "warm d", "get b"]:
        call, key = step.split()
        getattr(cache, call)(key, lambda key=key: fetched.append(key) or b"x")
    assert fetched == list("abcd")


def test_overflow_ends_when_the_disk_takes_a_block_again(cache_folder):
    cache_folder.write_text("a file")
    fill(cache := NodeCache(), [1])
    assert cache.is_overflowing
    cache_folder.unlink()
    fill(cache, [2])
    assert not cache.is_overflowing


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    cache = NodeCache()
    with cache._key_lock("ab-1"), cache._lock:
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                os._exit(cache.get("ab-1", lambda: b"\7")[0])
            finally:
                os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_rank_waits_for_its_neighbours_fetch_until_that_is_killed(cache_folder):
    script = (
        "import time; from airflow_torch.loading.cache.node_cache import NodeCache\n"
        "NodeCache().get('ab-1', lambda: print(flush=True) or time.sleep(99))"
    )
    with (
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as neighbour,
        ThreadPoolExecutor(1) as pool,
    ):
        neighbour.stdout.readline()
        result = pool.submit(NodeCache().get, "ab-1", lambda: b"mine")
        time.sleep(0.3)
        waited = not result.done()
        neighbour.kill()
        assert (waited, result.result()) == (True, b"mine")
    assert sorted(os.listdir(cache_folder / "blocks-v1")) == ["ab-1", "runs", "usage"]  # noqa: PTH208


def test_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("AIRFLOW_TORCH_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    fill(NodeCache(), [1])
    assert cached_bytes(tmp_path / ".cache/airflow-torch") > BLOCK
    monkeypatch.setenv("AIRFLOW_TORCH_CACHE_SIZE", "plenty")
    with pytest.raises(ConfigurationError, match="AIRFLOW_TORCH_CACHE_SIZE"):
        NodeCache()
