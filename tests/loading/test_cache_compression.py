"""Compression in the node's cache, on a real disk."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch.loading.cache import codec, compressor
from airflow_torch.loading.cache.disk import DiskCache
from airflow_torch.loading.cache.node_cache import NodeCache
from airflow_torch.training.progress import ProgressTracker

BLOCK = 80_000
COUNT = 40
BUDGET = int(0.65 * COUNT * BLOCK)
FITTING = 25  # plain blocks


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_CACHE_SIZE", str(BUDGET))


def integers(number):
    return np.random.default_rng(number).integers(0, 1 << 24, BLOCK // 8).tobytes()


def floats(number):
    return np.random.default_rng(number).random(BLOCK // 4, np.float32).tobytes()


def wait_for_compression():
    for thread in threading.enumerate():
        if thread.name == "airflow-torch-compress" and thread.is_alive():
            thread.join()


def epoch(cache, make, numbers=range(COUNT)):
    """How many blocks were fetched."""
    fetched = []
    for number in numbers:
        assert cache.get(f"{number:x}-1", lambda n=number: fetched.append(n) or make(n)) == make(number)
    wait_for_compression()
    return len(fetched)


def sizes(folder):
    return [file.stat().st_size for file in folder.glob("*/*-1")]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.binary(max_size=20), st.integers(0, 3000), st.integers(0, 7))
def test_any_length_comes_back(unit, count, extra):
    for content in (unit * count + bytes(extra), integers(0)[: 8 * count + extra]):
        assert codec.unpack(*(codec.pack_compressed(content) or codec.pack_plain(content))) == content


def test_a_small_cache_comes_to_hold_everything(cache_folder, caplog):
    caplog.set_level("INFO")
    cache = NodeCache()
    assert [epoch(cache, integers), epoch(cache, integers), epoch(NodeCache(), integers)] == [COUNT, 0, 0]
    assert sum(sizes(cache_folder)) <= int((cache_folder / "blocks-v1/usage").read_text()) <= BUDGET
    assert max(sizes(cache_folder)) > BLOCK  # no more were compressed than had to be
    stats = ProgressTracker(None, dict).totals()
    assert stats["cache_compressed_blocks"] == sum(size < BLOCK for size in sizes(cache_folder))
    assert stats["cache_compression_ratio"] > 2
    assert "blocks compressed" in caplog.text
    assert "cannot keep" not in caplog.text


def test_nothing_is_compressed_while_there_is_room(cache_folder):
    epoch(NodeCache(), integers, range(20))
    assert min(sizes(cache_folder)) > BLOCK
    assert "cache_compressed_blocks" not in ProgressTracker(None, dict).totals()


def test_random_floats_are_left_alone(cache_folder):
    epoch(NodeCache(), floats)
    assert min(sizes(cache_folder)) > BLOCK
    assert compressor.compression_stats.blocks == 0 < compressor.compression_stats.skipped


def test_one_block_that_shrinks_starts_no_scan_of_those_that_do_not(monkeypatch):
    monkeypatch.setattr(compressor, "_MAX_MISSES", 4)
    epoch(cache := NodeCache(), floats, range(FITTING))
    epoch(cache, integers, [98, 99])
    assert compressor.compression_stats.skipped == 4


def test_room_is_made_for_a_block_that_does_not_shrink(cache_folder):
    epoch(cache := NodeCache(), integers, range(FITTING))
    epoch(cache, floats, [99])
    assert DiskCache(cache_folder, BUDGET).read_plain("63-1") == floats(99)
    assert not cache.is_overflowing


def test_the_end_of_the_process_stops_a_scan(monkeypatch):
    def slow(content):
        assert threading.current_thread().daemon
        began.set()
        compressor._exiting.wait(10)

    began = threading.Event()
    monkeypatch.setattr(compressor, "_exiting", threading.Event())
    monkeypatch.setattr(codec, "pack_compressed", slow)
    epoch(cache := NodeCache(), floats, range(FITTING))
    cache.get("63-1", lambda: floats(99))
    assert began.wait(10)
    compressor._stop()
    wait_for_compression()
    assert compressor.compression_stats == compressor.CompressionStats(skipped=1)


def test_the_reader_does_not_wait_and_an_error_is_reported(monkeypatch, caplog):
    was_read = threading.Event()

    def failing(content):
        was_read.wait()
        raise OSError("no memory")

    monkeypatch.setattr(codec, "pack_compressed", failing)
    cache = NodeCache()
    try:
        assert all(cache.get(f"{n:x}-1", lambda n=n: integers(n)) == integers(n) for n in range(COUNT))
    finally:
        was_read.set()
    assert epoch(cache, integers) == 0
    assert ProgressTracker(None, dict).totals()["cache_compression_errors"] == 1
    assert "no memory" in caplog.text


def test_caches_that_share_a_folder_swap_under_each_other(cache_folder):
    caches = [NodeCache() for _ in range(4)]
    orders = [np.roll(np.arange(COUNT), 10 * rank).tolist() * 2 for rank in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(epoch, caches, [integers] * 4, orders))
    assert epoch(NodeCache(), integers) == 0
    assert sum(sizes(cache_folder)) <= int((cache_folder / "blocks-v1/usage").read_text()) <= BUDGET


def test_a_kill_in_a_swap_leaves_the_plain_block(cache_folder):
    epoch(NodeCache(), integers, [1])
    script = (
        "import os, pathlib, sys; from airflow_torch.loading.cache import codec, disk\n"
        "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)\n"
        "cache = disk.DiskCache(pathlib.Path(sys.argv[1]), 1 << 30)\n"
        "cache.swap('1-1', codec.pack_compressed(cache.read('1-1')))"
    )
    assert subprocess.run([sys.executable, "-c", script, cache_folder]).returncode == -9
    assert DiskCache(cache_folder, BUDGET).read_plain("1-1") == integers(1)
    assert [epoch(NodeCache(), integers), epoch(NodeCache(), integers)] == [COUNT - 1, 0]
    assert not list(cache_folder.glob("*/*.partial"))


@pytest.mark.parametrize("place", [0, 4, 7, 10, 24, 30, 9000])
def test_a_damaged_compressed_entry_is_not_served(place):
    stored = bytearray(b"".join(codec.pack_compressed(integers(0))))
    stored[place] ^= 0x55
    assert codec.unpack(bytes(stored[:24]), bytes(stored[24:])) is None
