"""Parses arguments that may arrive as text, since templates render to strings. It runs on nodes too."""

import difflib
import math
import re
from collections.abc import Collection, Iterable
from typing import Any

from airflow_torch.errors import ConfigurationError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def is_unset(value: Any) -> bool:
    """An empty field of the trigger form renders as "None" or as nothing."""
    return value is None or (isinstance(value, str) and value.strip() in ("", "None"))


def is_template(value: Any) -> bool:
    """Whether Airflow has yet to render it: text with Jinja in it, a Param, or another task's output."""
    if isinstance(value, str):
        return any(marker in value for marker in ("{{", "{%", "{#"))
    return hasattr(value, "resolve")


def must_be(name: str, wanted: str, given: Any) -> ConfigurationError:
    return ConfigurationError(f"{name} must be {wanted}, not {given!r}.")


def as_int(name: str, value: Any, *, minimum: int | None = None, maximum: int | None = None) -> int:
    try:
        number = int(re.sub(r"\.0*$", "", str(value).strip()))
    except ValueError:
        raise must_be(name, "a whole number", value) from None
    _check_range(name, number, minimum, maximum)
    return number


def as_float(name: str, value: Any, *, minimum: float | None = None, maximum: float | None = None) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise must_be(name, "a number", value)
    _check_range(name, number, minimum, maximum)
    return number


def as_bool(name: str, value: Any) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise must_be(name, "True or False", value) from None


def as_bytes(name: str, value: Any) -> int:
    """A size such as 1000, "64MB" (powers of 1000) or "64MiB" (powers of 1024)."""
    match = _SIZE.fullmatch(str(value).strip())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
        if size > 0:
            return size
    raise must_be(name, 'a size above zero, in bytes or like "64MiB"', value)


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise must_be(name, f"one of {', '.join(map(repr, choices))}", value)
    return choice


def as_column_names(name: str, value: Any) -> tuple[str, ...]:
    columns = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not columns or not all(isinstance(column, str) and column for column in columns):
        raise must_be(name, "a column's name, or a list of names", value)
    return columns


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the real names closest to a misspelt one."""
    names = list(known)
    by_lower = {known_name.lower(): known_name for known_name in names}
    if close := difflib.get_close_matches(name.lower(), by_lower, n=3):
        return f"Did you mean {' or '.join(repr(by_lower[match]) for match in close)}?"
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"Choose from {', '.join(map(repr, names[:20]))}{more}."


def _check_range(name: str, number: float, minimum: float | None, maximum: float | None) -> None:
    if minimum is not None and number < minimum:
        raise must_be(name, f"at least {minimum}", number)
    if maximum is not None and number > maximum:
        raise must_be(name, f"at most {maximum}", number)
