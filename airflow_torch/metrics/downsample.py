"""Boils the newly logged values down to a few buckets for each curve of the task's tab."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_torch.metrics.buckets import MOST_CURVES, MOST_POINTS, Bucket


class Downsampler:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, steps: list[int], values: pa.StructArray) -> list[dict[str, Any]]:
        """A null in `values` was not logged."""
        all_steps, curves = np.array(steps), []
        for field, column in zip(values.type, values.flatten(), strict=True):
            if field.name in self._counts or len(self._counts) < MOST_CURVES:
                numbers, own_steps = column.drop_null().to_numpy(), all_steps
                if column.null_count:
                    own_steps = all_steps[column.is_valid().to_numpy(zero_copy_only=False)]
                self._counts[field.name] += len(numbers)
                width = 1 + self._counts[field.name] // (2 * MOST_POINTS)
                last = float(numbers[-1]) if np.isfinite(numbers[-1]) else None
                curves.append({"name": field.name, "last": last, "buckets": _cut(own_steps, numbers, width)})
        return curves


def _cut(steps: np.ndarray, numbers: np.ndarray, width: int) -> list[Bucket]:
    starts = np.arange(0, len(numbers), width)
    counts = np.diff(starts, append=len(numbers))
    is_finite = np.isfinite(numbers)
    finite = np.add.reduceat(is_finite.astype(np.int64), starts)
    shares = np.where(is_finite, numbers, 0) / np.repeat(np.maximum(finite, 1), counts)
    numbers = np.where(is_finite, numbers, np.nan)
    columns = (
        np.add.reduceat(shares, starts),
        np.fmin.reduceat(numbers, starts),
        np.fmax.reduceat(numbers, starts),
    )
    plain = (np.where(finite > 0, column, None).tolist() for column in columns)  # type: ignore[call-overload]
    last_steps = steps[starts + counts - 1]
    return list(map(Bucket, last_steps.tolist(), counts.tolist(), *plain, (finite < counts).tolist()))
