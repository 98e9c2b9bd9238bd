"""Infers the columns of JSON records, such that every value fits. Spark and Arrow round large integers.

Python looks at records until it knows their shape. Arrow's parser then confirms whole blocks of that shape.
"""

import math
from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from airflow_torch.errors import DataError

MOST_KEYS = 10_000  # at all levels together
DEEPEST_NESTING = 32

_EXACT_IN_FLOAT = 2**53
_KINDS = {bool: "booleans", int: "numbers", float: "numbers", str: "text", list: "lists", dict: "objects"}
_INEXACT, _WIDE, _HUGE, _NOT_FOR_ARROW = "inexact", "wide", "huge", "not for Arrow"

KeyPath = tuple[str | None, ...]  # None stands for a list's items


class JsonScan:
    """The keys and types that records have. Each task makes one, and the driver merges them."""

    def __init__(self) -> None:
        self.lines = 0  # one for each record, bad ones too
        self.bad_lines = 0
        self.limit_error: DataError | None = None  # once it is set, nothing more is added
        # What was seen at each path: types, and traits of values that need care. Each has an example.
        self.traits: dict[KeyPath, dict[type | str, str]] = {(): {dict: ""}}

    def add_records(self, records: list[dict[str, Any] | None], file: str) -> None:
        """None stands for a bad line."""
        self.bad_lines += records.count(None)
        try:
            for record in () if self.limit_error else filter(None, records):
                self._add(record, file)
        except DataError as error:  # it counts only where the columns are inferred
            self.limit_error = error

    def _add(self, value: Any, file: str, path: KeyPath = ()) -> None:
        for trait in _traits_of(value):
            if trait not in self.traits.get(path, ()):
                example = f"{str(value)[:60]} (in {file})" if isinstance(trait, str) else file
                self._add_trait(path, trait, example)
        if isinstance(value, dict):
            for key, item in value.items():
                self._add(item, file, (*path, key))
        elif isinstance(value, list):
            for item in value or [None]:
                self._add(item, file, (*path, None))

    def merge(self, other: "JsonScan") -> None:
        self.lines += other.lines
        self.bad_lines += other.bad_lines
        for path, traits in other.traits.items():
            for trait, example in traits.items():
                self._add_trait(path, trait, example)

    def schema(self) -> pa.Schema:
        """Sorted by name, so that the order of keys in the files does not matter."""
        for path, traits in self.traits.items():
            if _kinds(traits) == {"numbers"} and (trait := _INEXACT if float in traits else _HUGE) in traits:
                problem = (
                    "beside floats, and a float would round it" if float in traits else "with over 38 digits"
                )
                raise DataError(
                    f"The JSON column {_dotted(path)!r} has the integer {traits[trait]} {problem}. Give "
                    "its type in source_schema: a DECIMAL or STRING to keep it, or DOUBLE to round it."
                )
        names: dict[str, str] = {}
        for name in (schema := self._fields()).names:
            if (other := names.setdefault(name.lower(), name)) != name:
                raise DataError(
                    f"The JSON keys {name!r} and {other!r} differ only in case, so they cannot both be "
                    "columns. Write them alike, or choose one with source_schema."
                )
        return schema

    def mixed_paths(self) -> list[str]:
        """The paths that hold several kinds of value, and are therefore read as text."""
        kinds = {path: sorted(_kinds(traits)) for path, traits in self.traits.items()}
        return [
            f"{_dotted(path)!r} ({' and '.join(found)})" for path, found in kinds.items() if len(found) > 1
        ]

    def can_use_arrow(self) -> bool:
        """Whether Arrow's parser takes every record that was seen."""
        parents = {path[:-1] for path in self.traits if path}
        odd = (
            traits.keys() & {_WIDE, _NOT_FOR_ARROW} or (dict in traits and path not in parents)
            for path, traits in self.traits.items()
        )
        return not (self.bad_lines or self.mixed_paths() or any(odd))

    def parse_if_known(self, lines: str) -> pa.Table | None:
        """These records, if they show nothing new."""
        try:
            rows = parse_json_lines(lines, self._fields())
        except pa.ArrowInvalid:
            return None
        paths = ((name,) for name in rows.column_names)
        return rows if all(map(self._is_known, rows.columns, paths)) else None

    def _is_known(self, values: pa.ChunkedArray, path: KeyPath) -> bool:
        kind = values.type
        if pa.types.is_struct(kind):
            return all(map(self._is_known, values.flatten(), ((*path, field.name) for field in kind)))
        if pa.types.is_list(kind):
            return self._is_known(pc.list_flatten(values), (*path, None))
        if kind == pa.string():
            return str in self.traits[path] or values.null_count == len(values)
        if kind == pa.bool_() or _INEXACT in self.traits[path]:
            return True
        return not any(abs(end or 0) >= _EXACT_IN_FLOAT for end in pc.min_max(values).as_py().values())

    def _add_trait(self, path: KeyPath, trait: type | str, example: str) -> None:
        name = _dotted(path)[:200]
        if len(path) > DEEPEST_NESTING:
            raise DataError(
                f"JSON may nest {DEEPEST_NESTING} levels deep, and {name!r} in {example} is deeper. Flatten "
                "it, or read its column as STRING with source_schema."
            )
        if path not in self.traits and len(self.traits) > MOST_KEYS:
            raise DataError(
                f"JSON may have {MOST_KEYS:,} different keys, and {name!r} in {example} is one more. Choose "
                "columns with source_schema, where an object keyed by ids is a MAP<STRING, ...>."
            )
        if _has_lone_surrogate(_dotted(path)):
            raise DataError(f"The JSON key {name!r} in {example} is not valid Unicode. Repair it.")
        self.traits.setdefault(path, {}).setdefault(trait, example)

    def _fields(self) -> pa.Schema:
        keys: dict[KeyPath, list[Any]] = defaultdict(list)
        for path in filter(None, self.traits):
            keys[path[:-1]].append(path[-1])
        return pa.schema(self._type((), keys) if keys else [])

    def _type(self, path: KeyPath, keys: dict[KeyPath, list[Any]]) -> pa.DataType:
        traits = self.traits[path]
        if (kinds := _kinds(traits)) == {"numbers"}:
            whole = pa.decimal128(38, 0) if _WIDE in traits else pa.int64()
            return pa.float64() if float in traits else whole
        if kinds == {"objects"} and path in keys:  # Parquet cannot store a struct without fields
            return pa.struct([(key, self._type((*path, key), keys)) for key in sorted(keys[path])])
        if kinds == {"lists"}:
            return pa.list_(self._type((*path, None), keys))
        return pa.bool_() if kinds == {"booleans"} else pa.string()


def parse_json_lines(lines: str, schema: pa.Schema) -> pa.Table:
    content = lines.encode()
    return pyarrow.json.read_json(
        pa.BufferReader(content),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
    )


def _traits_of(value: Any) -> list[type | str]:
    if type(value) is int and abs(value) > _EXACT_IN_FLOAT:
        is_inexact = value.bit_length() > 1000 or float(value) != value
        found = {_INEXACT: is_inexact, _WIDE: not -(2**63) <= value < 2**63, _HUGE: abs(value) >= 10**38}
        return [int, *(trait for trait, holds in found.items() if holds)]
    is_odd = not math.isfinite(value) if type(value) is float else _has_lone_surrogate(value)
    return [type(value), _NOT_FOR_ARROW] if is_odd else [type(value)]


def _has_lone_surrogate(value: Any) -> bool:
    return type(value) is str and not value.isascii() and value.encode(errors="replace").decode() != value


def _kinds(traits: dict[Any, str]) -> set[str]:
    return {_KINDS[trait] for trait in traits if trait in _KINDS}


def _dotted(path: KeyPath) -> str:
    return "".join("[]" if key is None else f".{key}" for key in path)[1:]
