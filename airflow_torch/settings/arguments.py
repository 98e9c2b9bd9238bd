"""Checks for arguments that may arrive as text, since templates render to strings."""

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


def as_int(name: str, value: Any, *, minimum: int | None = None, maximum: int | None = None) -> int:
    try:
        number = int(re.sub(r"\.0*$", "", str(value).strip()))
    except ValueError:
        raise ConfigurationError(f"{name} must be a whole number, not {value!r}.") from None
    _check_range(name, number, minimum, maximum)
    return number


def as_float(name: str, value: Any, *, minimum: float | None = None, maximum: float | None = None) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ConfigurationError(f"{name} must be a number, not {value!r}.")
    _check_range(name, number, minimum, maximum)
    return number


def as_bool(name: str, value: Any) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ConfigurationError(f"{name} must be True or False, not {value!r}.") from None


def as_bytes(name: str, value: Any) -> int:
    """A size such as 1000, "64MB" (powers of 1000) or "64MiB" (powers of 1024)."""
    match = _SIZE.fullmatch(str(value).strip())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
        if size > 0:
            return size
    raise ConfigurationError(f'{name} must be a size above zero, in bytes or like "64MiB", not {value!r}.')


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise ConfigurationError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return choice


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the real names closest to a misspelt one."""
    names = list(known)
    by_lower = {known_name.lower(): known_name for known_name in names}
    if close := difflib.get_close_matches(name.lower(), by_lower, n=3):
        return f"Did you mean {' or '.join(repr(by_lower[match]) for match in close)}?"
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"Choose from {', '.join(map(repr, names[:20]))}{more}."


def _check_range(name: str, number: float, minimum: float | None, maximum: float | None) -> None:
    if minimum is not None and number < minimum:
        raise ConfigurationError(f"{name} must be at least {minimum}, not {number}.")
    if maximum is not None and number > maximum:
        raise ConfigurationError(f"{name} must be at most {maximum}, not {number}.")
