"""Gives rows to predict on the types that training's rows had.

A CSV column may be text in one file and numbers in the next. A date counts in days, and a timestamp does not.
"""

from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import innermost, is_list
from airflow_torch.datasets.columns.lists import is_text
from airflow_torch.datasets.columns.missing import MISSING
from airflow_torch.datasets.columns.packing import with_leaf
from airflow_torch.errors import DataError

_KINDS = {
    "date": pa.types.is_date,
    "timestamp": pa.types.is_timestamp,
    "duration": pa.types.is_duration,
    "time of day": pa.types.is_time,
}
NUMBER = "number"


def null_if_missing(values: pa.Array) -> pa.Array:
    """As text, with a null for each spelling of a missing value."""
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    return pc.if_else(pc.is_in(text, pa.array(sorted(MISSING))), None, text)


def parse_text(values: pa.Array, trained: pa.DataType) -> pa.Array:
    """A CSV column is text where it has no value, or one such as 007."""
    if not is_text(values.type) and not pa.types.is_null(values.type):
        return values
    text = null_if_missing(values)
    if text.null_count == len(text):
        return pa.nulls(len(text), trained)
    for kind in [trained] if pa.types.is_temporal(trained) else [pa.int64(), pa.float64(), pa.bool_()]:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return text.cast(kind)
    found = text.drop_null().unique()
    odd = found.filter(pc.match_substring_regex(found, r"[^-+.0-9eE]"))
    raise DataError(
        f"it was no text in training, and now holds {(odd if len(odd) else found)[0].as_py()!r:.100}. "
        "State its type in source_schema, or cast it in refine."
    )


def reshape_lists(values: pa.Array, trained: pa.DataType) -> pa.Array:
    """Spark has no lists of a fixed size."""
    if not is_list(values.type):
        return values
    try:
        return values.cast(with_leaf(trained, innermost(values.type)))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(f"its lists must have the shape of training's, {trained} ({error}).") from None


def time_kinds(fields: Iterable[pa.Field]) -> dict[str, str]:
    """Of the fields that hold times. The unit is left out, since every encoding converts it."""
    return {field.name: kind for field in fields if (kind := _kind(field.type)) != NUMBER}


def as_time_kind(values: pa.Array, trained: str) -> pa.Array:
    """A date is its midnight in UTC. Any other change of kind is refused."""
    found, leaf = _kind(values.type), _leaf(values.type)
    if found == trained or values.null_count == len(values) or pa.types.is_null(leaf):
        return values
    if (found, trained) == ("date", "timestamp"):
        return _cast(values, pa.timestamp("us"))
    if (found, trained) == ("timestamp", "date"):
        instants = _cast(values, pa.timestamp(leaf.unit))  # or the day would be that of the zone
        dates = _cast(instants, pa.date32())
        if _cast(dates, pa.timestamp(leaf.unit)).equals(instants):
            return dates
        leaf = "a timestamp that is not at midnight in UTC"
    raise DataError(f"it held a {trained} in training, and now holds {leaf}. Cast it in refine.")


def _cast(values: pa.Array, leaf: pa.DataType) -> pa.Array:
    try:
        return values.cast(with_leaf(values.type, leaf))
    except pa.ArrowInvalid as error:
        raise DataError(f"a value does not fit {leaf} ({error}). Cast it in refine.") from None


def _kind(kind: pa.DataType) -> str:
    return next((name for name, is_kind in _KINDS.items() if is_kind(_leaf(kind))), NUMBER)


def _leaf(kind: pa.DataType) -> pa.DataType:
    leaf = innermost(kind)
    return _leaf(leaf.value_type) if pa.types.is_dictionary(leaf) else leaf
