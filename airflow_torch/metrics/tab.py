"""The sink that sends curves to the task's tab."""

import math
from collections import Counter

import numpy as np

from airflow_torch.metrics.curves import MAX_CURVES, MAX_POINTS, downsample
from airflow_torch.metrics.sink import Records, Sink
from airflow_torch.rank.status import rank_status


class TabSink(Sink):
    """The longer a curve has grown, the more of its new values share a bucket."""

    def __init__(self, fit: int) -> None:
        self._fit = fit
        self._counts: Counter[str] = Counter()

    def write(self, records: Records) -> None:
        all_steps, curves = np.array(records.steps), []
        for name, column in records.columns.items():
            if name in self._counts or len(self._counts) < MAX_CURVES:
                steps = all_steps[column.is_valid().to_numpy(zero_copy_only=False)]
                values = column.drop_null().to_numpy()
                gaps = ~np.isfinite(values)
                values = np.where(gaps, np.nan, values)
                self._counts[name] += len(values)
                width = 1 + self._counts[name] // (2 * MAX_POINTS)
                singles = np.array([steps, np.ones(len(steps)), values, values, values, gaps]).T
                buckets = downsample(singles, math.ceil(len(values) / width))
                last = None if gaps[-1] else float(values[-1])
                curves.append({"name": name, "last": last, "buckets": buckets})
        rank_status.send_update("curves", curves=curves, metrics=len(records.names))

    def resume(self, step: int) -> None:
        rank_status.send_update("resumed", step=step, fit=self._fit)
