"""The packed form of a column: numbers without nulls, alone or in lists.

Rows of one shape are fixed-size lists, and ragged rows are lists. Where a field's metadata names a
`dtype`, the numbers are stored in a narrower type, and readers cast them back.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import is_list
from airflow_torch.datasets.columns.lists import (
    decoded,
    fixed_items,
    is_number,
    join_lists,
    nest,
    split_lists,
)
from airflow_torch.datasets.columns.scalars import from_decimals, has_unit, microseconds
from airflow_torch.datasets.columns.to_numpy import length_names, tensor_dtype
from airflow_torch.errors import ConfigurationError, DataError

_EXACT_INTEGERS = 2**53  # in a float64
_BINARY = (
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_fixed_size_binary,
    pa.types.is_binary_view,
)


def pack(values: pa.Array, dtype: str | None = None, fill: str | None = None) -> pa.Array:
    """Apply the rules of `features.Column`."""
    values = decoded(values)
    if pa.types.is_fixed_size_list(values.type):
        return nest(pack(fixed_items(values), dtype, fill), [values.type.list_size])
    if is_binary(values.type):
        values = _byte_lists(values.cast(pa.large_binary()))
    if is_list(values.type):
        lengths, items = split_lists(values)
        return join_lists(lengths, pack(items, dtype, fill))
    numbers = _numbers(values, dtype)
    if dtype is not None:
        numbers = _cast(numbers, pa.from_numpy_dtype(np.dtype(dtype)))
    return _without_nulls(numbers, fill)


def is_binary(kind: pa.DataType) -> bool:
    return any(is_kind(kind) for is_kind in _BINARY)


def check_names(schema: pa.Schema) -> None:
    """The loader adds `<name>_lengths` beside each ragged column."""
    names = set(schema.names)
    for field in schema:
        if taken := sorted(names.intersection(length_names(field))):
            raise ConfigurationError(
                f"The output {taken[0]!r} clashes with the lengths that the loader adds "
                f"to the ragged output {field.name!r}. Rename one of them."
            )


def unpacked_schema(schema: pa.Schema) -> pa.Schema:
    """The types that a dataset's columns stand for, where they are stored in narrower ones."""
    return pa.schema(
        pa.field(field.name, with_leaf(field.type, pa.type_for_alias(dtype)))
        if (dtype := tensor_dtype(field))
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


def _numbers(values: pa.Array, dtype: str | None) -> pa.Array:
    kind = values.type
    if is_number(kind):
        return values
    if pa.types.is_null(kind):
        return values.cast(pa.float32())
    if pa.types.is_decimal(kind):
        return from_decimals(values, dtype)
    if pa.types.is_date(kind):
        return values.cast(pa.date32(), safe=False).cast(pa.int32()).cast(pa.int64())
    if has_unit(kind):
        return microseconds(values)
    raise ConfigurationError(
        f"{kind} cannot become a tensor. Encode it with Categorical, Label or Tokens, "
        "or turn it into numbers in transform."
    )


def _cast(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Floats may round. Any other loss is an error."""
    if values.type == target:
        return values
    if pa.types.is_integer(values.type) and pa.types.is_floating(target):
        _check_no_ids(values)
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


def _check_no_ids(integers: pa.Array) -> None:
    """Integers this large are nearly always ids, which rounding would merge."""
    for value in pc.min_max(integers).as_py().values():
        if abs(value or 0) > _EXACT_INTEGERS:
            raise DataError(
                f"the integer {value} is beyond 2**53, where no float tells neighbours apart. Keep it an "
                "integer, with fill= for nulls, or use Numeric to have it rounded."
            )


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
