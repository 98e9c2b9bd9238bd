"""Turns Arrow columns into numpy arrays, without a copy where the layouts agree."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.columns.scalars import from_decimals, has_unit, microseconds
from airflow_torch.datasets.columns.vectors import is_vector
from airflow_torch.errors import ConfigurationError, DataError

DTYPE_KEY = b"dtype"
LENGTHS_SUFFIX = "_lengths"
_TEXT_AND_BYTES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
)


class Ragged(NamedTuple):
    """Rows of unequal length, end to end."""

    values: np.ndarray  # (sum of lengths, *inner shape)
    lengths: np.ndarray  # (rows,) int64


def tensor_dtype(field: pa.Field) -> str | None:
    """The dtype that the field asks to be handed out as, where it is stored as another."""
    name = (field.metadata or {}).get(DTYPE_KEY)
    return name.decode() if name else None


def is_ragged(kind: pa.DataType) -> bool:
    kind = _storage_type(kind)
    return _is_any_list(kind) and not pa.types.is_fixed_size_list(kind)


def is_text_or_bytes(kind: pa.DataType) -> bool:
    """Also inside lists."""
    kind = _storage_type(kind)
    if _is_any_list(kind):
        return is_text_or_bytes(kind.value_type)
    return kind in _TEXT_AND_BYTES or pa.types.is_fixed_size_binary(kind)


def length_names(field: pa.Field) -> list[str]:
    """What a batch holds beside the column: the lengths of each level of its outer lists that can vary."""
    kind, names = field.type, list[str]()
    while is_ragged(kind) and not is_text_or_bytes(kind):
        names.append(field.name + LENGTHS_SUFFIX + (f"_{len(names) + 1}" if names else ""))
        kind = _storage_type(kind).value_type
    return names


def has_fixed_size(kind: pa.DataType) -> bool:
    """Whether no list in this type can vary in length."""
    kind = _storage_type(kind)
    return not _is_any_list(kind) or (not is_ragged(kind) and has_fixed_size(kind.value_type))


def check_fields(fields: list[pa.Field], *, allow_text: bool = False) -> None:
    """Refuse columns that cannot become tensors, all in one error. `allow_text` is also for bytes."""
    others = [field for field in fields if _leaf_dtype(field.type) is None and not is_vector(field.type)]
    others = [field for field in others if not (allow_text and is_text_or_bytes(field.type))]
    if refused := [f"{field.name!r} ({field.type})" for field in others]:
        more = f" and {len(refused) - 20} more" if len(refused) > 20 else ""
        raise ConfigurationError(
            "A tensor holds numbers, booleans, dates, times or lists of them, so these columns cannot become "
            f"tensors: {', '.join(refused[:20])}{more}. "
            "Name the columns that you want with columns=[...], or encode these with PrepareOperator."
        )
    names = {field.name for field in fields}
    for field in fields:
        if taken := sorted(names.intersection(length_names(field))):
            raise ConfigurationError(
                f"The lengths of the list column {field.name!r} are handed out as "
                f"{taken[0]!r}, but another column has that name. "
                "Rename it, or leave it out with columns=[...]."
            )


def least_row_bytes(schema: pa.Schema) -> int:
    """A row's size as arrays, counting one item for each list of unknown length."""
    return sum(_least_bytes(field.type) for field in schema)


def to_numpy(field: pa.Field, array: pa.Array) -> np.ndarray | Ragged:
    """(rows, *shape), or Ragged for a list of varying length. The result may be a read-only view."""
    if not is_ragged(array.type):
        return _dense(field, array)
    array = _to_storage(array)
    return Ragged(_dense(field, _items(array)), _lengths(array))


def to_nested(field: pa.Field, array: pa.Array) -> tuple[np.ndarray, list[np.ndarray]]:
    """The innermost items of lists of lists, end to end, and the lengths at each level."""
    levels = []
    while is_ragged(array.type):
        array = _to_storage(array)
        levels.append(_lengths(array))
        array = _items(array)
    return _dense(field, array), levels


def numpy_converter(field: pa.Field) -> Callable[[pa.Array], np.ndarray | Ragged]:
    """`to_numpy` for many arrays of one field. Packed numbers skip its Python, which holds the GIL."""
    general = partial(to_numpy, field)
    is_packed = pa.types.is_fixed_size_list(field.type)
    leaf, shape = (field.type.value_type, (field.type.list_size,)) if is_packed else (field.type, ())
    if not (pa.types.is_integer(leaf) or pa.types.is_floating(leaf)) or shape == (0,):
        return general
    dtype = _leaf_dtype(leaf)
    assert dtype is not None
    row_bytes = dtype.itemsize * math.prod(shape)

    def convert(array: pa.Array) -> np.ndarray | Ragged:
        *masks, values = array.buffers()
        if any(mask is not None for mask in masks) or not len(array):
            return general(array)
        skipped = array.values.offset * dtype.itemsize if is_packed else 0
        return np.ndarray((len(array), *shape), dtype, values, skipped + array.offset * row_bytes)

    return convert


