"""Inside rank 0: makes what a function returned into data that every Airflow can store as an XCom."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from datetime import date
from enum import Enum
from numbers import Integral, Real
from typing import Any

from airflow_torch.errors import ConfigurationError

MOST_BYTES = 1 << 20
MOST_LEVELS = 32
# PostgreSQL refuses a NUL in JSON, and UTF-8 has no lone surrogates.
_UNSTORABLE_TEXT = re.compile("[\0\ud800-\udfff]")
_AIRFLOWS_KEYS = ("__classname__", "__id__", "__type", "__var")
_TOO_LARGE = f"is over {MOST_BYTES >> 20} MiB as JSON"


def as_xcom(value: Any) -> Any:
    plain = _Conversion().convert(value, "value", 0)
    if len(json.dumps(plain, ensure_ascii=False).encode()) > MOST_BYTES:
        raise _unsuitable("value", _TOO_LARGE)
    return plain


class _Conversion:
    """Counts the least room that the value takes, so that a huge one is refused before it is copied."""

    def __init__(self) -> None:
        self._room = MOST_BYTES

    def convert(self, value: Any, place: str, level: int) -> Any:
        self._room -= 1 + (len(value) if isinstance(value, str) else 0)
        if self._room < 0:
            raise _unsuitable("value", _TOO_LARGE)
        if level > MOST_LEVELS:
            raise _unsuitable("value", f"is nested over {MOST_LEVELS} levels deep")
        value = _built_in(value, place)
        if isinstance(value, Mapping):
            return self._mapping(value, place, level + 1)
        if isinstance(value, list | tuple):
            return [self.convert(item, f"{place}[{index}]", level + 1) for index, item in enumerate(value)]
        return _scalar(value, place)

    def _mapping(self, value: Mapping[Any, Any], place: str, level: int) -> dict[str, Any]:
        plain = {}
        for key, item in value.items():
            name = self.convert(key, f"a key of {place}", level)
            if isinstance(name, list | dict) or name in _AIRFLOWS_KEYS:
                raise _unsuitable(place, f"has the key {key!r}")
            plain[str(name)] = self.convert(item, f"{place}[{key!r}]", level)
        if len(plain) < len(value):
            raise _unsuitable(place, "has keys that are the same as text")
        return plain


def _built_in(value: Any, place: str) -> Any:
    """One level of an object that stands for plain data."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Real):  # the widest of numpy's floats has no counterpart to become
        return value
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not (hasattr(value, "tolist") and hasattr(value, "shape")):  # as tensors and numpy's values have
        return value
    try:
        if math.prod(size or 1 for size in value.shape) <= MOST_BYTES:
            return value.tolist()
    except (RuntimeError, TypeError) as error:
        raise _unsuitable(place, f"is a {type(value).__name__} that cannot be read ({error})") from None
    raise _unsuitable(place, _TOO_LARGE)


def _scalar(value: Any, place: str) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        if _UNSTORABLE_TEXT.search(value):
            raise _unsuitable(place, "holds a NUL or a lone surrogate")
        return str(value)
    if isinstance(value, Integral):
        if not -(2**63) <= int(value) < 2**64:
            raise _unsuitable(place, "is an integer of over 64 bits")
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    raise _unsuitable(place, f"is a {type(value).__name__}")


def _unsuitable(place: str, fault: str) -> ConfigurationError:
    return ConfigurationError(
        f"What the function returns must suit an XCom, and {place} {fault}. Return numbers, text, small "
        "tensors, or lists and dicts of those. Save a model with run.save_model, and write anything else "
        "to the folder in AIRFLOW_TORCH_OUTPUT."
    )
