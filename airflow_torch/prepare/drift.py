"""Compares the new parts of a dataset with the rows that a model was fitted on, by their profiles.

A part is new if the model's dataset did not have it, whenever it was stored. Each is judged by itself.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.profile import PartProfile, Profile
from airflow_torch.settings.arguments import as_float, is_unset, must_be, suggest

_COLUMN_FIGURES = ("shift", "nulls", "unseen")
# The default limits, for a column that has been steady from part to part, and for another.
_STEADY_LIMITS = {"shift": 0.5, "nulls": 0.1, "unseen": 0.5}
_LOOSE_LIMITS = {"shift": 3.0, "nulls": 0.5, "unseen": math.inf}
_STEADY_PARTS = 3
_STEADY_WITHIN = {"shift": 0.15, "nulls": 0.02}
_STEADY_STD_RATIO = 1.15
_UNTRIED_SHIFT = 10.0  # a counter moves by 3.5 from one period to the next
# Divided by the root of the number of rows, this is more than chance gives.
_NOISE = {"shift": 10, "nulls": 3, "unseen": 3}
_MOST_NAMED = 5


@dataclass(frozen=True)
class DriftLimits:
    """`max_drift`. A figure that is left out has its default."""

    general: Mapping[str, float] = field(default_factory=dict)
    columns: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @classmethod
    def from_argument(cls, given: Any, columns: Sequence[str]) -> "DriftLimits":
        by_column: Any = {}
        if isinstance(given, Mapping):
            given = dict(given)
            if not isinstance(by_column := given.pop("columns", None) or {}, Mapping):
                raise must_be("max_drift['columns']", "a dict of limits by column", by_column)
        if odd := [name for name in by_column if name not in columns]:
            raise ConfigurationError(
                f"max_drift names the column {odd[0]!r}, which no feature reads. "
                f"{suggest(str(odd[0]), columns)}"
            )
        return cls(
            _parse_limits("max_drift", given, (*_COLUMN_FIGURES, "rows")),
            {
                name: _parse_limits(f"max_drift['columns'][{name!r}]", one, _COLUMN_FIGURES)
                for name, one in by_column.items()
            },
        )

    def given(self, column: str | None, figure: str) -> float | None:
        return self.columns.get(column or "", {}).get(figure, self.general.get(figure))


def _parse_limits(name: str, given: Any, figures: Sequence[str]) -> dict[str, float]:
    if is_unset(given) or _spells(given, "true"):
        return {}
    if _spells(given, "false"):
        return dict.fromkeys(figures, math.inf)
    if not isinstance(given, Mapping):
        raise must_be(name, "a dict of limits, such as {'shift': 1}, or False for none", given)
    limits = {}
    for figure, limit in given.items():
        if figure not in figures:
            raise ConfigurationError(f"{name} has no limit {figure!r}. {suggest(str(figure), figures)}")
        if _spells(limit, "false"):
            limits[figure] = math.inf
        elif not is_unset(limit):
            least, most = {"shift": (0, None), "rows": (1, None)}.get(figure, (0, 1))
            limits[figure] = as_float(f"{name}[{figure!r}]", limit, minimum=least, maximum=most)
    return limits


def _spells(value: Any, word: str) -> bool:
    return str(value).strip().lower() == word


@dataclass(frozen=True)
class _Baseline:
    """What the model knows of one figure."""

    column: str | None
    figure: str
    usual: float
    seen: list[float]  # in each of its parts
    distance: Callable[[float, float], float]  # of the first from the second, as limits count it
    default: float = math.inf

    def exceeds(self, value: float, limit: float) -> bool:
        """A change passes once the model has been trained on a part that has it."""
        accepted = (one for one in self.seen if self.distance(one, self.usual) > limit)
        return all(self.distance(value, one) > limit for one in (self.usual, *accepted))


class _Finding(NamedTuple):
    baseline: _Baseline
    part: PartProfile
    value: float
    limit: float

    @property
    def distance(self) -> float:
        return self.baseline.distance(self.value, self.baseline.usual)

    @property
    def is_exceeded(self) -> bool:
        return self.baseline.exceeds(self.value, self.limit)

    def describe(self) -> str:
        column, figure, usual = self.baseline.column, self.baseline.figure, self.baseline.usual
        if column is None:
            return (
                f"A new file or partition has {self.value:,.0f} rows, where {usual:,.0f} are usual; "
                f"the limit for 'rows' is a factor of {self.limit:.3g}."
            )
        start = f"Column {column!r}, in {self.part['rows']:,} new rows,"
        if figure == "shift":
            return (
                f"{start} has shifted by {self.distance:,.2f} standard deviations, from a mean of "
                f"{usual:.5g} to {self.value:.5g}; the limit for 'shift' is {self.limit:.3g}."
            )
        what = "nulls" if figure == "nulls" else "unseen values"
        return (
            f"{start} has {self.value:.1%} {what}, against {usual:.1%} before; the limit for {figure!r} "
            f"is a rise of {self.limit:.3g}."
        )


class Drift:
    """:param stopped: parts that were stopped before, and have since been merged into one of `today`'s"""

    def __init__(
        self, today: Profile, fitted: Profile, limits: DriftLimits, stopped: Sequence[PartProfile] = ()
    ) -> None:
        known = {part["key"] for part in fitted["parts"]}
        self._new = [part for part in today["parts"] if part["key"] not in known]
        self._fitted_rows = sum(part["rows"] for part in fitted["parts"])
        # Two corpora share their ids in this way, and need not be alike.
        self._has_defaults = not fitted.get("of_dataset") or len(self._new) < len(today["parts"])
        self._worst: list[_Finding] = []
        self.stopped: dict[str, PartProfile] = {}  # by key
        for baseline in _baselines(fitted):
            if findings := list(self._findings(baseline, [*self._new, *stopped], limits)):
                self._worst.append(max(findings, key=lambda one: (one.is_exceeded, one.distance)))
                self.stopped |= {one.part["key"]: one.part for one in findings if one.is_exceeded}

    def to_json(self) -> dict[str, Any]:
        """For the result and the tab. Each figure is that of the new part in which it is worst."""
        columns: dict[str, dict[str, float]] = {}
        ratio = None
        for finding in self._worst:
            baseline = finding.baseline
            if baseline.column is None:
                ratio = finding.value / baseline.usual
            elif baseline.figure == "shift":
                shift = math.copysign(finding.distance, finding.value - baseline.usual)
                columns.setdefault(baseline.column, {})["shift"] = shift
            else:
                shares = {baseline.figure: finding.value, f"fitted_{baseline.figure}": baseline.usual}
                columns.setdefault(baseline.column, {}).update(shares)
        return {
            "rows": sum(part["rows"] for part in self._new),
            "rows_ratio": ratio,
            "fitted_rows": self._fitted_rows,
            "columns": columns,
        }

    def exceeded(self) -> list[tuple[str | None, str]]:
        """Each column and figure that is past its limit."""
        return [(one.baseline.column, one.baseline.figure) for one in self._worst if one.is_exceeded]

    def check(self) -> None:
        if found := [finding.describe() for finding in self._worst if finding.is_exceeded]:
            more = f" The tab has {len(found) - _MOST_NAMED} more." if len(found) > _MOST_NAMED else ""
            raise DataError(
                f"The new rows are unlike those of fitted_from. {' '.join(found[:_MOST_NAMED])}{more} "
                "Repair or remove them in the source. If the change is real, raise that limit in max_drift, "
                "or pass max_drift=False until a model that was trained on them is in fitted_from."
            )

    def _findings(
        self, baseline: _Baseline, parts: list[PartProfile], limits: DriftLimits
    ) -> Iterator[_Finding]:
        column, figure = baseline.column, baseline.figure
        for part in parts:
            if column is None:
                value: float | None = part["rows"] / part["sources"]
            else:
                value = part["columns"].get(column, {}).get("mean" if figure == "shift" else figure)
            if value is not None:
                if (limit := limits.given(column, figure)) is None:
                    rows = max(1, min(part["rows"], self._fitted_rows))
                    limit = max(baseline.default, _NOISE.get(figure, 0) / math.sqrt(rows))
                    limit = limit if self._has_defaults else math.inf
                yield _Finding(baseline, part, value, limit)


