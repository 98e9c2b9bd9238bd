"""The packed form of a column: numbers without nulls, alone or in lists.

Rows of one shape are fixed-size lists, and ragged rows are lists. Where a field's metadata names a
`dtype`, the numbers are stored in a narrower type, and readers cast them back.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.encoding.arrays import LENGTHS_SUFFIX, handed_dtype
from airflow_torch.encoding.values import (
    decoded,
    fixed_items,
    is_list,
    is_number,
    join_lists,
    nest,
    split_lists,
)
from airflow_torch.errors import ConfigurationError, DataError


def pack(values: pa.Array, dtype: str | None = None, fill: str | None = None) -> pa.Array:
    """Apply the rules of `features.Column`."""
    values = decoded(values)
    if pa.types.is_fixed_size_list(values.type):
        return nest(pack(fixed_items(values), dtype, fill), [values.type.list_size])
    if pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type):
        values = _byte_lists(values)
    if is_list(values.type):
        lengths, items = split_lists(values)
        return join_lists(lengths, pack(items, dtype, fill))
    numbers = _numbers(values)
    if dtype is not None:
        numbers = _cast(numbers, pa.from_numpy_dtype(np.dtype(dtype)))
    return _without_nulls(numbers, fill)


def check_names(schema: pa.Schema) -> None:
    """The loader adds `<name>_lengths` beside each ragged column."""
    for field in schema:
        if pa.types.is_list(field.type) and field.name + LENGTHS_SUFFIX in schema.names:
            raise ConfigurationError(
                f"The output {field.name + LENGTHS_SUFFIX!r} clashes with the lengths that the loader adds "
                f"to the ragged output {field.name!r}. Rename one of them."
            )


def unpacked_schema(schema: pa.Schema) -> pa.Schema:
    """The types that a dataset's columns stand for, where they are stored in narrower ones."""
    return pa.schema(
        pa.field(field.name, with_leaf(field.type, pa.type_for_alias(dtype)))
        if (dtype := handed_dtype(field))
        else field
        for field in schema
    )


def with_leaf(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    if is_list(kind):
        return pa.list_(with_leaf(kind.value_type, leaf), getattr(kind, "list_size", -1))
    return leaf


def _byte_lists(values: pa.Array) -> pa.Array:
    content = pa.array(np.frombuffer(b"".join(values.drop_null().to_pylist()), np.uint8))
    return join_lists(pc.binary_length(values).fill_null(0).to_numpy(), content)


def _numbers(values: pa.Array) -> pa.Array:
    kind = values.type
    if is_number(kind):
        return values
    if pa.types.is_null(kind):
        return values.cast(pa.float32())
    if pa.types.is_decimal(kind):
        # By way of text, which gives the nearest float: the direct cast can be one step off.
        return _cast(values, pa.int64()) if kind.scale <= 0 else values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_date(kind):
        return values.cast(pa.date32(), safe=False).cast(pa.int32()).cast(pa.int64())
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        micros = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("us")
        return _cast(values, micros).cast(pa.int64())
    raise ConfigurationError(
        f"{kind} cannot become a tensor. Encode it with Categorical, Label or Tokens, "
        "or turn it into numbers in transform."
    )


def _cast(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Floats may round. Any other loss is an error."""
    if values.type == target:
        return values
    if pa.types.is_float16(values.type) or pa.types.is_float16(target):
        values = values.cast(pa.float64(), safe=False)
    try:
        result = values.cast(target, safe=not pa.types.is_floating(target))
    except pa.ArrowInvalid as error:
        raise DataError(f"a value does not fit {target} ({error}). Choose a dtype that holds it.") from None
    if pa.types.is_boolean(target):
        lost = values.filter(pc.not_equal(result.cast(values.type), values))
    elif pa.types.is_floating(target) and target != pa.float64():
        overflowed = np.isinf(result.to_numpy(zero_copy_only=False))
        lost = values.filter(pa.array(overflowed)).cast(pa.float64(), safe=False)
        lost = lost.filter(pc.is_finite(lost))
    else:
        return result
    if len(lost):
        dtype = np.dtype(target.to_pandas_dtype())
        raise DataError(f"the value {lost[0].as_py()} does not fit {dtype}. Choose a dtype that holds it.")
    return result


def _without_nulls(values: pa.Array, fill: str | None) -> pa.Array:
    if fill is None and not values.null_count:
        return values
    if fill is None and not pa.types.is_floating(values.type):
        raise DataError(
            f"it holds a null, which {values.type} cannot express. "
            "Use Column with fill= or a float dtype, or drop such rows."
        )
    stand_in = _fill_value("nan" if fill is None else fill, values.type)
    return pc.coalesce(values, stand_in) if values.null_count else values


def _fill_value(fill: str, kind: pa.DataType) -> pa.Scalar:
    text = {"true": "1", "false": "0"}.get(fill.lower(), fill.removesuffix(".0"))
    try:
        return pa.array([text]).cast(kind)[0]
    except pa.ArrowInvalid:
        raise ConfigurationError(f"fill must be a value that {kind} holds, not {fill}.") from None
