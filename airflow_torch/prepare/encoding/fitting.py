"""Fits all features at once: each task reads some batches of `train`, and their statistics are merged."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self

import pyarrow as pa

from airflow_torch.datasets.columns.fields import field_of, prefix_errors, values_of
from airflow_torch.datasets.columns.packing import check_names
from airflow_torch.prepare.encoding.apply import check_columns
from airflow_torch.prepare.encoding.counts import Counts
from airflow_torch.prepare.encoding.fitted import (
    ColumnFitter,
    FeatureConfig,
    Fitted,
    column_title,
    fitted_class,
)
from airflow_torch.prepare.encoding.vocabulary import VocabularyFitter
from airflow_torch.storage.location import Location


class FeatureFitter:
    """A `ColumnFitter` for each column of each feature. Making one checks the features against the schema."""

    def __init__(self, features: Mapping[str, FeatureConfig], schema: pa.Schema) -> None:
        check_columns({name: feature.columns for name, feature in features.items()}, schema)
        self._features = features
        self._fitters: dict[tuple[str, str], ColumnFitter] = {}  # by feature and column
        for name, feature in features.items():
            make = fitted_class(feature.kind).fitter
            for column in feature.columns:
                empty = pa.nulls(0, field_of(schema, column).type)
                with prefix_errors(title := column_title(name, column)):
                    self._fitters[name, column] = make(title, feature.options, empty)
        check_names(pa.schema({name: fitter.output_type for (name, _), fitter in self._fitters.items()}))
        self._reading = {key: fitter for key, fitter in self._fitters.items() if fitter.needs_rows}

    @property
    def columns(self) -> list[str]:
        """The columns that this pass must read."""
        return list(dict.fromkeys(column for _, column in self._reading))

    def copy_for_task(self, *, held_out: bool = False) -> Self:
        """With only the fitters that read rows in this pass. Of a held-out split, values are only counted."""
        part = copy.copy(self)
        wanted = {key: self._reading[key] for key in self.counts()} if held_out else self._reading
        part._fitters = part._reading = copy.deepcopy(wanted)
        for counts in part.counts().values() if held_out else ():
            counts.allow_overflow()
        return part

    def counts(self) -> dict[tuple[str, str], Counts]:
        """Of the columns that get their ids from a vocabulary."""
        return {key: one.counts for key, one in self._reading.items() if isinstance(one, VocabularyFitter)}

    def dump(self) -> list[dict[str, Any]]:
        return [fitter.dump() for fitter in self._reading.values()]

    def restore(self, states: list[dict[str, Any]]) -> None:
        for fitter, state in zip(self._reading.values(), states, strict=True):
            fitter.restore(state)

    def add(self, batch: pa.RecordBatch) -> None:
        for (_, column), fitter in self._reading.items():
            with prefix_errors(fitter.title):
                fitter.add(values_of(batch, column))

    def spill(self, folder: Location) -> None:
        for fitter in self._reading.values():
            with prefix_errors(fitter.title):
                fitter.spill(folder)

    def merge(self, others: Iterable[Self]) -> None:
        for other in others:
            for key, fitter in self._reading.items():
                with prefix_errors(fitter.title):
                    fitter.merge(other._reading[key])

    def start_recount(self) -> None:
        """Begin the second pass, which reads only the columns whose counts are not exact."""
        for key, fitter in list(self._reading.items()):
            with prefix_errors(fitter.title):
                if not fitter.start_recount():
                    del self._reading[key]

    def fit(self, earlier: Mapping[str, Fitted] | None = None) -> dict[str, Fitted]:
        """`earlier` holds the features whose scales and ids are kept, each of the same name and kind."""
        fitted = {}
        for name, feature in self._features.items():
            fitters = [self._fitters[name, column] for column in feature.columns]
            fitted[name] = fitted_class(feature.kind).fit(fitters, feature.columns, (earlier or {}).get(name))
        return fitted
