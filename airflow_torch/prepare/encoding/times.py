"""Gives new rows the kind of time that training had: a date counts in days, and a timestamp does not."""

from collections.abc import Iterable

import pyarrow as pa

from airflow_torch.datasets.columns.fields import innermost
from airflow_torch.datasets.columns.packing import with_leaf
from airflow_torch.errors import DataError

_KINDS = {
    "date": pa.types.is_date,
    "timestamp": pa.types.is_timestamp,
    "duration": pa.types.is_duration,
    "time of day": pa.types.is_time,
}
NUMBER = "number"


def time_kinds(fields: Iterable[pa.Field]) -> dict[str, str]:
    """Of the fields that hold times. The unit is left out, since every encoding converts it."""
    return {field.name: kind for field in fields if (kind := _kind(field.type)) != NUMBER}


def as_kind(values: pa.Array, trained: str) -> pa.Array:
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
