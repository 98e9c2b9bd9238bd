"""A small histogram that is filled in one pass, with no range known, and merged exactly in any order.

Its bins are a power of two wide and begin at a multiple of that, so each lies wholly inside a wider one.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

MOST_BINS = 40


class Spread(NamedTuple):
    """Of finite numbers. It is stored as the list of its fields."""

    low: float = 0.0
    high: float = 0.0
    counts: tuple[int, ...] = ()  # from the bin of `low` to that of `high`

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Spread":
        finite = np.isfinite(numbers)
        if not len(numbers := numbers if finite.all() else numbers[finite]):
            return cls()
        low, high = float(numbers.min()), float(numbers.max())
        exponent = _exponent(low, high)
        bins = np.floor(np.ldexp(numbers, -exponent, dtype=np.float64)).astype(np.int64)
        return cls(low, high, tuple(np.bincount(bins - _bin(low, exponent)).tolist()))

    @classmethod
    def total(cls, spreads: Iterable["Spread"]) -> "Spread":
        return reduce(cls.merged, spreads, cls())

    def merged(self, other: "Spread") -> "Spread":
        if not (self.counts and other.counts):
            return self if self.counts else other
        low, high = min(self.low, other.low), max(self.high, other.high)
        exponent = _exponent(low, high)
        first = _bin(low, exponent)
        counts = [0] * (_bin(high, exponent) - first + 1)
        for one in (self, other):
            own = _exponent(one.low, one.high)
            for place, count in enumerate(one.counts, _bin(one.low, own)):
                # A number that is next to nothing beside the width underflows into the bin above zero.
                counts[max((place >> exponent - own) - first, 0)] += count
        return Spread(low, high, tuple(counts))


def _bin(number: float, exponent: int) -> int:
    return math.floor(math.ldexp(number, -exponent))


def _exponent(low: float, high: float) -> int:
    """Of the narrowest bins that hold the range. None is narrower than the gap between two floats."""
    finest = math.ulp(max(-low, high))
    exponent = math.frexp(max(finest, high / (2 * MOST_BINS) - low / (2 * MOST_BINS)))[1] - 1
    while _bin(high, exponent) - _bin(low, exponent) >= MOST_BINS:
        exponent += 1
    return exponent
