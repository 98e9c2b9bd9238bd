"""Other loaders, each on its own format. All get the table's numbers packed into lists, which is faster."""

import multiprocessing
import os
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from benchmarks.loader_parts.baselines import Batch, Epochs, read_packed, to_tensors
from benchmarks.workloads import Workload

# The loaders that go row by row get only the first rows of a workload.
PREFIX_ROWS = 200_000


def hugging_face(workload: Workload, parquet: Path) -> Epochs:
    import datasets

    if not (folder := _beside(parquet, "hf")).exists():
        datasets.Dataset(read_packed(parquet)).save_to_disk(folder)
    rows = datasets.load_from_disk(folder).to_iterable_dataset(num_shards=64).with_format("arrow")
    rows, epochs = rows.shuffle(seed=0, buffer_size=workload.window_rows), count()

    def epoch() -> Iterator[Batch]:
        rows.set_epoch(next(epochs))
        return map(to_tensors, rows.iter(workload.batch_size))

    return epoch


def lance(workload: Workload, parquet: Path) -> Epochs:
    """It shuffles only the order of batches."""
    from lance import write_dataset
    from lance.sampler import ShardedBatchSampler
    from lance.torch.data import LanceDataset

    if not (folder := _beside(parquet, "lance")).exists():
        write_dataset(read_packed(parquet), folder)
    batches = LanceDataset(
        str(folder),
        workload.batch_size,
        sampler=ShardedBatchSampler(0, 1, randomize=True),
        to_tensor_fn=lambda rows, **_: to_tensors(rows),
    )
    return lambda: batches


def litdata(workload: Workload, parquet: Path) -> Epochs:
    from litdata import StreamingDataLoader, StreamingDataset, optimize

    if not ((folder := _beside(parquet, "litdata")) / "index.json").exists():
        optimize(partial(_samples, parquet), [PREFIX_ROWS], str(folder), chunk_bytes="64MB", num_workers=1)
        # It leaves "spawn" set for the whole process, which would slow every DataLoader's start.
        multiprocessing.set_start_method("fork", force=True)
    batches = StreamingDataLoader(
        StreamingDataset(str(folder), shuffle=True),
        batch_size=workload.batch_size,
        num_workers=os.cpu_count(),
        collate_fn=_collate,
    )
    return lambda: batches


def torch_distributor(workload: Workload, parquet: Path) -> Epochs:
    """The loader of `train_on_dataframe`, on the file that a Spark task writes for it. It cannot shuffle."""
    from pyspark.ml.torch.data import _SparkPartitionTorchDataset
    from pyspark.sql.types import StructType

    rows, file = read_packed(parquet)[:PREFIX_ROWS], _beside(parquet, "partition")
    with pa.ipc.new_stream(str(file), rows.schema) as writer:
        writer.write_table(rows, max_chunksize=10_000)  # Spark's default
    # It only checks that it knows these types.
    schema = StructType()
    for name in rows.schema.names:
        schema.add(name, "float")
    samples = _SparkPartitionTorchDataset(str(file), schema, len(rows))
    collate = partial(_collate_lists, rows.schema.names)
    # As `_get_spark_partition_data_loader` makes it, but able to pad.
    batches = DataLoader(samples, workload.batch_size, num_workers=1, prefetch_factor=2, collate_fn=collate)
    return lambda: batches


def _beside(parquet: Path, suffix: str) -> Path:
    return parquet.with_name(f"{parquet.name}.{suffix}")


def _samples(parquet: Path, limit: int) -> Iterator[dict[str, Any]]:
    rows = read_packed(parquet)[:limit]
    columns = {name: rows[name].to_numpy() for name in rows.schema.names} | {"y": rows["y"].to_pylist()}
    for values in zip(*columns.values(), strict=True):
        yield dict(zip(columns, values, strict=True))


def _collate(samples: list[dict[str, Any]]) -> Batch:
    return _collate_lists(list(samples[0]), [list(sample.values()) for sample in samples])


def _collate_lists(names: list[str], samples: list[list[Any]]) -> Batch:
    batch = {}
    for name, values in zip(names, zip(*samples, strict=True), strict=True):
        if name == "tokens":
            batch[name] = pad_sequence(list(map(torch.from_numpy, values)), batch_first=True)
            batch["tokens_lengths"] = torch.tensor(list(map(len, values)))
        else:
            batch[name] = default_collate(values)
    return batch
