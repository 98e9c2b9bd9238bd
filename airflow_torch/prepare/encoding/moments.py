"""The mean and spread of a column, gathered in parts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.columns.values import decoded, is_list, split_lists, uneven_lists
from airflow_torch.datasets.columns.vectors import is_vector
from airflow_torch.errors import DataError

# How far a few operations may leave equal floats apart, relative to their size, by the bits of their type.
_ROUNDING = {16: 2.0**-10, 32: 2.0**-20, 64: 2.0**-46}


def rounding_of(values: pa.Array) -> float:
    """0 for a type that holds its values exactly."""
    values = decoded(values)
    if is_vector(values.type):
        return _ROUNDING[64]
    if is_list(values.type):
        return rounding_of(split_lists(values)[1])
    return _ROUNDING[values.type.bit_width] if pa.types.is_floating(values.type) else 0


def is_noise(spread: np.ndarray, size: np.ndarray, rounding: float) -> np.ndarray:
    """Dividing by such a spread would blow up other values. One of 1 or more cannot, so it counts as real."""
    return (spread <= rounding * np.abs(size)) & (spread < 1)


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
        count = finite.sum(axis=0).astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.where(finite, rows, 0).sum(axis=0) / np.maximum(count, 1)
            squares = np.square(np.where(finite, rows - mean, 0)).sum(axis=0)
        low = np.where(finite, rows, np.inf).min(axis=0, initial=np.inf)
        high = np.where(finite, rows, -np.inf).max(axis=0, initial=-np.inf)
        return cls(count, mean, squares, low, high)

    @property
    def width(self) -> int:
        return len(self.count)

    def merged(self, other: "Moments") -> "Moments":
        if not self.width or not other.width:
            return self if self.width else other
        if self.width != other.width:
            raise uneven_lists(self.width, other.width)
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
            constant = (self.count > 0) & is_noise(self.high - self.low, self.low, rounding)
        mean = np.where(constant, self.low, self.mean)
        std = np.where(constant, 0, np.sqrt(self.squares / np.maximum(self.count, 1)))
        if not np.isfinite([mean, std]).all():
            largest = max(self.high.max(), -self.low.min())
            raise DataError(
                f"values of size {largest} are too large to scale. Clip them in refine or transform."
            )
        return mean.tolist(), np.where(std > 0, std, 1).tolist()
