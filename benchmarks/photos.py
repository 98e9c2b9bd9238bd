"""Times randomly cropped JPEG photos through the Loader and its peers: `make bench BENCH=photos`.

All hand out shuffled uint8 batches, after a random resized crop (bilinear, antialiased) and a random flip.
From MinIO, each epoch begins with a new loader and an empty cache, and the server shares the cores.
"""

import argparse
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import simplejpeg

from airflow_torch.host.cgroups import machine_limits
from airflow_torch.training import Loader
from benchmarks import photos_data, photos_peers
from benchmarks.cache import cold_cache
from benchmarks.photos_data import BATCH_SIZE, SIZE, Photos
from benchmarks.turns import interleaved
from tests.support.stores import TOOLS, Minio, minio

OURS, LIMIT = "airflow-torch", "Bare decoder, from memory (the limit)"
CORES = machine_limits()[0]
Epochs = Callable[[], Iterable[Any]]


def rate(epochs: Epochs, photos: int) -> float:
    began, seen = perf_counter(), 0
    for batch in epochs():
        assert batch["image"].shape == (len(batch["label"]), 3, SIZE, SIZE)
        seen += len(batch["label"])
    seconds = perf_counter() - began
    if seen != photos:
        raise AssertionError(f"An epoch had {seen:,} photos, not {photos:,}.")
    return seen / seconds


def bare_rate(contents: list[bytes]) -> float:
    """Whole pictures through simplejpeg on every core, with no crop, resize or batch."""

    def decode(first: int) -> None:
        for content in contents[first::CORES]:
            simplejpeg.decode_jpeg(content)

    began = perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(decode, range(CORES)))
    return len(contents) / (perf_counter() - began)


def best_workers(files: Callable[[int], Iterable[Any]], photos: int, most: int) -> int:
    """Of a DataLoader, with 1, 1.5, 2 and more workers for each core."""
    counts = sorted({CORES * halves // 2 for halves in (2, 3, 4, 8) if halves <= 2 * most})
    rates = {count: rate(partial(files, count), photos) for count in counts}
    print("DataLoader, by its workers:", {count: round(found) for count, found in rates.items()}, flush=True)
    return max(rates, key=rates.__getitem__)


def from_disk(photos: Photos, rounds: int) -> dict[str, float]:
    paths = [str(path) for path in photos.files]
    trial = paths[: max(len(paths) // 5, 1024)]
    workers = best_workers(partial(photos_peers.dataloader, trial), len(trial), most=2)
    loaders = {
        OURS: Loader(photos.prepared, batch_size=BATCH_SIZE, augment=True),
        "DataLoader with Pillow": photos_peers.dataloader(paths, workers),
        "WebDataset": photos_peers.webdataset([str(path) for path in photos.tars], workers),
        "LitData": photos_peers.litdata(str(photos.litdata), workers),
    }
    measures = {name: partial(rate, partial(iter, one), len(paths)) for name, one in loaders.items()}
    measures[LIMIT] = partial(bare_rate, [path.read_bytes() for path in photos.files])
    return dict(zip(measures, interleaved(rounds, *measures.values()), strict=True))


def from_minio(photos: Photos, rounds: int, store: Minio, scratch: Path) -> dict[str, float]:
    client = photos_peers.s3_client(store.options)

    def key(path: Path | str) -> str:
        return str(Path(path).relative_to(photos.folder))

    def upload(path: Path) -> None:
        client.put_object(Bucket="bucket", Key=key(path), Body=path.read_bytes())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upload, filter(Path.is_file, photos.folder.rglob("*"))))
    os.sync()
    keys = list(map(key, photos.files))
    trial = keys[: max(len(keys) // 5, 1024)]
    files = partial(photos_peers.dataloader, store=store.options)
    workers = best_workers(partial(files, trial), len(trial), most=4)
    urls = [
        client.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": key(tar)})
        for tar in photos.tars
    ]

    def ours() -> Iterator[Any]:
        uri = f"{store.uri}/{key(photos.prepared)}"
        with cold_cache(scratch):
            yield from Loader(uri, batch_size=BATCH_SIZE, augment=True, storage_options=store.options)

    def litdata() -> Iterator[Any]:
        cache = tempfile.mkdtemp(dir=scratch)
        yield from photos_peers.litdata(f"{store.uri}/{key(photos.litdata)}", workers, store.options, cache)
        shutil.rmtree(cache, ignore_errors=True)

    epochs: dict[str, Epochs] = {
        OURS: ours,
        "DataLoader with Pillow": partial(files, keys, workers),
        "WebDataset": partial(photos_peers.webdataset, urls, workers),
        "LitData": litdata,
    }
    measures = [partial(rate, one, len(keys)) for one in epochs.values()]
    return dict(zip(epochs, interleaved(rounds, *measures), strict=True))


def print_table(source: str, rates: dict[str, float]) -> None:
    print(f"\n| From {source} | Photos a second | {OURS} is |\n|---|--:|--:|")
    for name, found in rates.items():
        print(f"| {name} | {found:,.0f} | {rates[OURS] / found:.2f}x |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="where the data is kept between runs; 0.4 MB for each photo"
    )
    parser.add_argument("--photos", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3, help="epochs of each loader; the median counts")
    parser.add_argument("--only", choices=["disk", "minio", "data"])
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    data = photos_data.write(given.folder, given.photos)
    mean = sum(path.stat().st_size for path in data.files) / given.photos
    print(f"\n{given.photos:,} photos of {mean / 1000:.0f} KB on {CORES} cores", flush=True)
    if given.only in (None, "disk"):
        print_table("disk", from_disk(data, given.rounds))
    if given.only is None and not (TOOLS / "minio").exists():
        print("\nThe figures from MinIO need it installed: run scripts/install-test-tools.sh.")
    elif given.only in (None, "minio"):
        with tempfile.TemporaryDirectory(dir=given.folder) as folder, minio(folder) as server:
            print_table("MinIO", from_minio(data, given.rounds, server, Path(folder)))
