"""Vocabularies, which several kinds of feature share: how one is fitted, and how values get their ids."""

import logging
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.lists import decoded, is_text
from airflow_torch.datasets.columns.missing import MISSING
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.encoding import counts
from airflow_torch.prepare.encoding.fitted import ColumnFitter, Fitted
from airflow_torch.settings.arguments import as_int
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

NULL_ID = 0  # padding, among tokens
UNKNOWN_ID = 1
RESERVED_IDS = 2

VOCABULARY_OPTIONS: Mapping[str, Callable[[str, Any], Any]] = {
    "min_count": partial(as_int, minimum=1),
    "max_size": partial(as_int, minimum=1, maximum=counts.MAX_VOCABULARY),
}

_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FRACTION = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?")
_LARGEST_FRACTION = 2**23  # of a float32


class VocabularyFitter(ColumnFitter):
    """Counts a column's values, and keeps the frequent ones."""

    def __init__(self, title: str, options: Mapping[str, Any], empty: pa.Array) -> None:
        super().__init__(title, options, empty)
        self.items(empty)  # refuses a wrong type
        self._min_count, self._max_size = options.get("min_count", 1), options.get("max_size")
        self.counts = counts.Counts(counts.MAX_VOCABULARY, overflow_advice=self.overflow_advice())

    def items(self, values: pa.Array) -> pa.Array:
        """What is counted."""
        return as_categories(values)

    def overflow_advice(self) -> str | None:
        """For the error on too many distinct values. None where the rare ones may be left out."""
        if self._max_size is None and self._min_count == 1:
            return "Set max_size or min_count to keep the frequent ones, or hash the column in transform."
        return None

    def add(self, values: pa.Array) -> None:
        self.counts.add(self.items(values))

    def merge(self, other: Self) -> None:
        self.counts.merge(other.counts)

    def dump(self) -> dict[str, Any]:
        return self.counts.dump()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.counts.restore(state)

    def spill(self, folder: Location) -> None:
        self.counts.spill(folder)

    def start_recount(self) -> bool:
        if again := self.counts.recount():
            self.counts = again
        return again is not None

    def vocabulary(self, kept: list[Any]) -> list[Any]:
        """`kept`, which `fitted_from` had, and then the new values."""
        room = None if self._max_size is None else max(0, self._max_size - len(kept))
        added = self.counts.vocabulary(self._min_count, room, Ids.of(kept).lacks if kept else None)
        if len(kept) + len(added) > counts.MAX_VOCABULARY:
            raise DataError(
                f"{self.title}: with those of fitted_from it has over {counts.MAX_VOCABULARY:,} values. "
                "Set max_size, or fit afresh."
            )
        if kept:
            full = " It has reached max_size, so other values get id 1." if len(added) == room else ""
            log.info("%s keeps %d values and gains %d.%s", self.title, len(kept), len(added), full)
        if self.counts.least_count > self._min_count and len(added) != room:
            log.warning(
                "%s has too many distinct values to count, so those seen under %d times are left out.",
                self.title,
                self.counts.least_count,
            )
        elif not kept and not added:
            log.warning("%s has an empty vocabulary, so it tells a model nothing.", self.title)
        return kept + added


def vocabulary_of(fitted: Fitted | None, column: str) -> list[Any]:
    """Empty if it has none for that column."""
    return dict(zip(fitted.columns, fitted.values_by_id(), strict=False)).get(column, []) if fitted else []


def as_categories(values: pa.Array) -> pa.Array:
    """Values that JSON holds exactly: text, integers, booleans or finite floats."""
    values = decoded(values)
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return values
    if pa.types.is_floating(kind):
        floats = values.cast(pa.float64())
        # Adding zero makes -0.0 and 0.0 one value.
        return pc.if_else(pc.is_finite(floats), pc.add(floats, 0.0), None)
    if pa.types.is_timestamp(kind):
        return values.cast(pa.timestamp("us"), safe=False).cast(pa.large_string())
    if is_text(kind) or pa.types.is_date(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return values.cast(pa.large_string())
    raise ConfigurationError(
        f"a category must be text, a number, a boolean or a date, and found {kind}. Convert it in transform."
    )


def id_type(count: int) -> np.dtype:
    """The narrowest signed type that holds the ids below `count`."""
    return np.min_scalar_type(-max(count, 1))


class Ids(dict[Any, int]):
    """A vocabulary's ids, for values of the type that it was fitted on, or of another."""

    @classmethod
    def of(cls, values: list[Any], first: int = 0) -> "Ids":
        return cls((value, number) for number, value in enumerate(values, first))

    def look_up(self, values: pa.Array, unknown: int, null: int) -> np.ndarray:
        """Looks up each distinct value once, so that the cost does not grow with the vocabulary."""
        encoded = pc.dictionary_encode(values)
        distinct = encoded.dictionary.to_pylist()
        known = zip(distinct, map(self.get, distinct), strict=True)
        ids = [self.find(value, unknown, null) if found is None else found for value, found in known]
        table = np.array([*ids, null], np.int32)
        places = encoded.indices
        return table[(places.fill_null(len(distinct)) if places.null_count else places).to_numpy()]

    def find(self, value: Any, unknown: int, null: int) -> int:
        return self[value] if value in self else self._find_other_spelling(value, unknown, null)

    def _find_other_spelling(self, value: Any, unknown: int, null: int) -> int:
        """For a value that is no key. One CSV file gives the number 7 where another gave the text "7"."""
        if not self or (self._types == {type(value)} and not isinstance(value, float)):
            return unknown
        if (number := _as_number(value)) is not None:
            return self._by_number.get(number, unknown)
        if value.strip() in MISSING:
            return null
        if str in self._types:
            return unknown
        raise DataError(f"it was fitted on values like {next(iter(self))!r}, and found {value!r}. Cast it.")

    def lacks(self, value: Any) -> bool:
        """Whether it is neither among the values, in any spelling, nor a null."""
        try:
            return self.find(value, unknown=-1, null=0) == -1
        except DataError:  # the first text among numbers
            return True

    @cached_property
    def _types(self) -> set[type]:
        """Several, where values were appended after the column's type had changed."""
        return set(map(type, self))

    @cached_property
    def _by_number(self) -> dict[float | None, int]:
        """Of "007" and "7", the shorter wins."""
        return {_as_number(value): self[value] for value in sorted(self, key=lambda value: -len(str(value)))}


def _as_number(value: str | float) -> float | None:
    """The number or boolean that it stands for, if any."""
    if isinstance(value, str):
        text = value.strip().lower()
        if _INTEGER.fullmatch(text):
            return int(text)
        return (
            _as_number(float(text)) if _FRACTION.fullmatch(text) else {"true": True, "false": False}.get(text)
        )
    # A float32's 0.1 is 0.10000000149 as a double.
    is_single = (
        isinstance(value, float) and abs(value) < _LARGEST_FRACTION and float(np.float32(value)) == value
    )
    return float(str(np.float32(value))) if is_single else value
