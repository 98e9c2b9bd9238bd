"""Checks the user's features, whose fields may have come from templates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_torch import features
from airflow_torch.datasets.columns.fields import children, field_of, has_field, innermost, nearest_fields
from airflow_torch.datasets.columns.values import naming
from airflow_torch.datasets.columns.vectors import is_vector
from airflow_torch.errors import ConfigurationError
from airflow_torch.prepare.encoding.counts import MAX_VOCABULARY
from airflow_torch.settings.arguments import as_bool, as_choice, as_int, is_unset

_KINDS = (features.Numeric, features.Categorical, features.Label, features.Tokens, features.Column)
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_DTYPES_BY_ALIAS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64"}


@dataclass(frozen=True)
class Settings:
    """A checked feature. What does not apply to its kind keeps the default."""

    kind: str
    columns: list[str]
    standardize: bool = True
    min_count: int = 1
    max_size: int | None = None
    max_length: int | None = None
    lowercase: bool = False
    classes: list[str] | None = None  # as text, until the column's type is known
    dtype: str | None = None
    fill: str | None = None


def check_features(given: Any) -> dict[str, Settings]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise ConfigurationError(
            f"features must map names to features, as in {{'x': features.Numeric(['age'])}}, not {given!r}."
        )
    checked = {}
    for name, feature in given.items():
        with naming(f"Feature {name!r}"):
            checked[name] = _check(feature)
    return checked


def check_columns(wanted: Mapping[str, Iterable[str]], schema: pa.Schema) -> None:
    """`wanted` holds the columns of each feature."""
    problems = (
        f"Feature {name!r} needs the column {column!r}, {problem}"
        for name, columns in wanted.items()
        for column in columns
        if (problem := _problem(column, schema))
    )
    if message := " ".join(islice(problems, 10)):
        raise ConfigurationError(message)


def _problem(column: str, schema: pa.Schema) -> str | None:
    if not has_field(schema, column):
        return f"which is not there. {nearest_fields(column, schema)}"
    field = field_of(schema, column)
    if (members := children(field)) and not is_vector(innermost(field.type)):
        names = ", ".join(repr(member.name) for member in members[:20])
        return f"a struct, which cannot become a tensor as a whole. Name its fields: {names}."
    return None


def subject(name: str, column: str) -> str:
    return f"Feature {name!r}, column {column!r}"


def _check(feature: Any) -> Settings:
    kind = next((cls for cls in _KINDS if isinstance(feature, cls)), None)
    if kind is None:
        raise ConfigurationError(
            f"it must be a Numeric, Categorical, Label, Tokens or Column, not {feature!r}. "
            "For another encoding, use transform."
        )
    options = {name: getattr(feature, name) for name in kind.template_fields}
    columns = options.pop("columns") if "columns" in options else [options.pop("column")]
    checked = {name: _CHECKS[name](name, value) for name, value in options.items() if not is_unset(value)}
    return Settings(kind.__name__.lower(), _columns(columns), **checked)


def _columns(given: Any) -> list[str]:
    names = list(given) if _is_ordered(given) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigurationError(f"columns are named by text, and at least one is needed; found {given!r}.")
    return names


def _classes(name: str, given: Any) -> list[str]:
    if not _is_ordered(given) or not (classes := list(given)) or any(value is None for value in classes):
        raise ConfigurationError(f"{name} must be a list of labels in the order of their ids, not {given!r}.")
    return [str(value) for value in classes]


def _is_ordered(given: Any) -> bool:
    """A set would give other ids in each process."""
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | set | frozenset)


def _dtype(name: str, given: Any) -> str:
    text = np.dtype(given).name if isinstance(given, type) else str(given).removeprefix("torch.")
    return as_choice(name, _DTYPES_BY_ALIAS.get(text, text), (*_DTYPES, "uint16", "uint32", "uint64"))


_CHECKS: dict[str, Any] = {
    "standardize": as_bool,
    "lowercase": as_bool,
    "min_count": lambda name, value: as_int(name, value, minimum=1),
    "max_length": lambda name, value: as_int(name, value, minimum=1),
    "max_size": lambda name, value: as_int(name, value, minimum=1, maximum=MAX_VOCABULARY),
    "classes": _classes,
    "dtype": _dtype,
    "fill": lambda _, value: str(value).strip(),
}
