"""The profile of a prepared dataset: a few figures for each column of each part. A model keeps a copy."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import field_of, values_of
from airflow_torch.datasets.columns.lists import decoded, is_number
from airflow_torch.prepare.encoding.fitted import FeatureConfig, column_errors
from airflow_torch.prepare.encoding.kinds.numeric import Moments, as_floats
from airflow_torch.prepare.spread import Spread

PROFILE_KEY = "profile"  # in a manifest's details
PROFILE_VERSION = 1
# Every rank reads the manifest, and a figure for each of 20,000 columns in each part would swamp it.
MAX_PROFILED_COLUMNS = 1000
MAX_PICTURED_COLUMNS = 100
_LARGEST = 1e150  # so that a square is finite


class PartProfile(TypedDict):
    key: str  # a digest of the input's rows
    rows: int
    sources: int  # how many partitions, or else files, it was made from
    # `nulls`; for numbers `mean` and `std`; with a vocabulary, those of `EncodingUse`
    columns: dict[str, dict[str, float]]


class Profile(TypedDict):
    version: int
    parts: list[PartProfile]
    kinds: dict[str, str]  # for each column, that of its first feature, or "time"
    distinct: dict[str, int]  # the size of each column's vocabulary
    of_dataset: NotRequired[bool]  # never stored: `fitted_from` is a prepared dataset, and not a model


class Survey:
    """Counts nulls and sums numbers while rows are encoded. Each task fills one, and they are merged."""

    def __init__(self, features: Mapping[str, FeatureConfig], schema: pa.Schema) -> None:
        kinds: dict[str, str] = {}
        numbers: dict[str, str] = {}  # by column, the feature to name in an error
        for name, feature in features.items():
            for column in feature.columns:
                kinds.setdefault(column, feature.kind)
                is_plain_number = feature.kind == "column" and is_number(field_of(schema, column).type)
                if feature.kind == "numeric" or is_plain_number:
                    numbers.setdefault(column, name)
        self.kinds = dict(islice(kinds.items(), MAX_PROFILED_COLUMNS))
        self.rows = 0
        self._numbers = {column: numbers[column] for column in self.kinds if column in numbers}
        self._nulls = {column: 0 for column in self.kinds if column not in numbers}
        self._moments = Moments.of(np.empty((0, len(self._numbers))))
        self.spreads = dict.fromkeys(islice(self._numbers, MAX_PICTURED_COLUMNS), Spread())

    def watch(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            self._add(batch)
            yield batch

    def merged(self, others: Iterable[Self]) -> Self:
        """A copy, with their rows added."""
        total = copy.copy(self)
        total._nulls = dict(self._nulls)
        for other in others:
            total.rows += other.rows
            total._nulls = {column: count + other._nulls[column] for column, count in total._nulls.items()}
            total._moments = total._moments.merged(other._moments)
            total.spreads = total_spreads([total.spreads, other.spreads])
        return total

    def figures(self) -> dict[str, dict[str, float]]:
        if not self.rows:
            return {}
        found = {column: {"nulls": count / self.rows} for column, count in self._nulls.items()}
        counts = self._moments.count
        stds = np.sqrt(self._moments.squares / np.maximum(counts, 1))
        for column, count, mean, std in zip(self._numbers, counts, self._moments.mean, stds, strict=True):
            found[column] = {"nulls": float(1 - count / self.rows)}
            if count:
                found[column] |= {"mean": _finite(mean), "std": _finite(std)}
        return {column: found[column] for column in self.kinds}

    def _add(self, batch: pa.RecordBatch) -> None:
        self.rows += batch.num_rows
        for column in self._nulls:
            values = values_of(batch, column)
            values = decoded(values) if pa.types.is_dictionary(values.type) else values
            self._nulls[column] += pc.is_null(values, nan_is_null=True).true_count
        numbers = np.empty((len(self._numbers), batch.num_rows))
        for index, (column, name) in enumerate(self._numbers.items()):
            with column_errors(name, column):
                numbers[index] = _row_means(as_floats(values_of(batch, column)))
        self._moments = self._moments.merged(Moments.of(numbers.T))
        added = dict(zip(self.spreads, map(Spread.of, numbers), strict=False))
        self.spreads = total_spreads([self.spreads, added])


def total_spreads(parts: Sequence[Mapping[str, Spread]]) -> dict[str, Spread]:
    """Of the columns that all parts have one for: a picture of some of the rows would mislead."""
    columns = (column for column in parts[0] if all(column in part for part in parts))
    return {column: Spread.total(part[column] for part in parts) for column in columns}


def _row_means(rows: np.ndarray) -> np.ndarray:
    """A list counts as the mean of its numbers."""
    if rows.shape[1] == 1:
        return rows[:, 0]
    finite = np.isfinite(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(finite, rows, 0).sum(axis=1) / finite.sum(axis=1)


def _finite(number: Any) -> float:
    return float(np.clip(np.nan_to_num(number, nan=_LARGEST), -_LARGEST, _LARGEST))