def _baselines(fitted: Profile) -> Iterator[_Baseline]:
    sizes = [part["rows"] / part["sources"] for part in fitted["parts"] if part["rows"]]
    yield _Baseline(None, "rows", median(sizes), sizes, lambda a, b: max(a, b) / max(min(a, b), 1))
    for column, kind in fitted["kinds"].items():
        parts = [(part["rows"], part["columns"][column]) for part in fitted["parts"] if part["rows"]]
        yield _nulls(column, parts)
        if numbers := [(rows * (1 - one["nulls"]), one) for rows, one in parts if "mean" in one]:
            yield _shift(column, numbers, kind)
        if counted := [(rows, one) for rows, one in parts if "unknown" in one]:
            yield _unseen(column, counted, fitted["distinct"][column])


_Weighted = Sequence[tuple[float, Mapping[str, float]]]  # a column's figures in each part, with their weight


def _nulls(column: str, parts: _Weighted) -> _Baseline:
    usual, seen = _average(parts, "nulls"), [one["nulls"] for _, one in parts]
    is_steady = len(seen) >= _STEADY_PARTS and max(seen) - usual <= _STEADY_WITHIN["nulls"]
    return _Baseline(column, "nulls", usual, seen, _rise, _default("nulls", is_steady))


def _shift(column: str, parts: _Weighted, kind: str) -> _Baseline:
    usual, seen = _average(parts, "mean"), [one["mean"] for _, one in parts]
    spreads = [(w, {"within": one["std"] ** 2, "between": (one["mean"] - usual) ** 2}) for w, one in parts]
    within, between = _average(spreads, "within"), _average(spreads, "between")
    std = math.sqrt(within + between)
    if is_constant := std <= 1e-9 * abs(usual):
        std = 1.0  # as `Numeric` scales it
    furthest = max(abs(mean - usual) for mean in seen) / std
    stds = [one["std"] for _, one in parts]
    # A few calm days say little of a target, which is a `Column`, or of a long tail, which the stds betray.
    is_alike = furthest <= _STEADY_WITHIN["shift"] and max(stds) <= _STEADY_STD_RATIO * min(stds)
    is_steady = kind == "numeric" and len(seen) >= _STEADY_PARTS and is_alike
    follows_calendar = kind == "time" or is_constant or between > 4 * within
    default = math.inf if follows_calendar else _default("shift", is_steady)
    if len(seen) < _STEADY_PARTS:
        # Too few parts to tell an id or a counter, which always shifts, from a measure.
        default = max(default, _UNTRIED_SHIFT if kind == "numeric" else math.inf)
    return _Baseline(column, "shift", usual, seen, lambda a, b: abs(a - b) / std, default)


def _unseen(column: str, parts: _Weighted, distinct: int) -> _Baseline:
    """Parts that share most of their values are steady. Ids and dates are new every day."""
    in_a_part = median(one["distinct"] for _, one in parts)
    is_steady = len(parts) >= _STEADY_PARTS and in_a_part > 1 and distinct <= 2 * in_a_part
    seen = [one["unknown"] for _, one in parts]
    return _Baseline(column, "unseen", _average(parts, "unknown"), seen, _rise, _default("unseen", is_steady))


def _default(figure: str, is_steady: bool) -> float:
    return (_STEADY_LIMITS if is_steady else _LOOSE_LIMITS)[figure]


def _average(parts: _Weighted, name: str) -> float:
    total = sum(weight for weight, _ in parts)
    return sum(weight / total * one[name] for weight, one in parts)


def _rise(share: float, usual: float) -> float:
    return share - usual
