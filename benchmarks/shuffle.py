"""How near the loader's shuffle of sorted rows comes to a permutation: `python -m benchmarks.shuffle`.

It needs Debian's dataset-fashion-mnist.
"""

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from airflow_torch import features
from airflow_torch.training import Loader
from benchmarks.workloads import fashion_mnist
from tests.support.datasets import write_dataset
from tests.support.prepare import run_prepare

BATCH, SEEDS, EPOCHS = 256, 3, 3
SORTED = [(1_000_000, 32, 100), (60_000, 784, 10), (4096, 150_000, 100)]  # rows, their bytes, classes

Step = list[tuple[torch.Tensor, torch.Tensor]]  # each rank's pixels and labels


def print_classes(folder: Path) -> None:
    for rows, size, classes in SORTED:
        labels = np.arange(rows) * classes // rows
        padding = pa.FixedSizeListArray.from_arrays(np.zeros(rows * (size - 8), np.uint8), size - 8)
        dataset = write_dataset(folder / str(rows), {"train": pa.table({"y": labels, "padding": padding})})
        loaders = [
            Loader(dataset, batch_size=32, rank=rank, world_size=8, columns=["y"]) for rank in range(8)
        ]
        found = [np.mean([len(batch["y"].unique()) for batch in islice(one, 1000)]) for one in loaders]
        uniform = np.mean(
            [len(set(one)) for one in np.random.default_rng(0).permutation(labels).reshape(-1, 32)]
        )
        print(
            f"{rows:,} rows of {size:,} B, {classes} classes: {np.mean(found):.1f} in a rank's batch, "
            f"{min(found):.1f} on the worst rank, {uniform:.1f} under a permutation"
        )


def accuracy(steps: Iterable[Step], seed: int) -> float:
    """Two ranks as DDP runs them: each normalizes its own batch, and rank 0's statistics are kept."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), norm := nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * -(-60_000 // BATCH))
    for ranks in steps:
        for rank, (pixels, labels) in enumerate(ranks):
            norm.momentum = 0.0 if rank else 0.1
            (nn.functional.cross_entropy(model(pixels / 255), labels) / len(ranks)).backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    pixels, labels = map(torch.tensor, fashion_mnist("t10k"))
    return (model.eval()(pixels / 255).argmax(1) == labels).float().mean().item()


def print_accuracy(folder: Path) -> None:
    pixels, labels = fashion_mnist("train")
    pixels, labels = pixels[order := labels.argsort(kind="stable")], labels[order].astype(np.int64)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(pixels.ravel(), 784), "y": labels})
    pq.write_table(table, plain := folder / "sorted.parquet")
    prepared = run_prepare(folder, str(plain), features={name: features.Column(name) for name in "xy"})

    def loaded(dataset: object, seed: int) -> Iterator[Step]:
        loaders = [Loader(dataset, batch_size=BATCH // 2, seed=seed, rank=r, world_size=2) for r in range(2)]
        for _ in range(EPOCHS):
            for batches in zip(*loaders, strict=True):
                yield [(batch["x"], batch["y"]) for batch in batches]

    def permuted(_: None, seed: int) -> Iterator[Step]:
        random, x, y = torch.Generator().manual_seed(seed), torch.tensor(pixels), torch.tensor(labels)
        for _epoch in range(EPOCHS):
            for rows in torch.randperm(len(y), generator=random).split(BATCH):
                yield [(x[half], y[half]) for half in rows.chunk(2)]

    for name, steps, dataset in [
        ("a permutation", permuted, None),
        ("prepared", loaded, prepared),
        ("plain Parquet", loaded, plain),
    ]:
        found = [accuracy(steps(dataset, seed), seed) for seed in range(SEEDS)]
        print(f"{name}: {np.mean(found):.2%}, from {min(found):.2%} to {max(found):.2%}")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        print_classes(Path(work))
        print_accuracy(Path(work))
