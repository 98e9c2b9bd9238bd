"""Makes a column of values as JSON spells them. A value keeps its meaning, or is refused."""

import base64
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.columns.fields import innermost, is_list
from airflow_torch.datasets.columns.lists import is_number, is_text
from airflow_torch.datasets.columns.missing import MISSING
from airflow_torch.datasets.columns.packing import is_binary
from airflow_torch.prepare.encoding.row_errors import RowError

_ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_PLAIN = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_DURATION = re.compile(r"P(?=.)(?:(\d+)D)?(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?")
_DATA_URI = re.compile(r"\Adata:[^,]*;base64,")

_Reader = Callable[[Any], Any]


class _WrongValueError(Exception):
    def __init__(self, wanted: str, found: Any) -> None:
        super().__init__(f"needs {wanted}, and found {found!r:.100}")


def to_column(name: str, values: list[Any], trained: pa.DataType | None) -> pa.Array:
    """Of the kind that training had, if that is known. A number keeps its own type, so none is rounded."""
    found = set(map(type, values)) - {type(None)}
    if not found:
        return pa.nulls(len(values), trained)
    read, taken_as_is = _reader(trained)
    if found <= taken_as_is and (len(found) == 1 or found == {int, float}):
        with suppress(*_ARROW_ERRORS):
            is_unsigned = found == {int} and trained == pa.uint64()
            return pa.array(
                values, trained if is_unsigned else _PLAIN[float if float in found else found.pop()]
            )
    converted = []
    for row, value in enumerate(values):
        try:
            converted.append(read(value))
        except _WrongValueError as error:
            raise RowError(f"Column {name!r} {error}.", row) from None
    try:
        return pa.array(converted)
    except _ARROW_ERRORS as error:
        row = _first_misfit(converted)
        raise RowError(
            f"Column {name!r} cannot hold {values[row]!r:.100} ({str(error)[:200]}). Give it values of one "
            "type, and integers of at most 64 bits.",
            row,
        ) from None


