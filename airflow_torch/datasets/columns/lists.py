"""Takes Arrow arrays apart and puts them together: lists, fixed-size lists, dictionaries and tensors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.errors import ConfigurationError


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def decoded(values: pa.Array) -> pa.Array:
    """The same values without dictionary encoding or an extension type."""
    if pa.types.is_dictionary(values.type):
        return decoded(values.dictionary_decode())
    if isinstance(values.type, pa.FixedShapeTensorType):
        return _tensors(values)
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _tensors(values: pa.FixedShapeTensorArray) -> pa.Array:
    items, shape = fixed_items(values.storage), values.type.shape
    if not (axes := values.type.permutation):
        return nest(items, shape)
    order = np.arange(len(items)).reshape(len(values), *shape).transpose(0, *(axis + 1 for axis in axes))
    return nest(items.take(order.ravel()), order.shape[1:])


def nest(items: pa.Array, shape: tuple[int, ...] | list[int]) -> pa.Array:
    """Rows of one shape, from their items laid end to end."""
    if 0 in shape:
        raise ConfigurationError(f"rows of the shape {tuple(shape)} hold no values. Leave it out.")
    for size in reversed(shape):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return items


def fixed_items(values: pa.FixedSizeListArray) -> pa.Array:
    """The items of every row. A null row gives null items."""
    size = values.type.list_size
    items = values.values.slice(values.offset * size, len(values) * size)
    if values.null_count:
        return items.take(pa.array(np.arange(len(items)), mask=np.repeat(null_mask(values), size)))
    return items


def split_lists(values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The length of each row, and all items end to end. A null row is empty."""
    return pc.list_value_length(values).fill_null(0).to_numpy(), decoded(values.flatten())


def join_lists(lengths: np.ndarray, items: pa.Array) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items)


def null_mask(values: pa.Array) -> np.ndarray:
    return values.is_null().to_numpy(zero_copy_only=False)
