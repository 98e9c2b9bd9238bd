"""Infers the columns of JSON records, such that every value fits. Spark would round a large integer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from airflow_torch.errors import DataError
from airflow_torch.sources.json.records import DEEPEST_NESTING, JsonReader
from airflow_torch.sources.pieces import Piece

MOST_KEYS = 10_000  # at all levels together

_EXACT_IN_FLOAT = 2**53
_MOST_DIGITS = 38
_KINDS = {bool: "booleans", int: "numbers", float: "numbers", str: "text", list: "lists", dict: "objects"}
_FLAT = frozenset((bool, float, str, type(None)))


@dataclass(slots=True)
class _Place:
    """What was seen at one path, in any record."""

    path: str
    depth: int
    kinds: set[type] = field(default_factory=set)
    keys: dict[str, "_Place"] = field(default_factory=dict)
    items: "_Place | None" = None
    # Integers, each with its file.
    inexact: tuple[int, str] | None = None  # one that a float would round
    widest: tuple[int, str] | None = None  # of those that do not fit 64 bits


class Survey:
    """Each task makes one, and the driver merges them."""

    def __init__(self) -> None:
        self.bad_lines = 0
        self._root = _Place("", 0)
        self._keys = 0
        self._file = "the source"

    def add(self, record: dict[str, Any] | None, file: str) -> None:
        self._file = file
        self.bad_lines += record is None
        self._see_object(self._root, record or {})

    def merge(self, other: "Survey") -> None:
        self._file = other._file
        self.bad_lines += other.bad_lines
        self._merge(self._root, other._root)

    def schema(self) -> pa.Schema:
        """Sorted by name, so that the order of keys in the files does not matter."""
        names: dict[str, str] = {}
        for name in self._root.keys:
            if (other := names.setdefault(name.lower(), name)) != name:
                raise DataError(
                    f"The JSON keys {other!r} and {name!r} differ only in case, so they cannot both be "
                    "columns. Spell them alike, or choose one with source_schema."
                )
        return pa.schema(_fields(self._root))

    def mixed(self) -> list[str]:
        """The paths that hold several kinds of value, and are therefore read as text."""
        return _mixed(self._root)

    def _see_object(self, place: _Place, record: dict[str, Any]) -> None:
        keys = place.keys
        for key, value in record.items():
            inner, kind = keys.get(key) or self._new_key(place, key), type(value)
            if kind in _FLAT or (kind is int and -_EXACT_IN_FLOAT <= value <= _EXACT_IN_FLOAT):
                inner.kinds.add(kind)  # most values, without a call
            else:
                self._see(inner, value)

    def _see(self, place: _Place, value: Any) -> None:
        kind = type(value)
        place.kinds.add(kind)
        if kind is dict:
            self._see_object(place, value)
        elif kind is list:
            items, kinds = self._items(place), set(map(type, value))
            if kinds <= _FLAT or (kinds == {int} and max(map(abs, value)) <= _EXACT_IN_FLOAT):
                items.kinds |= kinds
            else:
                for item in value:
                    self._see(items, item)
        elif kind is int and abs(value) > _EXACT_IN_FLOAT:
            if place.inexact is None and (value.bit_length() > 1000 or float(value) != value):
                place.inexact = (value, self._file)
            if not -(2**63) <= value < 2**63:
                place.widest = _wider(place.widest, (value, self._file))

    def _merge(self, place: _Place, other: _Place) -> None:
        place.kinds |= other.kinds
        place.inexact = place.inexact or other.inexact
        place.widest = _wider(place.widest, other.widest)
        for key, inner in other.keys.items():
            self._merge(place.keys.get(key) or self._new_key(place, key), inner)
        if other.items:
            self._merge(self._items(place), other.items)

    def _items(self, place: _Place) -> _Place:
        place.items = place.items or self._below(place, f"{place.path}[]")
        return place.items

    def _new_key(self, place: _Place, key: str) -> _Place:
        path = f"{place.path}.{key}" if place.depth else key
        self._keys += 1
        if self._keys > MOST_KEYS:
            raise DataError(
                f"JSON may have {MOST_KEYS:,} different keys, and {path[:200]!r} in {self._file} is one "
                "more. Choose columns with source_schema, where an object keyed by ids is a MAP<STRING, ...>."
            )
        if key.encode(errors="replace").decode() != key:
            raise DataError(f"The JSON key {path[:200]!r} in {self._file} is not valid Unicode. Repair it.")
        place.keys[key] = self._below(place, path)
        return place.keys[key]

    def _below(self, place: _Place, path: str) -> _Place:
        if place.depth >= DEEPEST_NESTING:
            raise DataError(
                f"JSON may nest {DEEPEST_NESTING} levels deep, and {path[:200]!r} in {self._file} is deeper. "
                "Flatten it, or read its column as STRING with source_schema."
            )
        return _Place(path, place.depth + 1)


def survey_of(reader: JsonReader, pieces: Iterable[Piece]) -> Survey:
    survey = Survey()
    for piece in pieces:
        file = str(piece.file)
        for _, record in reader.records(piece):
            survey.add(record, file)
    return survey


def _wider(*found: tuple[int, str] | None) -> tuple[int, str] | None:
    return max(filter(None, found), key=lambda seen: abs(seen[0]), default=None)


def _kinds(place: _Place) -> set[str]:
    return {_KINDS[kind] for kind in place.kinds if kind in _KINDS}


def _mixed(place: _Place) -> list[str]:
    if len(kinds := _kinds(place)) > 1:
        return [f"{place.path!r} ({' and '.join(sorted(kinds))})"]
    return [path for inner in (*place.keys.values(), place.items) if inner for path in _mixed(inner)]


def _fields(place: _Place) -> list[tuple[str, pa.DataType]]:
    return [(key, _type(place.keys[key])) for key in sorted(place.keys)]


def _type(place: _Place) -> pa.DataType:
    kinds = _kinds(place)
    if kinds == {"numbers"}:
        return _number_type(place)
    if kinds == {"objects"} and place.keys:  # Parquet cannot store a struct without fields
        return pa.struct(_fields(place))
    if kinds == {"lists"} and place.items:
        return pa.list_(_type(place.items))
    return pa.bool_() if kinds == {"booleans"} else pa.string()


def _number_type(place: _Place) -> pa.DataType:
    if float in place.kinds:
        if place.inexact:
            raise _unfit(
                place.path,
                place.inexact,
                "beside floats, and a float would round it",
                "DECIMAL(38, 9) or STRING to keep it, or DOUBLE to round it",
            )
        return pa.float64()
    if place.widest is None:
        return pa.int64()
    if abs(place.widest[0]) >= 10**_MOST_DIGITS:
        raise _unfit(place.path, place.widest, f"with over {_MOST_DIGITS} digits", "STRING or DOUBLE")
    return pa.decimal128(_MOST_DIGITS, 0)


def _unfit(path: str, seen: tuple[int, str], problem: str, types: str) -> DataError:
    return DataError(
        f"The JSON column {path!r} has the integer {str(seen[0])[:60]} (in {seen[1]}) {problem}. "
        f"Give its type in source_schema: {types}."
    )
