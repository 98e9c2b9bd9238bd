"""The loop that one would write by hand, and the limit: tensors that are already in memory."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.workloads import CATEGORIES, FLOATS, Workload

Batch = dict[str, torch.Tensor]
# Each call gives one epoch.
Epochs = Callable[[], Iterable[Batch]]


def pyarrow_loop(workload: Workload, parquet: Path) -> Epochs:
    random = np.random.default_rng(0)

    def windows() -> Iterator[pa.RecordBatch]:
        held: list[pa.RecordBatch] = []
        for file in random.permutation(sorted(parquet.iterdir())):
            for batch in pq.ParquetFile(file).iter_batches(workload.window_rows):
                held.append(batch)
                if sum(map(len, held)) >= workload.window_rows:
                    yield pa.concat_batches(held) if len(held) > 1 else batch
                    held = []
        if held:
            yield pa.concat_batches(held)

    def epoch() -> Iterator[Batch]:
        for window in windows():
            columns = _columns(packed(window).take(random.permutation(len(window))))
            for start in range(0, len(window), workload.batch_size):
                yield _tensors(columns, start, start + workload.batch_size)

    return epoch


def index_select(workload: Workload, parquet: Path) -> Epochs:
    """Tokens are padded beforehand, and each batch is cut to its longest row."""
    whole = {name: tensor.clone() for name, tensor in to_tensors(read_packed(parquet)).items()}

    def epoch() -> Iterator[Batch]:
        for rows in torch.randperm(len(whole["y"])).split(workload.batch_size):
            batch = {name: tensor.index_select(0, rows) for name, tensor in whole.items()}
            if "tokens" in batch:
                batch["tokens"] = batch["tokens"][:, : batch["tokens_lengths"].max()]
            yield batch

    return epoch


def packed(rows: pa.RecordBatch) -> pa.RecordBatch:
    """The columns that a batch has, with the table's numbers side by side."""
    if FLOATS[0] not in rows.schema.names:
        return rows.rename_columns({"label": "y"})
    x, categories = (
        pa.FixedSizeListArray.from_arrays(rows.select(names).to_tensor().to_numpy().ravel(), len(names))
        for names in (FLOATS, CATEGORIES)
    )
    return pa.record_batch({"x": x, "categories": categories, "y": rows["label"]})


def read_packed(parquet: Path) -> pa.Table:
    return pa.Table.from_batches(map(packed, pq.read_table(parquet).to_batches()))


def to_tensors(rows: pa.Table | pa.RecordBatch) -> Batch:
    """A column at a time, and with no copy where the layouts agree."""
    return _tensors(_columns(rows), 0, len(rows))


def _columns(rows: pa.Table | pa.RecordBatch) -> dict[str, np.ndarray | tuple[np.ndarray, np.ndarray]]:
    columns: dict[str, np.ndarray | tuple[np.ndarray, np.ndarray]] = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_fixed_size_list(column.type):
            columns[name] = column.flatten().to_numpy().reshape(len(column), -1)
        elif pa.types.is_list(column.type):
            columns[name] = column.values.to_numpy(), column.offsets.to_numpy()
        else:
            columns[name] = column.to_numpy()
    return columns


def _tensors(columns: dict[str, np.ndarray | tuple[np.ndarray, np.ndarray]], start: int, stop: int) -> Batch:
    batch = {}
    for name, column in columns.items():
        if isinstance(column, tuple):
            values, offsets = column[0], column[1][start : stop + 1]
            lengths = np.diff(offsets)
            padded = np.zeros((len(lengths), lengths.max()), values.dtype)
            padded[np.arange(padded.shape[1]) < lengths[:, None]] = values[offsets[0] : offsets[-1]]
            batch[name], batch[f"{name}_lengths"] = torch.from_numpy(padded), torch.from_numpy(lengths)
        else:
            batch[name] = torch.from_numpy(column[start:stop])
    return batch
