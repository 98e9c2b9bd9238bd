"""Keeps curves of any length in bounded room. Merging keeps the extremes, so no spike is lost."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

MAX_CURVES = 100
MAX_POINTS = 400
_MAX_BUCKETS = 4 * MAX_POINTS
_FEWEST_POINTS = 12
_LONGEST_NAME = 120
# With more gaps than this, as from the overflows of mixed precision, they are shaded and the line goes on.
_MAX_BROKEN_SHARE = 0.25


class Bucket(NamedTuple):
    """Neighbouring values. The mean and the bounds are of the finite ones, and None if there is none."""

    step: int  # of the last value
    size: int
    mean: float | None
    low: float | None
    high: float | None
    has_gap: bool  # some value was not finite


class Curves:
    def __init__(self) -> None:
        self._buckets: dict[str, list[Bucket]] = {}
        self._last: dict[str, float | None] = {}
        self._points = MAX_POINTS  # as many as fitted last time

    def extend(self, name: str, buckets: Iterable[Bucket], last: float | None) -> None:
        name = _shortened(name)
        if name not in self._buckets and len(self._buckets) >= MAX_CURVES:
            return
        curve = self._buckets.setdefault(name, [])
        curve += buckets
        self._last[name] = last
        if len(curve) > _MAX_BUCKETS:
            curve[:] = downsample(curve, _MAX_BUCKETS // 2)

    def rewind(self, step: int) -> int:
        """Forget what came after this step. Gives the step up to which every curve is still whole."""
        whole = min(step, max((curve[-1].step for curve in self._buckets.values()), default=0))
        for name, curve in list(self._buckets.items()):
            kept = [bucket for bucket in curve if bucket.step <= step] if step else []
            if len(kept) < len(curve) and curve[len(kept)].size > 1:  # it lay across the step
                whole = min(whole, kept[-1].step if kept else 0)
            if not kept:
                del self._buckets[name], self._last[name]
            elif kept != curve:
                self._buckets[name], self._last[name] = kept, kept[-1].mean
        return whole

    def catch_up(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add those values of the history's rows that lie past the end of their curve."""
        ends = {name: curve[-1].step for name, curve in self._buckets.items()}
        for row in rows:
            for name, value in row["metrics"].items():
                if row["step"] > ends.get(_shortened(name), -1):
                    self.extend(name, [Bucket(row["step"], 1, value, value, value, value is None)], value)

    def extremes(self) -> dict[str, dict[str, float | None]]:
        """Each curve's last, lowest and highest value."""
        found = {}
        for name, curve in self._buckets.items():
            finite = [bound for one in curve for bound in (one.low, one.high) if bound is not None]
            low, high = min(finite, default=None), max(finite, default=None)
            found[name] = {"last": self._last[name], "low": low, "high": high}
        return found

    def pack(self, room: int) -> dict[str, Any]:
        """As finely as fits into this many bytes of JSON."""
        names, points = list(self._buckets), self._points
        while True:
            packed = self._packed(names, points)
            share = room / len(json.dumps(packed))
            if share >= 1 or not names:
                self._points = min(MAX_POINTS, int(points * share)) if share > 1.2 else points
                return packed
            # Whole curves go before all get too coarse, but the last one only if nothing else fits.
            fewest, spared = (_FEWEST_POINTS, 1) if len(names) > 1 else (1, 0)
            if points <= fewest:
                names = names[: max(spared, int(len(names) * share))]
            points = max(fewest, int(points * share * 0.98))

    @classmethod
    def unpack(cls, packed: Mapping[str, Any]) -> "Curves":
        curves = cls()
        for curve in packed["curves"]:
            steps, means = packed["axes"][curve["axis"]], curve["mean"]
            # The sizes only weigh later merges, and the steps covered do that as well.
            sizes = [max(1, step - before) for before, step in zip([0, *steps], steps, strict=False)]
            bounds = curve.get("low", means), curve.get("high", means)
            sizes = sizes if "low" in curve else [1] * len(steps)
            gaps = [mean is None or place in curve.get("gaps", ()) for place, mean in enumerate(means)]
            curves.extend(curve["name"], map(Bucket, steps, sizes, means, *bounds, gaps), curve["last"])
        return curves

    def _packed(self, names: list[str], points: int) -> dict[str, Any]:
        digits = 6 if points == MAX_POINTS else 4
        axes: dict[tuple[int, ...], int] = {}  # metrics that are logged together share one
        curves = []
        for place, name in enumerate(names):
            # The first to be logged is usually the loss, which deserves more of the room.
            buckets, limit = self._buckets[name], points if place else min(MAX_POINTS, 6 * points)
            if len(buckets) > limit:
                buckets = downsample(buckets, limit)
            axis = axes.setdefault(tuple(bucket.step for bucket in buckets), len(axes))
            parts = ("mean", "low", "high") if any(bucket.size > 1 for bucket in buckets) else ("mean",)
            numbers = {part: [_rounded(getattr(b, part), digits) for b in buckets] for part in parts}
            gaps = [index for index, bucket in enumerate(buckets) if bucket.has_gap]
            if len(gaps) > _MAX_BROKEN_SHARE * len(buckets):
                numbers["gaps"] = list(gaps)
            else:
                numbers["mean"] = [None if i in gaps else mean for i, mean in enumerate(numbers["mean"])]
            curves.append({"name": name, "last": self._last[name], "axis": axis, **numbers})
        return {"axes": [list(axis) for axis in axes], "curves": curves}


def downsample(buckets: Any, limit: int) -> list[Bucket]:
    """Merges buckets, if they are over `limit`, into that many equal ranges of steps.

    They may also be the rows of an array, with NaN for None.
    """
    import numpy as np  # not while a DAG is parsed

    steps, sizes, means, lows, highs, gaps = np.asarray(buckets, float).T
    starts = np.arange(len(steps))
    if len(steps) > limit:
        ranges = (steps - steps[0]) * limit // max(1, steps[-1] - steps[0] + 1)
        starts = np.flatnonzero(np.diff(ranges, prepend=-1))
    counts = np.diff(starts, append=len(steps))
    weights = np.where(np.isnan(means), 0, sizes)
    totals = np.add.reduceat(weights, starts)
    # Divided before they are added, so that no sum overflows.
    shares = np.nan_to_num(means) * (weights / np.repeat(np.maximum(totals, 1), counts))
    merged = np.add.reduceat(shares, starts), np.fmin.reduceat(lows, starts), np.fmax.reduceat(highs, starts)
    columns = (
        steps[starts + counts - 1].astype(int),
        np.add.reduceat(sizes, starts).astype(int),
        *(np.where(totals > 0, column, np.array(None)) for column in merged),
        np.logical_or.reduceat(gaps > 0, starts),
    )
    return list(map(Bucket, *(column.tolist() for column in columns)))


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _rounded(number: float | None, digits: int) -> float | None:
    if number is None:
        return None
    # Rounding up at the very end of the range would give an infinity, which JSON lacks.
    rounded = float(f"{max(-1e308, min(number, 1e308)):.{digits}g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e6 else rounded
