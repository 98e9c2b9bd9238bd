"""A window's rows in memory that is used again and again, and the batches gathered from it."""

import math
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from airflow_torch.datasets.columns.fields import is_list
from airflow_torch.datasets.columns.to_numpy import (
    LENGTHS_SUFFIX,
    Ragged,
    is_text_or_bytes,
    length_names,
    numpy_converter,
    to_nested,
    uneven_inner_lists_error,
)
from airflow_torch.datasets.columns.vectors import Vectors, common_size, is_vector
from airflow_torch.datasets.limits import check_row_bytes
from airflow_torch.errors import DataError
from airflow_torch.loading.column_groups import ColumnGroups

_OBJECT_BYTES = 56  # what Python adds to a str


class WindowBuffer:
    """`shapes` is shared by a loader's buffers, and remembers the shape of each column's items."""

    def __init__(self, groups: ColumnGroups, shapes: dict[str, tuple[int, ...]]) -> None:
        self.shapes = shapes
        self._rows = 0
        self._groups = groups
        self._columns = [_column_class(field)(field, shapes) for field in groups.fields]
        self._lists = {field.name for field in groups.fields if is_text_or_bytes(field.type)}

    def fill(self, tables: Iterable[pa.Table], rows: int) -> None:
        """Copy the tables in, each while it is still in the processor's cache."""
        for column in self._columns:
            column.clear(rows)
        for table in tables:
            for column, chunks in zip(self._columns, table.columns, strict=True):
                for chunk in chunks.chunks:
                    column.append(chunk)
        for column in self._columns:
            column.finish()
        self._rows = rows

    def row_bytes(self, dtypes: dict[str, np.dtype]) -> int:
        """Once it is gathered in these."""
        total = sum(column.nbytes(dtypes.get(column.field.name)) for column in self._columns)
        return max(1, total // max(1, self._rows))

    def lengths(self, name: str) -> np.ndarray:
        return next(column.lengths for column in self._columns if column.field.name == name)

    def gather(
        self,
        positions: np.ndarray,
        dtypes: dict[str, np.dtype],
        to_tensors: Callable[[str, Any], Iterable[torch.Tensor]] = lambda _, each: map(
            torch.from_numpy, each
        ),
    ) -> list[dict[str, Any]]:
        """A batch for each row of `positions`, in new memory. `to_tensors` gets a name and its arrays."""
        arrays: dict[str, Any] = {}
        for column in self._columns:
            arrays |= column.gather(positions, dtypes.get(column.field.name))
        for name in self._groups.members:
            arrays[name] = [np.ascontiguousarray(rows.T) for rows in arrays[name]]
        columns = (each if name in self._lists else to_tensors(name, each) for name, each in arrays.items())
        steps = zip(*columns, strict=True)
        return [self._groups.ungroup(dict(zip(arrays, tensors, strict=True))) for tensors in steps]


def _column_class(field: pa.Field) -> type["_Column"]:
    if is_vector(field.type):
        return _VectorColumn
    if is_text_or_bytes(field.type):
        return _ObjectColumn
    return {0: _Column, 1: _RaggedColumn}.get(len(length_names(field)), _NestedColumn)


class _Column:
    lengths: np.ndarray  # of each row, in a column of lists

    def __init__(self, field: pa.Field, shapes: dict[str, tuple[int, ...]]) -> None:
        self.field = field
        self._convert = numpy_converter(field)
        self._name = field.name
        self._shapes = shapes
        self._values = np.empty(0)
        self._used = 0
        self._expected = 0

    def clear(self, rows: int) -> None:
        self._used, self._expected = 0, rows

    def append(self, chunk: pa.Array) -> None:
        self._extend(self._convert(chunk))

    def _extend(self, values: np.ndarray | Ragged) -> None:
        assert isinstance(values, np.ndarray)
        shape = self._shapes.setdefault(self._name, values.shape[1:]) if len(values) else None
        if shape is not None and shape != values.shape[1:]:
            raise uneven_inner_lists_error(self.field, shape, values.shape[1:])
        if not self._used:
            shape = self._shapes.get(self._name, values.shape[1:])
            if (self._values.dtype, self._values.shape[1:]) != (values.dtype, shape):
                self._values = np.empty((0, *shape), values.dtype)
        elif values.dtype != self._values.dtype and values.dtype.kind == "f":
            # Integers that are handed out as floats arrive as floats where they hold a null.
            self._values = self._values.astype(values.dtype)
        if len(values):
            self._reserve(len(values))
            self._values[self._used : self._used + len(values)] = values
            self._used += len(values)

    def finish(self) -> None:
        pass

    def nbytes(self, dtype: np.dtype | None) -> int:
        return self._values[: self._used].size * (self._values.dtype if dtype is None else dtype).itemsize

    def gather(self, positions: np.ndarray, dtype: np.dtype | None) -> dict[str, Iterable[np.ndarray]]:
        rows = self._values.take(positions, axis=0)
        return {self._name: rows if dtype is None else rows.astype(dtype, copy=False)}

    def _reserve(self, more: int) -> None:
        needed = self._used + more
        if needed > len(self._values):
            size = self._expected if needed <= self._expected else math.ceil(needed * 1.5)
            grown = np.empty((size, *self._values.shape[1:]), self._values.dtype)
            grown[: self._used] = self._values[: self._used]
            self._values = grown


class _RaggedColumn(_Column):
    """Pads with two gathers: a range of values from each row's start, and a mask that clears past its end."""

    def clear(self, rows: int) -> None:
        super().clear(0)
        self._parts: list[np.ndarray] = []

    def append(self, chunk: pa.Array) -> None:
        values = self._convert(chunk)
        assert isinstance(values, Ragged)
        self._extend(values.values)
        self._parts.append(values.lengths)

    def finish(self) -> None:
        self.lengths = np.concatenate(self._parts)
        self._starts = np.cumsum(self.lengths) - self.lengths
        longest = int(self.lengths.max())
        check_row_bytes(self._values[:longest].nbytes, f"A row of column {self._name!r}")
        self._reserve(longest)  # the last row's range reaches past it
        # As integers, so that a mask also clears a neighbour's NaN.
        self._edge = np.zeros((2 * longest, *self._values.shape[1:]), f"i{self._values.itemsize}")
        self._edge[:longest] = -1

    def gather(self, positions: np.ndarray, dtype: np.dtype | None) -> dict[str, Iterable[np.ndarray]]:
        lengths = self.lengths.take(positions)
        starts, mask_starts = self._starts.take(positions), len(self._edge) // 2 - lengths
        widths = lengths.max(axis=1)
        padded: list[np.ndarray] = [self._values] * len(positions)
        # Steps of one width are padded together: a call costs more than a few rows do.
        for width in set(widths.tolist()):
            (steps,) = (widths == width).nonzero()
            rows = _copy_ranges(self._values, starts[steps], width)
            bits = rows.view(self._edge.dtype)
            bits &= _copy_ranges(self._edge, mask_starts[steps], width)
            for step, batch in zip(
                steps.tolist(), rows if dtype is None else rows.astype(dtype), strict=True
            ):
                padded[step] = batch
        return {self._name: padded, self._name + LENGTHS_SUFFIX: lengths}


class _NestedColumn(_Column):
    """Lists of lists. Each level is padded to its longest list in the batch."""

    def clear(self, rows: int) -> None:
        super().clear(0)
        self._parts: list[list[np.ndarray]] = []

    def append(self, chunk: pa.Array) -> None:
        values, levels = to_nested(self.field, chunk)
        self._extend(values)
        self._parts.append(levels)

    def finish(self) -> None:
        levels = [np.concatenate(parts) for parts in zip(*self._parts, strict=True)]
        self.lengths, self._names = levels[0], length_names(self.field)
        # Lists of one size, as in an image, are taken whole.
        self._items = self._values[: self._used]
        while levels and len(last := levels[-1]) and last.min() == last.max():
            self._items = self._items.reshape(len(last), levels.pop()[0], *self._items.shape[1:])
        self._levels = [(lengths, np.cumsum(lengths) - lengths) for lengths in levels]
        if not levels:
            check_row_bytes(self._items[0].nbytes, f"A row of column {self._name!r}")

    def gather(self, positions: np.ndarray, dtype: np.dtype | None) -> dict[str, Iterable[np.ndarray]]:
        if self._levels:
            steps = [self._padded(rows, dtype) for rows in positions]
            return dict(zip([self._name, *self._names], zip(*steps, strict=True), strict=True))
        rows = self._items.take(positions, axis=0)
        lengths = {
            name: np.full(rows.shape[:axis], rows.shape[axis], np.int64)
            for axis, name in enumerate(self._names, 2)
        }
        return {self._name: rows if dtype is None else rows.astype(dtype, copy=False), **lengths}

    def _padded(self, at: np.ndarray, dtype: np.dtype | None) -> list[np.ndarray]:
        """The values, then the lengths at each level."""
        is_real, found = np.ones(len(at), np.bool_), []
        item_bytes = self._items.itemsize * math.prod(self._items.shape[1:])
        for lengths, starts in self._levels:
            found.append(lengths.take(at, mode="clip") * is_real)
            places = np.arange(found[-1].max(initial=0))
            row_items = math.prod(at.shape[1:]) * len(places)
            check_row_bytes(row_items * item_bytes, f"A padded row of column {self._name!r}")
            at, is_real = starts.take(at, mode="clip")[..., None] + places, places < found[-1][..., None]
        rows = self._items.take(at, axis=0, mode="clip")
        rows[~is_real] = 0
        for size in self._items.shape[1 : 1 + len(self._names) - len(self._levels)]:
            found.append(is_real * np.int64(size))
            is_real = is_real[..., None].repeat(size, axis=-1)
        return [rows if dtype is None else rows.astype(dtype, copy=False), *found]


class _VectorColumn(_Column):
    """Spark ML vectors. Sparse ones are written out only for a batch."""

    def clear(self, rows: int) -> None:
        self._parts: list[Vectors] = []

    def append(self, chunk: pa.Array) -> None:
        try:
            self._parts.append(part := Vectors.of(chunk))
            self._shapes[self._name] = (common_size(self._shapes.get(self._name, (0,))[0], part.size),)
        except DataError as error:
            raise DataError(f"Column {self._name!r}: {error}") from None

    def finish(self) -> None:
        if not (size := self._shapes[self._name][0]):
            raise DataError(
                f"Column {self._name!r} starts with null vectors only, so their size is unknown. "
                "Filter them, or encode the column with PrepareOperator."
            )
        self._vectors, self._parts = Vectors.joined(self._parts, size), []

    def nbytes(self, dtype: np.dtype | None) -> int:
        return len(self._vectors.lengths) * self._vectors.size * 8

    def gather(self, positions: np.ndarray, dtype: np.dtype | None) -> dict[str, Iterable[np.ndarray]]:
        rows = self._vectors.dense(positions.ravel()).reshape(*positions.shape, -1)
        return {self._name: rows if dtype is None else rows.astype(dtype, copy=False)}


class _ObjectColumn(_Column):
    """Text and bytes, or lists of them. A batch has them as a list of Python values, with None for a null."""

    def clear(self, rows: int) -> None:
        self._rows: list[Any] = []
        self._bytes = rows * _OBJECT_BYTES

    def append(self, chunk: pa.Array) -> None:
        self._rows += chunk.to_pylist()
        self._bytes += chunk.nbytes

    def finish(self) -> None:
        if is_list(self.field.type):
            self.lengths = np.array([len(row or ()) for row in self._rows], np.int64)

    def nbytes(self, dtype: np.dtype | None) -> int:
        return self._bytes

    def gather(self, positions: np.ndarray, dtype: np.dtype | None) -> dict[str, Iterable[Any]]:
        steps = [[self._rows[at] for at in step] for step in positions.tolist()]
        # The window may serve again, and whoever gets a list may change it.
        return {
            self._name: [list(map(deepcopy, step)) for step in steps] if is_list(self.field.type) else steps
        }


def _copy_ranges(values: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """A copy of `values[start : start + width]` for each start."""
    shape, stride = (*starts.shape, width, *values.shape[1:]), values.strides[0]
    if 0 in shape:
        return np.empty(shape, values.dtype)
    # Each range as one opaque item, which numpy copies far faster than a slice.
    ranges = np.ndarray(len(values) - width + 1, f"V{width * stride}", values, strides=(stride,))
    return ranges[starts.ravel()].view(values.dtype).reshape(shape)
