"""The mean and spread of a column, gathered in parts."""

from dataclasses import dataclass

import numpy as np

from airflow_torch.encoding.values import uneven_lists
from airflow_torch.errors import DataError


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

    def mean_and_std(self) -> tuple[list[float], list[float]]:
        if not self.width:
            raise DataError("no row of 'train' holds a list, so its length is unknown. Leave the column out.")
        # Rounding gives a constant column a tiny spread, and dividing by that would blow up other values.
        constant = self.low == self.high
        mean = np.where(constant, self.low, self.mean)
        std = np.where(constant, 0, np.sqrt(self.squares / np.maximum(self.count, 1)))
        if not np.isfinite([mean, std]).all():
            largest = max(self.high.max(), -self.low.min())
            raise DataError(
                f"values of size {largest} are too large to scale. Clip them in refine or transform."
            )
        return mean.tolist(), np.where(std > 0, std, 1).tolist()