def in_trained_type(name: str, values: pa.Array, trained: pa.DataType) -> pa.Array:
    """For a transform, which may count on the type. Values that it cannot hold stay as they are."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type == trained:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), trained)
    kinds = innermost(values.type), innermost(trained)
    if any(map(pa.types.is_temporal, kinds)) and any(map(is_number, kinds)):  # a cast would guess the unit
        raise RowError(
            f"Column {name!r} held {trained} in training, and now holds {values.type}. Convert it, since a "
            "number does not tell its unit of time.",
            values.is_valid().index(True).as_py(),
        )
    with suppress(*_ARROW_ERRORS):
        if pa.types.is_decimal(trained) and pa.types.is_floating(values.type):
            return values.cast(pa.string()).cast(trained)
        cast = values.cast(trained)
        if "float" in str(trained) or cast.cast(values.type).equals(values):
            return cast
    return values


def _first_misfit(values: list[Any]) -> int:
    fitting, failing = 0, len(values)
    while failing - fitting > 1:
        try:
            pa.array(values[: (middle := (fitting + failing) // 2)])
            fitting = middle
        except _ARROW_ERRORS:
            failing = middle
    return fitting


@lru_cache(maxsize=1024)
def _reader(kind: pa.DataType | None) -> tuple[_Reader, set[type]]:
    """What converts a value, and the Python types that need no converting."""
    if kind is None:
        return _as_it_is, set(_PLAIN)
    if is_list(kind):
        return _nullable(_list_reader(_reader(kind.value_type)[0], getattr(kind, "list_size", None))), set()
    if pa.types.is_struct(kind):
        return _nullable(_struct_reader({field.name: _reader(field.type)[0] for field in kind})), set()
    if is_text(kind):
        return _nullable(_text), {str}
    if is_binary(kind):
        return _nullable(_bytes), {bytes}
    scalars: list[tuple[Callable[[pa.DataType], bool], _Reader, set[type]]] = [
        (pa.types.is_boolean, _boolean, {bool}),
        (pa.types.is_integer, _number, {int, float}),
        (pa.types.is_floating, _number, {int, float}),
        (pa.types.is_decimal, _number, {int, float}),
        (pa.types.is_date, _date, set()),
        (pa.types.is_timestamp, _timestamp, set()),
        (pa.types.is_time, _time, set()),
        (pa.types.is_duration, _duration, set()),
    ]
    found = ((_nullable(read, MISSING), plain) for is_kind, read, plain in scalars if is_kind(kind))
    return next(found, _reader(None))


def _as_it_is(value: Any) -> Any:
    """But for numpy's wrappers, and for NaN and NaT, which are pandas' nulls in a column of any type."""
    plain = value.tolist() if isinstance(value, np.ndarray | np.number | np.bool_) else value
    return None if isinstance(plain, float | datetime) and plain != plain else plain


def _nullable(read: _Reader, spellings: frozenset[str] = frozenset()) -> _Reader:
    def read_or_null(value: Any) -> Any:
        plain = _as_it_is(value)
        return (
            None if plain is None or (isinstance(plain, str) and plain.strip() in spellings) else read(plain)
        )

    return read_or_null


def _list_reader(read: _Reader, size: int | None) -> _Reader:
    def read_list(value: Any) -> list[Any]:
        if not isinstance(value, list | tuple) or size not in (None, len(value)):
            raise _WrongValueError("a list" if size is None else f"a list of {size} values", value)
        return list(map(read, value))

    return read_list


def _struct_reader(readers: dict[str, _Reader]) -> _Reader:
    def read_struct(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise _WrongValueError(f"an object with the keys {list(readers)[:20]}", value)
        return {name: read(value.get(name)) for name, read in readers.items()}

    return read_struct


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _WrongValueError("text", value)
    return value


def _bytes(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    with suppress(TypeError, ValueError):
        return base64.b64decode(_DATA_URI.sub("", value).replace("\n", ""), validate=True)
    raise _WrongValueError("a file's bytes or their base64 (a path is read only by prefetch_files)", value)


def _boolean(value: Any) -> bool:
    spelt = {"true": True, "false": False}.get(value.strip().lower()) if isinstance(value, str) else value
    if not isinstance(spelt, int | float) or spelt not in (0, 1):
        raise _WrongValueError("true or false", value)
    return bool(spelt)


def _number(value: Any) -> int | float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if isinstance(value, str | Decimal) and _NUMBER.fullmatch(text := str(value).strip()):
        return int(text) if text.lstrip("+-").isdigit() and len(text) <= 20 else float(text)
    raise _WrongValueError("a number", value)


def _timestamp(value: Any, wanted: str = "a time such as '2024-05-01T09:30:00Z'") -> datetime:
    """In UTC, as is one that names no zone. A number is refused, since it does not tell its unit."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(found := value, datetime):
            found = datetime.fromisoformat(str(value).strip() if isinstance(value, str | date) else "")
        return found.astimezone(UTC).replace(tzinfo=None) if found.tzinfo else found
    raise _WrongValueError(wanted, value)


def _date(value: Any) -> date:
    wanted = "a date such as '2024-05-01'"
    if (instant := _timestamp(value, wanted)).time() != time():
        raise _WrongValueError(wanted, value)
    return instant.date()


def _time(value: Any) -> time:
    with suppress(TypeError, ValueError):
        if not (found := value if isinstance(value, time) else time.fromisoformat(value)).tzinfo:
            return found
    raise _WrongValueError("a time of day such as '09:30:00'", value)


def _duration(value: Any) -> timedelta:
    if isinstance(value, timedelta):
        return value
    if isinstance(value, str) and (match := _DURATION.fullmatch(value)):
        days, hours, minutes, seconds = map(float, match.groups("0"))
        with suppress(OverflowError):
            return timedelta(days, seconds, minutes=minutes, hours=hours)
    raise _WrongValueError("a duration such as 'P1DT2H30M'", value)
