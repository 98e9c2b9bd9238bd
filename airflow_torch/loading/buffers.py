"""A window's rows in memory that is used again and again, and the batches gathered from it."""

import math
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided

from airflow_torch.encoding.arrays import LENGTHS_SUFFIX, Ragged, is_ragged, to_numpy, uneven_inner_lists


class WindowBuffer:
    """`shapes` is shared by a loader's buffers, and remembers the shape of each column's items."""

    def __init__(self, fields: list[pa.Field], shapes: dict[str, tuple[int, ...]]) -> None:
        self._columns = [
            (_RaggedColumn if is_ragged(field.type) else _Column)(field, shapes) for field in fields
        ]

    def fill(self, tables: Iterable[pa.Table], rows: int) -> None:
        """Copy the tables in, each while it is still in the processor's cache."""
        for column in self._columns:
            column.clear(rows)
        for table in tables:
            for column, chunks in zip(self._columns, table.columns, strict=True):
                for chunk in chunks.chunks:
                    column.append(to_numpy(column.field, chunk))
        for column in self._columns:
            column.finish()

    def gather(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """The rows at these positions, in new arrays."""
        batch: dict[str, np.ndarray] = {}
        for column in self._columns:
            column.gather(positions, batch)
        return batch


class _Column:
    def __init__(self, field: pa.Field, shapes: dict[str, tuple[int, ...]]) -> None:
        self.field = field
        self._name = field.name
        self._shapes = shapes
        self._values = np.empty(0)
        self._used = 0
        self._expected = 0

    def clear(self, rows: int) -> None:
        self._used, self._expected = 0, rows

    def append(self, values: np.ndarray | Ragged) -> None:
        assert isinstance(values, np.ndarray)
        shape = self._shapes.setdefault(self._name, values.shape[1:]) if len(values) else None
        if shape is not None and shape != values.shape[1:]:
            raise uneven_inner_lists(self.field, shape, values.shape[1:])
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

    def gather(self, positions: np.ndarray, batch: dict[str, np.ndarray]) -> None:
        batch[self._name] = self._values.take(positions, axis=0)

    def _reserve(self, more: int) -> None:
        needed = self._used + more
        if needed > len(self._values):
            size = self._expected if needed <= self._expected else math.ceil(needed * 1.5)
            grown = np.empty((size, *self._values.shape[1:]), self._values.dtype)
            grown[: self._used] = self._values[: self._used]
            self._values = grown


class _RaggedColumn(_Column):
    """Pads with two gathers: a run of values from each row's start, and a mask that clears past its end."""

    def clear(self, rows: int) -> None:
        super().clear(0)
        self._parts: list[np.ndarray] = []

    def append(self, values: np.ndarray | Ragged) -> None:
        assert isinstance(values, Ragged)
        super().append(values.values)
        self._parts.append(values.lengths)

    def finish(self) -> None:
        self._lengths = np.concatenate(self._parts)
        self._starts = np.cumsum(self._lengths) - self._lengths
        longest = int(self._lengths.max())
        self._reserve(longest)  # the last row's run reaches past it
        self._runs = _runs(self._values, longest)
        # As integers, so that a mask also clears a neighbour's NaN.
        edge = np.zeros((2 * longest, *self._values.shape[1:]), f"i{self._values.itemsize}")
        edge[:longest] = -1
        self._masks = _runs(edge, longest)[::-1]  # row n keeps n items

    def gather(self, positions: np.ndarray, batch: dict[str, np.ndarray]) -> None:
        lengths = self._lengths.take(positions)
        width = lengths[lengths.argmax()]
        padded = self._runs[self._starts.take(positions), :width]
        bits = padded.view(self._masks.dtype)
        bits &= self._masks[lengths, :width]
        batch[self._name] = padded
        batch[self._name + LENGTHS_SUFFIX] = lengths


def _runs(values: np.ndarray, width: int) -> np.ndarray:
    """A view whose row i is `values[i : i + width]`."""
    shape = (len(values) - width + 1, width, *values.shape[1:])
    return as_strided(values, shape, (values.strides[0], *values.strides), writeable=False)
