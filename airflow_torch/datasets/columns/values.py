"""Reads Arrow columns as numbers, categories or tokens. Fitting and applying share these rules."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.missing import MISSING
from airflow_torch.datasets.columns.scalars import has_unit, ticks
from airflow_torch.datasets.columns.vectors import Vectors, is_vector
from airflow_torch.errors import ConfigurationError, DataError

_NUMBER = r"^[-+\x{2212}]?(0|[1-9]\d*([,. ]\d{3})*)?([.,]\d+)?([eE][-+]?\d+)?$"
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put what was being done in front of an error about values."""
    try:
        yield
    except (ConfigurationError, DataError) as error:
        raise type(error)(f"{subject}: {error}") from None


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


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


def as_floats(values: pa.Array) -> np.ndarray:
    """float64 (B, n), with NaN for a null. n is 0 where no row of a list column tells its length."""
    values = decoded(values)
    if is_vector(values.type):
        return Vectors.of(values).dense()
    if not is_list(values.type):
        return _scalar_floats(values)[:, None]
    lengths, items = split_lists(values)
    floats, present = _scalar_floats(items), lengths > 0
    width = int(lengths.max(initial=0))
    if (lengths[present] != width).any():
        raise uneven_lists(int(lengths[present].min()), width)
    rows = np.full((len(values), width), np.nan)
    rows[present] = floats.reshape(int(present.sum()), width)
    return rows


def uneven_lists(one: int, other: int) -> DataError:
    return DataError(
        f"Numeric needs lists of one length, and found lengths {one} and {other}. Use Column for ragged rows."
    )


def check_spells_numbers(text: pa.Array) -> None:
    """Name the first cell that keeps a column of numbers as text."""
    cells = pc.utf8_trim_whitespace(text.cast(pa.large_string())).drop_null()
    odd = cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER)))
    if len(odd := odd.filter(pc.invert(pc.is_in(odd, pa.array(sorted(MISSING), odd.type))))):
        raise ConfigurationError(
            f"Numeric needs numbers, and found text such as {odd[0].as_py()!r:.100}. If that means no value, "
            "pass it as the source's option nullValue. Or use Categorical, or convert it in transform."
        )


def _scalar_floats(values: pa.Array) -> np.ndarray:
    kind = values.type
    if pa.types.is_date(kind):
        return _scalar_floats(values.cast(pa.date32(), safe=False).cast(pa.int32()))
    if has_unit(kind):
        return _scalar_floats(ticks(values)) / _TICKS_PER_SECOND[kind.unit]
    if not (is_number(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)):
        raise ConfigurationError(
            f"Numeric needs numbers, and found {kind}. Use Categorical or Tokens, or convert it in transform."
        )
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def as_categories(values: pa.Array) -> pa.Array:
    """Values that JSON holds exactly: text, integers, booleans or finite floats."""
    values = decoded(values)
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return values
    if pa.types.is_floating(kind):
        floats = values.cast(pa.float64())
        # Adding zero makes -0.0 and 0.0 one value.
        return pc.if_else(pc.is_finite(floats), pc.add(floats, 0.0), None)
    if pa.types.is_timestamp(kind):
        return values.cast(pa.timestamp("us"), safe=False).cast(pa.large_string())
    if is_text(kind) or pa.types.is_date(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return values.cast(pa.large_string())
    raise ConfigurationError(
        f"a category must be text, a number, a boolean or a date, and found {kind}. Convert it in transform."
    )


def as_labels(values: pa.Array) -> tuple[np.ndarray | None, pa.Array]:
    """The rows' lengths, where each row is a list of labels, and the labels."""
    values = decoded(values)
    lengths, items = split_lists(values) if is_list(values.type) else (None, values)
    labels = as_categories(items)
    if values.null_count or labels.null_count:
        raise DataError("a label is null, NaN or infinite. Drop or fill such rows in refine or transform.")
    return lengths, labels


def as_tokens(values: pa.Array, *, max_length: int | None, lowercase: bool) -> tuple[np.ndarray, pa.Array]:
    """The rows' lengths, and their tokens: text, or int64 where the column holds ids."""
    lengths, tokens = _all_tokens(decoded(values))
    if max_length is not None and lengths.max(initial=0) > max_length:
        positions = np.arange(len(tokens)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        lengths, tokens = np.minimum(lengths, max_length), tokens.filter(pa.array(positions < max_length))
    if not pa.types.is_integer(tokens.type):
        return lengths, pc.utf8_lower(tokens) if lowercase else tokens
    ids = tokens.cast(pa.int64(), safe=False)
    if ids.null_count or (pc.min(ids).as_py() or 0) < 0:
        raise DataError("a token id is null or negative. Use Column for lists of other integers.")
    return lengths, ids


def _all_tokens(values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    if is_text(values.type) or pa.types.is_null(values.type):
        # White space at either end would give an empty token, and so would an empty text.
        text = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
        return split_lists(pc.utf8_split_whitespace(pc.if_else(pc.equal(text, ""), None, text)))
    if is_list(values.type):
        lengths, tokens = split_lists(values)
        if pa.types.is_integer(tokens.type):
            return lengths, tokens
        if is_text(tokens.type) or pa.types.is_null(tokens.type):
            return lengths, tokens.cast(pa.large_string())
    raise ConfigurationError(
        f"Tokens needs text, lists of text or lists of ids, and found {values.type}. Convert it in transform."
    )
