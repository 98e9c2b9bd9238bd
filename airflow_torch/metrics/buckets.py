"""A metric's curve on its way from rank 0 to the task's tab."""

from typing import NamedTuple

MOST_CURVES = 100
MOST_POINTS = 400


class Bucket(NamedTuple):
    """Neighbouring values. The mean and the bounds are of the finite ones, and None if there is none."""

    step: int  # of the last value
    size: int
    mean: float | None
    low: float | None
    high: float | None
    has_gap: bool  # some value was not finite
