"""The node's cache on MinIO: waiting for data from a slow store, and a budget below the dataset's size.

python -m benchmarks.cache [waiting budget codecs] [--rows N] [--repeats 5]
"""

import argparse
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from airflow_torch import open_dataset
from airflow_torch.loading.cache import compressor
from airflow_torch.loading.cache.node_cache import CACHE_DIR, CACHE_SIZE
from airflow_torch.loading.loader import Loader
from benchmarks.cache_proxy import delaying_proxy
from benchmarks.workloads import CATEGORIES, FLOATS, WORKLOADS, write_packed
from tests.support.datasets import write_dataset
from tests.support.stores import Minio, minio

BATCH_SIZE = WORKLOADS["table"].batch_size
STEP_SECONDS = 0.010
DELAY_SECONDS = 0.030
BUDGET = 0.65
_SHARD_ROWS = 250_000


def table_shards(rows: int) -> list[pa.Table]:
    """The table workload with its own types: 32 float32, 8 int64 and a label."""
    shards = []
    for start in range(0, rows, _SHARD_ROWS):
        table = WORKLOADS["table"].make(start, min(rows, start + _SHARD_ROWS))
        packed = {
            name: _lists(np.stack([table[column].to_numpy() for column in columns], axis=1))
            for name, columns in (("x", FLOATS), ("categories", CATEGORIES))
        }
        shards.append(pa.table({**packed, "y": table["label"]}))
    return shards


def _lists(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def upload(store: Minio, shards: list[pa.Table]) -> tuple[str, int]:
    """The URI and the size of an uncompressed dataset."""
    dataset = write_dataset(store.uri, {"train": shards}, options=store.options)
    return dataset.uri, sum(shard.size for shard in dataset.shards("train"))


@contextmanager
def cold_cache(folder: Path, budget: int | str = "50GiB") -> Iterator[Path]:
    cache = Path(tempfile.mkdtemp(dir=folder))
    os.environ.update({CACHE_DIR: str(cache), CACHE_SIZE: str(budget)})
    compressor.compression_stats = compressor.CompressionStats()
    try:
        yield cache
    finally:
        shutil.rmtree(cache, ignore_errors=True)


def waiting_share(loader: Loader) -> float:
    """The part of the epoch after the first batch that is spent asking for the next."""
    batches, waited = iter(loader), 0.0
    next(batches)
    began = time.perf_counter()
    while True:
        time.sleep(STEP_SECONDS)  # a step on a GPU leaves the cores and the GIL free
        asked = time.perf_counter()
        batch = next(batches, None)
        waited += time.perf_counter() - asked
        if batch is None:
            return waited / (time.perf_counter() - began)


def waiting(store: Minio, uri: str, folder: Path, repeats: int) -> None:
    shares: dict[str, list[float]] = {"default": [], "prefetch=0": []}
    with delaying_proxy(store.endpoint, DELAY_SECONDS) as endpoint:
        options = {**store.options, "endpoint_url": endpoint}
        for _ in range(repeats):
            for name, settings in zip(shares, ({}, {"prefetch": 0}), strict=True):
                with cold_cache(folder):
                    loader = Loader(uri, batch_size=BATCH_SIZE, storage_options=options, **settings)
                    shares[name].append(waiting_share(loader))
    for name, found in shares.items():
        print(f"waiting, {name}: {median(found):.1%} ({min(found):.1%} to {max(found):.1%})", flush=True)


def epoch_digest(loader: Loader) -> str:
    state = xxhash.xxh3_128()
    for batch in loader:
        for tensor in batch.values():
            state.update(tensor.numpy())
    return state.hexdigest()


def finish_compressing() -> None:
    """Or blocks that still wait in memory would pass for cached ones."""
    for thread in threading.enumerate():
        if thread.name == "airflow-torch-compress":
            thread.join()


def two_epochs(
    store: Minio, uri: str, size: int, folder: Path, budget: int
) -> tuple[list[str], dict[str, Any]]:
    with cold_cache(folder, budget) as cache:
        digests, figures = [], {}
        for epoch in (1, 2):
            # A new one, since a loader keeps a small dataset in memory.
            loader = Loader(uri, batch_size=BATCH_SIZE, storage_options=store.options)
            loader.set_epoch(epoch - 1)
            before, began = store.sent_bytes(), time.perf_counter()
            digests.append(epoch_digest(loader))
            finish_compressing()
            figures[f"epoch {epoch} seconds"] = time.perf_counter() - began
            figures[f"epoch {epoch} fetched"] = (store.sent_bytes() - before) / size
        figures["blocks on disk"] = len(list(cache.glob("*/*-*"))) / len(loader._split.blocks)
        figures["on disk"] = sum(file.stat().st_size for file in cache.glob("*/*")) / size
        return digests, figures | compressor.compression_stats.stats()


def budget(store: Minio, name: str, uri: str, size: int, folder: Path, repeats: int) -> None:
    runs: dict[str, list[dict[str, Any]]] = {"ample": [], f"{BUDGET:.0%}": []}
    digests = set()
    for _ in range(repeats):
        for found, share in zip(runs.values(), (2, BUDGET), strict=True):
            epochs, figures = two_epochs(store, uri, size, folder, int(share * size))
            digests.add(tuple(epochs))
            found.append(figures)
    print(f"{name}, {size / 1e6:.0f} MB; batches equal bit for bit in every run: {len(digests) == 1}")
    for label, found in runs.items():
        medians = ", ".join(f"{key} {median(run[key] for run in found):.4g}" for key in found[0])
        most = max(run["epoch 2 fetched"] for run in found)
        print(f"  cache {label}: {medians}; epoch 2 fetched at most {most:.4g}", flush=True)


def codecs(folder: Path, rows: int, repeats: int) -> None:
    """Each workload from a warm local disk, as each `compression` stores it."""
    for name, workload in WORKLOADS.items():
        count = workload.rows * rows // WORKLOADS["table"].rows
        uris = {c: write_packed(name, folder, count, compression=c) for c in ("none", "auto", "lz4", "zstd")}
        seconds: dict[str, list[float]] = {codec: [] for codec in uris}
        for _ in range(repeats):
            for codec, uri in uris.items():
                loader, began = Loader(uri, batch_size=workload.batch_size), time.perf_counter()
                assert sum(len(batch["y"]) for batch in loader) == count
                seconds[codec].append(time.perf_counter() - began)
        sizes = {c: sum(shard.size for shard in open_dataset(uri).shards("train")) for c, uri in uris.items()}
        for codec in uris:
            slower = median(seconds[codec]) / median(seconds["none"])
            print(f"{name}, {codec}: size {sizes[codec] / sizes['none']:.2f}, epoch {slower:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["waiting", "budget", "codecs"])
    parser.add_argument("--rows", type=int, default=WORKLOADS["table"].rows)
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    if unknown := set(given.parts) - {"waiting", "budget", "codecs"}:
        parser.error(f"there is no part {unknown.pop()!r}")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "codecs" in given.parts:
            codecs(folder, given.rows, given.repeats)
        if given.parts == ["codecs"]:
            return
        with minio(folder) as store:
            uri, size = upload(store, table_shards(given.rows))
            if "waiting" in given.parts:
                waiting(store, uri, folder, given.repeats)
            if "budget" in given.parts:
                budget(store, "table", uri, size, folder, given.repeats)
                floats = np.random.default_rng(0).standard_normal((given.rows // 4, 32), np.float32)
                noise = upload(store, [pa.table({"x": _lists(floats)})])
                budget(store, "random floats", *noise, folder, given.repeats)


if __name__ == "__main__":
    main()
