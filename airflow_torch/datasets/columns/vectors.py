"""Spark ML vectors. They stay as Spark stores them, dense or sparse, until a few rows are needed in full."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.limits import check_row_bytes
from airflow_torch.errors import DataError

_FIELDS = ["type", "size", "indices", "values"]
_SPARSE, _DENSE = 0, 1
_SLICE_VALUES = 2 << 20


def is_vector(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind) or kind.num_fields != len(_FIELDS) or kind.names != _FIELDS:
        return False
    form, size, indices, values = (field.type for field in kind)
    if not all(pa.types.is_list(part) or pa.types.is_large_list(part) for part in (indices, values)):
        return False
    are_integers = all(map(pa.types.is_integer, (form, size, indices.value_type)))
    return are_integers and pa.types.is_floating(values.value_type)


@dataclass(frozen=True)
class Vectors:
    size: int  # 0 where all are null
    is_null: np.ndarray  # (rows,)
    lengths: np.ndarray  # (rows,) the stored values of each
    indices: np.ndarray  # (sum of lengths,)
    values: np.ndarray  # (sum of lengths,) float64

    @classmethod
    def of(cls, array: pa.StructArray) -> "Vectors":
        size, (forms, _, indices, values) = size_of(array), array.flatten()
        lengths, is_sparse = _lengths(values), forms.fill_null(_DENSE).to_numpy() == _SPARSE
        steps, given = _steps(lengths), indices.flatten().fill_null(-1).to_numpy()
        if (_lengths(indices) != lengths * is_sparse).any() or ((given < 0) | (given >= size)).any():
            raise _bad_indices(size)
        places = steps.astype(np.int32)
        places[np.repeat(is_sparse, lengths)] = given
        if ((np.diff(places) <= 0) & (steps[1:] > 0)).any():
            raise _bad_indices(size)
        numbers = values.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
        return cls(size, array.is_null().to_numpy(zero_copy_only=False), lengths, places, numbers)

    @classmethod
    def joined(cls, parts: Sequence["Vectors"], size: int) -> "Vectors":
        arrays = zip(*((p.is_null, p.lengths, p.indices, p.values) for p in parts), strict=True)
        return cls(size, *map(np.concatenate, arrays))

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def dense(self, rows: np.ndarray | None = None) -> np.ndarray:
        """(rows, size), with NaN for a null. By default all rows."""
        rows = np.arange(len(self.lengths)) if rows is None else rows
        if len(self.values) == len(self.lengths) * self.size:
            return self.values.reshape(len(self.lengths), self.size).take(rows, axis=0)
        lengths, full = self.lengths[rows], np.zeros((len(rows), self.size))
        stored = np.repeat(self._starts[rows], lengths) + _steps(lengths)
        full[np.repeat(np.arange(len(rows)), lengths), self.indices[stored]] = self.values[stored]
        full[self.is_null[rows]] = np.nan
        return full


def size_of(array: pa.StructArray) -> int:
    """The one size of the vectors, or 0 where all are null."""
    forms, sizes, _, values = array.flatten()
    is_sparse = forms.fill_null(_DENSE).to_numpy() == _SPARSE
    found = np.where(is_sparse, sizes.fill_null(0).to_numpy(), _lengths(values))
    found = found[array.is_valid().to_numpy(zero_copy_only=False)]
    if not len(found):
        return 0
    if found.min() < 1:
        raise DataError(f"a vector has the size {found.min()}. Drop such rows.")
    size = common_size(int(found.min()), int(found.max()))
    check_row_bytes(size * 8, f"a vector of size {size:,}")
    return size


def common_size(one: int, other: int) -> int:
    if one and other and one != other:
        raise DataError(f"its vectors need one size, and have the sizes {one} and {other}. Make them agree.")
    return one or other


def as_lists(array: pa.StructArray, size: int = 0) -> pa.Array:
    """Fixed-size lists, or nulls where nothing tells their size."""
    vectors = Vectors.of(array)
    if not (size := common_size(size, vectors.size)):
        return pa.nulls(len(array))
    if not vectors.size:
        return pa.nulls(len(array), pa.list_(pa.float64(), size))
    mask = pa.array(vectors.is_null) if array.null_count else None
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.dense().ravel()), size, mask=mask)


def slice_for_vectors(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Slices that stay small when their sparse vectors are written out."""
    for batch in batches:
        columns = (batch.column(index) for index, kind in enumerate(batch.schema.types) if is_vector(kind))
        width = sum(int(column.field("size").fill_null(0).to_numpy().max(initial=0)) for column in columns)
        if width * batch.num_rows <= _SLICE_VALUES:
            yield batch
        else:
            rows = max(1, _SLICE_VALUES // width)
            yield from (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))


def _lengths(lists: pa.Array) -> np.ndarray:
    return lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def _steps(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... within each row."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _bad_indices(size: int) -> DataError:
    return DataError(
        f"a sparse vector needs one index for each value, rising and from 0 to {size - 1}. Write it again."
    )
