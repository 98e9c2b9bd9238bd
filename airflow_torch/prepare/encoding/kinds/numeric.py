"""`Numeric`: float32, scaled by the mean and the standard deviation on `train`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import is_list, prefix_errors, values_of
from airflow_torch.datasets.columns.lists import decoded, is_number, nest, split_lists
from airflow_torch.datasets.columns.missing import MISSING
from airflow_torch.datasets.columns.scalars import has_unit, ticks
from airflow_torch.datasets.columns.vectors import Vectors, is_vector
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.encoding.coercion import parse_text
from airflow_torch.prepare.encoding.fitted import ColumnFitter, Fitted, column_errors
from airflow_torch.settings.arguments import as_bool

log = logging.getLogger(__name__)

_NUMBER = r"^[-+\x{2212}]?(0|[1-9]\d*([,. ]\d{3})*)?([.,]\d+)?([eE][-+]?\d+)?$"
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# How far a few operations may leave equal floats apart, relative to their size, by the bits of their type.
_ROUNDING = {16: 2.0**-10, 32: 2.0**-20, 64: 2.0**-46}


_Scale = tuple[list[float], list[float]]  # a column's means and standard deviations


class NumericFitter(ColumnFitter):
    def __init__(self, title: str, options: Mapping[str, Any], empty: pa.Array) -> None:
        super().__init__(title, options, empty)
        self.moments = Moments.of(as_floats(empty))
        self._rounding = _rounding_of(empty)

    def add(self, values: pa.Array) -> None:
        self.moments = self.moments.merged(Moments.of(as_floats(values)))

    def merge(self, other: Self) -> None:
        self.moments = self.moments.merged(other.moments)

    def dump(self) -> dict[str, Any]:
        return self.moments.to_json()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.moments = Moments.from_json(state)

    def scale(self, kept: _Scale) -> _Scale:
        if kept[0] and self.moments.width in (0, len(kept[0])):
            return kept
        if not self.moments.count.all():
            log.warning("%s has no finite value in 'train', so it gets mean 0 and std 1.", self.title)
        with prefix_errors(self.title):
            return self.moments.mean_and_std(self._rounding)


@dataclass(frozen=True)
class FittedNumeric(Fitted):
    """`mean` and `std` have one entry for each of the `width` outputs. A constant has a `std` of 1."""

    kind = "numeric"
    option_checks: ClassVar = {"standardize": as_bool}
    fitter = NumericFitter
    stacks_columns = True

    widths: list[int]  # the outputs of each column: 1, or the length of its lists
    mean: list[float]
    std: list[float]
    standardize: bool

    @property
    def width(self) -> int:
        return sum(self.widths)

    @classmethod
    def fit(cls, fitters: list[NumericFitter], columns: list[str], earlier: Self | None) -> Self:
        scales = [
            fitter.scale(earlier._scale_of(column) if earlier else ([], []))
            for fitter, column in zip(fitters, columns, strict=True)
        ]
        means, stds = zip(*scales, strict=True)
        mean, std = ([value for part in parts for value in part] for parts in (means, stds))
        return cls(columns, list(map(len, means)), mean, std, fitters[0].options["standardize"])

    def encode(self, name: str, batch: pa.RecordBatch) -> pa.Array:
        rows = np.empty((batch.num_rows, self.width), np.float32)
        start = 0
        for column, width in zip(self.columns, self.widths, strict=True):
            part = slice(start, start + width)
            with column_errors(name, column):
                rows[:, part] = self._scale(as_floats(values_of(batch, column)), part)
            start += width
        return nest(pa.array(rows.ravel()), [self.width])

    def coerce(self, values: pa.Array, index: int) -> pa.Array:
        return parse_text(values, pa.list_(pa.float64()) if self.widths[index] > 1 else pa.float64())

    def _scale_of(self, column: str) -> _Scale:
        """Empty for a column that it lacks."""
        if column not in self.columns:
            return [], []
        index = self.columns.index(column)
        part = slice(sum(self.widths[:index]), sum(self.widths[: index + 1]))
        return self.mean[part], self.std[part]

    def _scale(self, values: np.ndarray, part: slice) -> np.ndarray:
        mean, std = np.array(self.mean[part]), np.array(self.std[part])
        if values.shape[1] == 0:
            values = np.full((len(values), len(mean)), np.nan)
        if values.shape[1] != len(mean):
            raise _uneven_lists_error(len(mean), values.shape[1])
        values = np.where(np.isfinite(values), values, mean)
        with np.errstate(over="ignore"):
            scaled = ((values - mean) / std if self.standardize else values).astype(np.float32)
        if (overflowed := np.isinf(scaled)).any():
            raise DataError(
                f"{values[overflowed][0]} is too large for float32. Clip it in refine or transform."
            )
        return scaled


@dataclass(frozen=True)
class Moments:
    """Of the finite values. Each array has one entry for each output of the column."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # summed, of the distances from the mean
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        finite = np.isfinite(rows)
        is_whole = finite.all()

        def filled(values: np.ndarray, filling: float) -> np.ndarray:
            return values if is_whole else np.where(finite, values, filling)

        count = np.full(rows.shape[1], float(len(rows))) if is_whole else finite.sum(axis=0, dtype=np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = filled(rows, 0).sum(axis=0) / np.maximum(count, 1)
            gaps = filled(rows - mean, 0)
            squares = np.square(gaps, out=gaps).sum(axis=0)
        low = filled(rows, np.inf).min(axis=0, initial=np.inf)
        high = filled(rows, -np.inf).max(axis=0, initial=-np.inf)
        return cls(count, mean, squares, low, high)

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> "Moments":
        return cls(**{name: np.array(values, np.float64) for name, values in state.items()})

    def to_json(self) -> dict[str, Any]:
        """It may hold infinities, which only Python's JSON has."""
        return {name: values.tolist() for name, values in vars(self).items()}

    @property
    def width(self) -> int:
        return len(self.count)

    def merged(self, other: "Moments") -> "Moments":
        if not self.width or not other.width:
            return self if self.width else other
        if self.width != other.width:
            raise _uneven_lists_error(self.width, other.width)
        count = self.count + other.count
        share = other.count / np.maximum(count, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            gap = other.mean - self.mean
            mean = self.mean + gap * share
            squares = self.squares + other.squares + (gap * self.count) * (gap * share)
        return Moments(
            count, mean, squares, np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        )

    def mean_and_std(self, rounding: float) -> tuple[list[float], list[float]]:
        if not self.width:
            raise DataError("no row of 'train' holds a list, so its length is unknown. Leave the column out.")
        with np.errstate(over="ignore", invalid="ignore"):
            constant = (self.count > 0) & _is_noise(self.high - self.low, self.low, rounding)
        mean = np.where(constant, self.low, self.mean)
        std = np.where(constant, 0, np.sqrt(self.squares / np.maximum(self.count, 1)))
        if not np.isfinite([mean, std]).all():
            largest = max(self.high.max(), -self.low.min())
            raise DataError(
                f"values of size {largest} are too large to scale. Clip them in refine or transform."
            )
        return mean.tolist(), np.where(std > 0, std, 1).tolist()


def _rounding_of(values: pa.Array) -> float:
    """0 for a type that holds its values exactly."""
    values = decoded(values)
    if is_vector(values.type):
        return _ROUNDING[64]
    if is_list(values.type):
        return _rounding_of(split_lists(values)[1])
    return _ROUNDING[values.type.bit_width] if pa.types.is_floating(values.type) else 0


def _is_noise(spread: np.ndarray, size: np.ndarray, rounding: float) -> np.ndarray:
    """Dividing by such a spread would blow up other values. One of 1 or more cannot, so it counts as real."""
    return (spread <= rounding * np.abs(size)) & (spread < 1)


def as_floats(values: pa.Array) -> np.ndarray:
    """float64 (B, n), with NaN for a null. n is 0 where no row of a list column tells its length."""
    values = decoded(values)
    if is_vector(values.type):
        return Vectors.of(values).dense()
    if not is_list(values.type):
        return _scalar_floats(values)[:, None]
    lengths, items = split_lists(values)
    floats, present = _scalar_floats(items), lengths > 0
    width = int(lengths.max(initial=0))
    if (lengths[present] != width).any():
        raise _uneven_lists_error(int(lengths[present].min()), width)
    rows = np.full((len(values), width), np.nan)
    rows[present] = floats.reshape(int(present.sum()), width)
    return rows


def _scalar_floats(values: pa.Array) -> np.ndarray:
    kind = values.type
    if pa.types.is_date(kind):
        return _scalar_floats(values.cast(pa.date32(), safe=False).cast(pa.int32()))
    if has_unit(kind):
        return _scalar_floats(ticks(values)) / _TICKS_PER_SECOND[kind.unit]
    if not (is_number(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)):
        raise ConfigurationError(
            f"Numeric needs numbers, and found {kind}. Use Categorical or Tokens, or convert it in transform."
        )
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _uneven_lists_error(one: int, other: int) -> DataError:
    return DataError(
        f"Numeric needs lists of one length, and found lengths {one} and {other}. Use Column for ragged rows."
    )


def check_spells_numbers(text: pa.Array) -> None:
    """Name the first cell that keeps a column of numbers as text."""
    cells = pc.utf8_trim_whitespace(text.cast(pa.large_string())).drop_null()
    odd = cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER)))
    if len(odd := odd.filter(pc.invert(pc.is_in(odd, pa.array(sorted(MISSING), odd.type))))):
        raise ConfigurationError(
            f"Numeric needs numbers, and found text such as {odd[0].as_py()!r:.100}. If that means no value, "
            "pass it as the source's option nullValue. Or use Categorical, or convert it in transform."
        )
