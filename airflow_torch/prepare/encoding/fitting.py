"""Fits the features: each task tallies some batches of `train`, and the tallies are merged."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import field_of, values_of
from airflow_torch.datasets.columns.packing import check_names, pack
from airflow_torch.datasets.columns.values import (
    as_categories,
    as_floats,
    as_labels,
    as_tokens,
    decoded,
    is_list,
    naming,
)
from airflow_torch.datasets.columns.vectors import as_lists, is_vector, one_size, size_of
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.encoding import counts
from airflow_torch.prepare.encoding.compatibility import scale_of, vocabulary_of
from airflow_torch.prepare.encoding.counts import Counts
from airflow_torch.prepare.encoding.fitted import (
    RESERVED_IDS,
    Fitted,
    FittedCategorical,
    FittedColumn,
    FittedLabel,
    FittedNumeric,
    FittedTokens,
)
from airflow_torch.prepare.encoding.moments import Moments, rounding_of
from airflow_torch.prepare.encoding.validation import Settings, check_columns, subject
from airflow_torch.prepare.encoding.vocabulary import Ids
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_Key = tuple[str, str]  # feature, column


class Tally:
    """What the features have seen so far. Making one checks them against the schema."""

    def __init__(self, features: Mapping[str, Settings], schema: pa.Schema) -> None:
        check_columns({name: settings.columns for name, settings in features.items()}, schema)
        self._features = features
        self._moments: dict[_Key, Moments] = {}
        self._rounding: dict[_Key, float] = {}
        self._counts: dict[_Key, Counts] = {}
        self._largest_ids: dict[_Key, int] = {}
        self._classes: dict[str, list[Any]] = {}
        self._vector_sizes: dict[_Key, int] = {}
        outputs = {}
        for name, settings in features.items():
            for column in settings.columns:
                with naming(subject(name, column)):
                    outputs[name] = self._start((name, column), pa.nulls(0, field_of(schema, column).type))
        check_names(pa.schema(outputs))

    @property
    def columns(self) -> list[str]:
        """The columns that must be read."""
        keys = (*self._moments, *self._counts, *self._largest_ids, *self._vector_sizes)
        return list(dict.fromkeys(column for _, column in keys))

    def add(self, batch: pa.RecordBatch) -> None:
        for key, moments in self._moments.items():
            with naming(subject(*key)):
                self._moments[key] = moments.merged(Moments.of(as_floats(values_of(batch, key[1]))))
        for key, counted in self._counts.items():
            with naming(subject(*key)):
                counted.add(self._items(key, values_of(batch, key[1])))
        for key, largest in self._largest_ids.items():
            with naming(subject(*key)):
                found = pc.max(self._items(key, values_of(batch, key[1]))).as_py()
                self._largest_ids[key] = max(largest, found or 0)
        for key, size in self._vector_sizes.items():
            with naming(subject(*key)):
                self._vector_sizes[key] = one_size(size, size_of(values_of(batch, key[1])))

    def park(self, folder: Location) -> None:
        for key, counted in self._counts.items():
            with naming(subject(*key)):
                counted.park(folder)

    def merge(self, others: Iterable["Tally"]) -> None:
        for other in others:
            for key, moments in other._moments.items():
                with naming(subject(*key)):
                    self._moments[key] = self._moments[key].merged(moments)
            for key, counted in other._counts.items():
                with naming(subject(*key)):
                    self._counts[key].merge(counted)
            for key, largest in other._largest_ids.items():
                self._largest_ids[key] = max(self._largest_ids[key], largest)
            for key, size in other._vector_sizes.items():
                with naming(subject(*key)):
                    self._vector_sizes[key] = one_size(self._vector_sizes[key], size)

    def start_recount(self) -> "Tally":
        """Forget the counts that are not exact, and return an empty tally for just those."""
        again = copy.copy(self)
        again._moments, again._counts, again._largest_ids, again._vector_sizes = {}, {}, {}, {}
        for key, counted in self._counts.items():
            with naming(subject(*key)):
                if recount := counted.recount():
                    self._counts[key], again._counts[key] = recount, copy.deepcopy(recount)
        return again

    def fitted(self, earlier: Mapping[str, Fitted] | None = None) -> dict[str, Fitted]:
        """`earlier` holds the features whose scales and ids are kept, each of the same name and kind."""
        return {name: self._fit(name, (earlier or {}).get(name)) for name in self._features}

    def _start(self, key: _Key, empty: pa.Array) -> pa.DataType:
        """Set up one column. Returns a type with the lists of varying length that its output has."""
        settings = self._features[key[0]]
        if settings.kind == "column":
            if is_vector(empty.type):
                self._vector_sizes[key], empty = 0, as_lists(empty, 1)
            return pack(empty, settings.dtype, settings.fill).type
        if settings.kind == "numeric":
            self._moments[key], self._rounding[key] = Moments.of(as_floats(empty)), rounding_of(empty)
            return pa.null()
        items = self._items(key, empty)
        if settings.classes is not None:
            self._classes[key[0]] = _typed_classes(settings.classes, items.type)
        elif settings.kind == "tokens" and pa.types.is_integer(items.type):
            self._largest_ids[key] = 0
        else:
            self._counts[key] = Counts(counts.MAX_VOCABULARY, refusal=_refusal(settings))
        is_ragged = settings.kind == "tokens" or (settings.kind == "label" and is_list(decoded(empty).type))
        return pa.list_(pa.null()) if is_ragged else pa.null()

    def _items(self, key: _Key, values: pa.Array) -> pa.Array:
        settings = self._features[key[0]]
        if settings.kind == "tokens":
            return as_tokens(values, max_length=settings.max_length, lowercase=settings.lowercase)[1]
        return as_labels(values)[1] if settings.kind == "label" else as_categories(values)

    def _fit(self, name: str, old: Fitted | None) -> Fitted:
        settings = self._features[name]
        columns, keys = settings.columns, [(name, column) for column in settings.columns]
        match settings.kind:
            case "numeric":
                means, stds = zip(*(self._scale(key, old) for key in keys), strict=True)
                mean, std = ([value for part in parts for value in part] for parts in (means, stds))
                return FittedNumeric(columns, list(map(len, means)), mean, std, settings.standardize)
            case "categorical":
                return FittedCategorical(columns, [self._vocabulary(key, old) for key in keys])
            case "label":
                return FittedLabel(
                    columns, self._given_classes(keys[0], old) or self._vocabulary(keys[0], old)
                )
            case "tokens":
                words = self._vocabulary(keys[0], old) if keys[0] in self._counts else None
                size = self._id_count(keys[0], old) if words is None else len(words) + RESERVED_IDS
                return FittedTokens(columns, words, size, settings.max_length, settings.lowercase)
        if (vector_size := self._vector_sizes.get(keys[0])) == 0:
            raise DataError(f"{subject(*keys[0])}: all its vectors in 'train' are null. Leave it out.")
        return FittedColumn(columns, settings.dtype, settings.fill, vector_size)

    def _scale(self, key: _Key, old: Fitted | None) -> tuple[list[float], list[float]]:
        moments, rounding = self._moments[key], self._rounding[key]
        mean, std = scale_of(old, key[1])
        if mean and moments.width in (0, len(mean)):
            return mean, std
        if not moments.count.all():
            log.warning("%s has no finite value in 'train', so it gets mean 0 and std 1.", subject(*key))
        with naming(subject(*key)):
            return moments.mean_and_std(rounding)

    def _id_count(self, key: _Key, old: Fitted | None) -> int:
        before = old.vocab_size if isinstance(old, FittedTokens) and old.vocabulary is None else 0
        return max(before, self._largest_ids[key] + 1)

    def _given_classes(self, key: _Key, old: Fitted | None) -> list[Any] | None:
        if (classes := self._classes.get(key[0])) is None:
            return None
        kept = vocabulary_of(old, key[1])
        ids = Ids.of(kept)
        if [ids.find(value, -1, -1) for value in classes[: len(kept)]] != list(range(len(kept))):
            raise ConfigurationError(
                f"{subject(*key)}: classes must begin with those of fitted_from, {kept!r:.500}, so that "
                "they keep their ids. List new ones after them."
            )
        return kept + classes[len(kept) :]

    def _vocabulary(self, key: _Key, old: Fitted | None) -> list[Any]:
        settings, counted, kept = self._features[key[0]], self._counts[key], vocabulary_of(old, key[1])
        room = None if settings.max_size is None else max(0, settings.max_size - len(kept))
        added = counted.vocabulary(settings.min_count, room, Ids.of(kept).lacks if kept else None)
        if len(kept) + len(added) > counts.MAX_VOCABULARY:
            raise DataError(
                f"{subject(*key)}: with those of fitted_from it has over {counts.MAX_VOCABULARY:,} values. "
                "Set max_size, or fit afresh."
            )
        if kept:
            full = " It has reached max_size, so other values get id 1." if len(added) == room else ""
            log.info("%s keeps %d values and gains %d.%s", subject(*key), len(kept), len(added), full)
        if counted.least_count > settings.min_count and len(added) != room:
            log.warning(
                "%s has too many distinct values to count, so those seen under %d times are left out.",
                *(subject(*key), counted.least_count),
            )
        elif not kept and not added:
            log.warning("%s has an empty vocabulary, so it tells a model nothing.", subject(*key))
        return kept + added


def _refusal(settings: Settings) -> str | None:
    if settings.kind == "label":
        return "That is too many classes. Use Column for a number to predict."
    if settings.max_size is None and settings.min_count == 1:
        return "Set max_size or min_count to keep the frequent ones, or hash the column in transform."
    return None


def _typed_classes(classes: list[str], kind: pa.DataType) -> list[Any]:
    try:
        typed = as_categories(pa.array(classes).cast(kind)).to_pylist()
    except pa.ArrowInvalid as error:
        raise ConfigurationError(f"classes must be values of the column's type, {kind} ({error}).") from None
    if None in typed or len(set(typed)) < len(typed):
        raise ConfigurationError(f"classes must be finite and differ from each other; found {classes[:20]}.")
    return typed
