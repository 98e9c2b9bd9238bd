"""The numbers that decimals and times stand for. `Column` and the loader share these rules."""

from decimal import Decimal

import pyarrow as pa

from airflow_torch.errors import DataError

_FLOAT_DIGITS = 15  # a float64 tells all decimals of this many digits apart


def has_unit(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_duration(kind) or pa.types.is_time(kind)


def ticks(values: pa.Array) -> pa.Array:
    """int64, in the type's own unit. A zone only says how an instant is shown, so it plays no part."""
    return (
        values.view(pa.int32()).cast(pa.int64()) if values.type.bit_width == 32 else values.view(pa.int64())
    )


def microseconds(values: pa.Array) -> pa.Array:
    try:
        return ticks(values).view(pa.duration(values.type.unit)).cast(pa.duration("us")).view(pa.int64())
    except pa.ArrowInvalid as error:
        raise DataError(
            f"times become int64 microseconds, which cannot hold a value of this {values.type} ({error}). "
            "Round it, or cast it to int64 to keep its own unit, in PrepareOperator's transform."
        ) from None


def from_decimals(values: pa.Array, dtype: str | None = None) -> pa.Array:
    """int64 without decimal places, else the nearest float64. `dtype` is what the user asked for."""
    if values.type.scale <= 0:
        return _integers(values, pa.uint64() if dtype == "uint64" else pa.int64())
    if (floats := _short_decimals(values)) is not None:
        return floats
    # By way of text, which gives the nearest float: the direct cast can be one step off.
    floats = values.cast(pa.string()).cast(pa.float64())
    if "float" not in (dtype or "") and values.type.precision > _FLOAT_DIGITS:
        _check_digits(values, floats)
    return floats


def _integers(values: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return values.cast(kind)
    except pa.ArrowInvalid:
        low, high = (0, 2**64) if kind == pa.uint64() else (-(2**63), 2**63)
        found = next(value for value in values.drop_null().to_pylist() if not low <= value < high)
        raise DataError(
            f"the value {found} does not fit {kind}. Encode it with Numeric or Categorical, "
            "or from 0 to 2**64 - 1 with Column(dtype='uint64')."
        ) from None


def _short_decimals(values: pa.Array) -> pa.Array | None:
    """Faster than text, and as exact: the quotient of two exact floats is the nearest one."""
    import pyarrow.compute as pc  # slow to import, and most loaders never need it

    kind = values.type
    if not pa.types.is_decimal128(kind) or max(kind.precision, kind.scale) > 18:
        return None
    digits = values.view(pa.decimal128(kind.precision, 0)).cast(pa.int64())
    if (pc.max(pc.abs(digits)).as_py() or 0) >= 10**_FLOAT_DIGITS:
        return None
    return pc.divide(digits.cast(pa.float64()), float(10**kind.scale))


def _check_digits(values: pa.Array, floats: pa.Array) -> None:
    """Each float must print as its decimal."""
    try:
        if floats.cast(pa.string()).cast(values.type).equals(values):
            return
    except pa.ArrowInvalid:
        pass
    for value, number in zip(values.to_pylist(), floats.to_pylist(), strict=True):
        if value is not None and value != Decimal(repr(number)):
            raise DataError(
                f"the value {value} has more digits than a float64 holds. To have it rounded, use "
                "Column(dtype='float64') in PrepareOperator, or cast it to a double."
            )