def _dense(field: pa.Field, array: pa.Array) -> np.ndarray:
    if isinstance(array.type, pa.FixedShapeTensorType):
        tensors = _dense(field, array.storage)
        tensors = tensors.reshape(len(array), *array.type.shape)
        order = array.type.permutation
        return tensors.transpose(0, *(axis + 1 for axis in order)) if order else tensors
    array = _to_storage(array)
    if not _is_any_list(array.type):
        return _leaf(field, array)
    width = array.type.list_size if pa.types.is_fixed_size_list(array.type) else _one_length(field, array)
    items = _dense(field, _items(array))
    present = items.reshape(len(array) - array.null_count, width, *items.shape[1:])
    if not array.null_count:
        return present
    rows = np.full((len(array), *present.shape[1:]), np.nan, _dtype_with_nan(field, present.dtype))
    rows[_valid(array)] = present
    return rows


def _leaf(field: pa.Field, array: pa.Array) -> np.ndarray:
    if pa.types.is_decimal(array.type) or (has_unit(array.type) and array.type.unit != "us"):
        array = _as_numbers(field, array)
    dtype = _leaf_dtype(array.type)
    assert dtype is not None, "check_fields refuses such a column"
    if not len(array):
        return np.empty(0, dtype)
    if pa.types.is_date64(array.type):
        array = array.cast(pa.date32())
    if pa.types.is_boolean(array.type):
        values = _bits(array.buffers()[1], array)
    else:
        values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    if array.null_count:
        values = values.astype(_dtype_with_nan(field, dtype))
        values[~_valid(array)] = np.nan
    return values


def _as_numbers(field: pa.Field, array: pa.Array) -> pa.Array:
    try:
        return microseconds(array) if has_unit(array.type) else from_decimals(array, tensor_dtype(field))
    except DataError as error:
        raise DataError(f"Column {field.name!r}: {error}") from None


def _dtype_with_nan(field: pa.Field, stored: np.dtype) -> np.dtype:
    if stored.kind == "f":
        return stored
    if "float" in (tensor_dtype(field) or ""):
        return np.dtype(np.float64)
    raise DataError(
        f"Column {field.name!r} ({field.type}) has a null, and only a float tensor can hold one, as NaN. "
        "Fill or filter the nulls, cast the column to a float, encode it with PrepareOperator, "
        "or leave it out with columns=[...]."
    )


def _one_length(field: pa.Field, array: pa.Array) -> int:
    lengths = _lengths(array)[_valid(array)] if array.null_count else _lengths(array)
    if len(lengths) and lengths.min() != lengths.max():
        raise uneven_inner_lists_error(field, lengths.min(), lengths.max())
    return int(lengths[0]) if len(lengths) else 0


def uneven_inner_lists_error(field: pa.Field, one: object, other: object) -> DataError:
    return DataError(
        f"Lists inside the fixed-size lists of column {field.name!r} need one size, and have the sizes "
        f"{one} and {other}. Give them one size with a transform in PrepareOperator, "
        "or leave the column out with columns=[...]."
    )


def _lengths(array: pa.Array) -> np.ndarray:
    if not len(array):
        return np.empty(0, np.int64)
    offsets = array.offsets
    dtype = np.dtype(f"i{offsets.type.byte_width}")
    if pa.types.is_list_view(array.type) or pa.types.is_large_list_view(array.type):
        lengths = np.frombuffer(array.buffers()[2], dtype, len(array), array.offset * dtype.itemsize)
    else:
        lengths = np.diff(
            np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)
        )
    return (lengths * _valid(array) if array.null_count else lengths).astype(np.int64)


def _items(array: pa.Array) -> pa.Array:
    """The items of the lists that are not null. `flatten` does the same, but imports pyarrow.compute."""
    if not array.null_count and len(array):
        if pa.types.is_fixed_size_list(array.type):
            size = array.type.list_size
            return array.values.slice(array.offset * size, len(array) * size)
        if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            offsets = array.offsets
            return array.values[offsets[0].as_py() : offsets[-1].as_py()]
    return array.flatten()


def _valid(array: pa.Array) -> np.ndarray:
    return _bits(array.buffers()[0], array)


def _bits(buffer: pa.Buffer, array: pa.Array) -> np.ndarray:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8, offset=first)
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(np.bool_)


def _to_storage(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return _to_storage(array.storage)
    return _to_storage(array.dictionary_decode()) if pa.types.is_dictionary(array.type) else array


def _storage_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _storage_type(kind.storage_type)
    return _storage_type(kind.value_type) if pa.types.is_dictionary(kind) else kind


def _is_any_list(kind: pa.DataType) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, lists) and not pa.types.is_map(kind)


def _leaf_dtype(kind: pa.DataType) -> np.dtype | None:
    kind = _storage_type(kind)
    if _is_any_list(kind):
        return _leaf_dtype(kind.value_type)
    if pa.types.is_boolean(kind):
        return np.dtype(np.bool_)
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    if pa.types.is_date(kind):
        return np.dtype(np.int32)
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    if pa.types.is_unsigned_integer(kind):
        return np.dtype(f"u{kind.byte_width}")
    if pa.types.is_integer(kind) or (pa.types.is_temporal(kind) and not pa.types.is_interval(kind)):
        return np.dtype(f"i{kind.byte_width}")
    return None


def _least_bytes(kind: pa.DataType) -> int:
    kind = _storage_type(kind)
    if _is_any_list(kind):
        return getattr(kind, "list_size", 1) * _least_bytes(kind.value_type)
    dtype = _leaf_dtype(kind)
    return 0 if dtype is None else dtype.itemsize
