"""The three workloads, as plain Parquet and as the packed datasets that PrepareOperator makes of it.

python -m benchmarks.workloads FOLDER [table images tokens] [--rows N]
"""

import argparse
import gzip
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FLOATS = [f"f{number}" for number in range(32)]
CATEGORIES = [f"c{number}" for number in range(8)]

_FILES = 8
_GROUP_ROWS = 1 << 16
_FASHION = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    batch_size: int
    window_rows: int  # the shuffle window of the loaders that take one
    make: Callable[[int, int], pa.Table]  # rows `start` to `stop`

    def features(self) -> dict[str, Any]:
        """For PrepareOperator."""
        from airflow_torch import features

        label = {"y": features.Column("label")}
        if self.name == "table":
            numbers = features.Numeric(FLOATS, standardize=False)
            return {"x": numbers, "categories": features.Categorical(CATEGORIES), **label}
        column = "image" if self.name == "images" else "tokens"
        return {column: features.Column(column), **label}


def _table(start: int, stop: int) -> pa.Table:
    random, rows = np.random.default_rng(start), stop - start
    floats = {name: random.standard_normal(rows, np.float32) for name in FLOATS}
    categories = {name: random.integers(0, 1000, rows) for name in CATEGORIES}
    return pa.table({**floats, **categories, "label": (floats["f0"] + floats["f1"] > 0).astype(np.float32)})


def _images(start: int, stop: int) -> pa.Table:
    """Past 60,000 rows, the images repeat."""
    pixels, labels = fashion_mnist("train")
    rows = np.arange(start, stop) % len(labels)
    images = pa.FixedSizeListArray.from_arrays(pixels[rows].ravel(), 784)
    return pa.table({"image": images, "label": labels[rows].astype(np.int64)})


def _tokens(start: int, stop: int) -> pa.Table:
    random, rows = np.random.default_rng(start), stop - start
    offsets = np.concatenate([[0], random.integers(5, 257, rows).cumsum()]).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, random.integers(1, 50_000, offsets[-1], np.int32))
    return pa.table({"tokens": tokens, "label": random.integers(0, 2, rows)})


@cache
def fashion_mnist(part: str) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and labels of "train" or "t10k"."""
    if not _FASHION.exists():
        raise SystemExit(f"This benchmark reads {_FASHION}. Run: apt-get install dataset-fashion-mnist")
    pixels = gzip.decompress((_FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((_FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 784)
    return images, np.frombuffer(labels, np.uint8, offset=8)


# Each is too large for the loader to keep in memory.
WORKLOADS = {
    "table": Workload("table", 2_000_000, 1024, 131_072, _table),
    "images": Workload("images", 480_000, 256, 16_384, _images),
    "tokens": Workload("tokens", 1_200_000, 64, 32_768, _tokens),
}


def write_parquet(name: str, folder: Path, rows: int | None = None, files: int = _FILES) -> Path:
    """A folder of Parquet files inside `folder`. What an earlier call wrote is kept."""
    workload = WORKLOADS[name]
    rows = rows or workload.rows
    target = folder.absolute() / f"{name}-{rows}-in-{files}"
    if not target.exists():
        draft = target.with_name(f"{target.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for number in range(files):
            first, stop = rows * number // files, rows * (number + 1) // files
            with pq.ParquetWriter(draft / f"part-{number:03d}.parquet", workload.make(0, 1).schema) as writer:
                for start in range(first, stop, _GROUP_ROWS):
                    writer.write_table(workload.make(start, min(start + _GROUP_ROWS, stop)))
        draft.rename(target)
    return target


def write_packed(name: str, folder: Path, rows: int | None = None, **arguments: Any) -> str:
    """The `uri` of the prepared dataset. `arguments` go to PrepareOperator, which reuses earlier work."""
    from airflow_torch import PrepareOperator

    operator = PrepareOperator(
        task_id="prepare",
        dataset=str(write_parquet(name, folder, rows)),
        features=WORKLOADS[name].features(),
        **{"workspace": str(folder.absolute() / "workspace"), **arguments},
    )
    return operator.execute({})["uri"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    for chosen in given.names:
        print(chosen, write_packed(chosen, given.folder, given.rows))
