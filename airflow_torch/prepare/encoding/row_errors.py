"""Tells which row is at fault, although rows are encoded a column at a time."""

from collections.abc import Callable

import pyarrow as pa

from airflow_torch.errors import AirflowTorchError, DataError


class RowError(DataError):
    """`row` is its place in the batch, for the caller to name it by."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def find_bad_row(work: Callable[[pa.RecordBatch], object], rows: pa.RecordBatch) -> int | None:
    """`work` has failed on `rows`. The first that fails by itself, or None if it takes several."""
    first = 0
    while rows.num_rows > 1:
        half = rows.num_rows // 2
        if _fails(work, rows[:half]):
            rows = rows[:half]
        elif _fails(work, rows[half:]):
            rows, first = rows[half:], first + half
        else:
            return None
    return first


def _fails(work: Callable[[pa.RecordBatch], object], rows: pa.RecordBatch) -> bool:
    try:
        work(pa.concat_batches([rows]))  # a copy, since not every transform heeds a slice's offset
    except AirflowTorchError:
        return True
    return False
