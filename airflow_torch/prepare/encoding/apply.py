"""Encodes a batch: a pure function of the fitted features and the rows."""

from collections.abc import Mapping
from functools import singledispatch
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.arrays import DTYPE_KEY
from airflow_torch.datasets.columns.fields import values_of
from airflow_torch.datasets.columns.packing import pack
from airflow_torch.datasets.columns.values import (
    as_categories,
    as_floats,
    as_labels,
    as_tokens,
    join_lists,
    naming,
    nest,
    uneven_lists,
)
from airflow_torch.datasets.columns.vectors import as_lists, is_vector
from airflow_torch.errors import DataError
from airflow_torch.prepare.encoding.fitted import (
    NULL_ID,
    UNKNOWN_ID,
    Fitted,
    FittedCategorical,
    FittedColumn,
    FittedLabel,
    FittedNumeric,
    FittedTokens,
)
from airflow_torch.prepare.encoding.validation import check_columns, subject
from airflow_torch.prepare.encoding.vocabulary import Ids

_NOT_A_CLASS = -1


def apply_features(features: Mapping[str, Fitted], batch: pa.RecordBatch) -> pa.RecordBatch:
    """One packed column for each feature."""
    check_columns({name: fitted.columns for name, fitted in features.items()}, batch.schema)
    fields, columns = [], []
    for name, fitted in features.items():
        columns.append(_encode(fitted, name, batch))
        holds_ids = isinstance(fitted, FittedCategorical | FittedLabel | FittedTokens)
        fields.append(pa.field(name, columns[-1].type, metadata={DTYPE_KEY: b"int64"} if holds_ids else None))
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


@singledispatch
def _encode(fitted: Fitted, name: str, batch: pa.RecordBatch) -> pa.Array:
    raise TypeError(f"{type(fitted).__name__} is not one of the five features.")


@_encode.register
def _numeric(fitted: FittedNumeric, name: str, batch: pa.RecordBatch) -> pa.Array:
    rows = np.empty((batch.num_rows, fitted.width), np.float32)
    start = 0
    for column, width in zip(fitted.columns, fitted.widths, strict=True):
        part = slice(start, start + width)
        with naming(subject(name, column)):
            rows[:, part] = _scaled(as_floats(values_of(batch, column)), fitted, part)
        start += width
    return nest(pa.array(rows.ravel()), [fitted.width])


def _scaled(values: np.ndarray, fitted: FittedNumeric, part: slice) -> np.ndarray:
    mean, std = np.array(fitted.mean[part]), np.array(fitted.std[part])
    if values.shape[1] == 0:
        values = np.full((len(values), len(mean)), np.nan)
    if values.shape[1] != len(mean):
        raise uneven_lists(len(mean), values.shape[1])
    values = np.where(np.isfinite(values), values, mean)
    with np.errstate(over="ignore"):
        scaled = ((values - mean) / std if fitted.standardize else values).astype(np.float32)
    if (overflowed := np.isinf(scaled)).any():
        raise DataError(f"{values[overflowed][0]} is too large for float32. Clip it in refine or transform.")
    return scaled


@_encode.register
def _categorical(fitted: FittedCategorical, name: str, batch: pa.RecordBatch) -> pa.Array:
    rows = np.empty((batch.num_rows, len(fitted.columns)), _id_type(max(fitted.cardinalities)))
    for index, (column, ids) in enumerate(zip(fitted.columns, fitted.ids, strict=True)):
        with naming(subject(name, column)):
            rows[:, index] = _look_up(as_categories(values_of(batch, column)), ids, UNKNOWN_ID, NULL_ID)
    return nest(pa.array(rows.ravel()), [len(fitted.columns)])


@_encode.register
def _label(fitted: FittedLabel, name: str, batch: pa.RecordBatch) -> pa.Array:
    with naming(subject(name, fitted.columns[0])):
        lengths, labels = as_labels(values_of(batch, fitted.columns[0]))
        ids = _look_up(labels, fitted.ids, _NOT_A_CLASS, _NOT_A_CLASS)
        if unseen := labels.filter(pa.array(ids == _NOT_A_CLASS)).unique().to_pylist():
            raise DataError(
                f"found {_some(unseen)}, outside the classes {_some(fitted.classes)}. Classes come from "
                "'train' unless you list them all in Label(classes=...). List them, or drop such rows."
            )
    narrow = pa.array(ids.astype(_id_type(fitted.num_classes)))
    return narrow if lengths is None else join_lists(lengths, narrow)


@_encode.register
def _tokens(fitted: FittedTokens, name: str, batch: pa.RecordBatch) -> pa.Array:
    with naming(subject(name, fitted.columns[0])):
        values = values_of(batch, fitted.columns[0])
        lengths, tokens = as_tokens(values, max_length=fitted.max_length, lowercase=fitted.lowercase)
        if fitted.vocabulary is not None:
            ids = _look_up(tokens, fitted.ids, UNKNOWN_ID, UNKNOWN_ID)
            return join_lists(lengths, pa.array(ids.astype(_id_type(fitted.vocab_size))))
        if len(tokens) and not pa.types.is_integer(tokens.type):
            raise DataError("it was fitted on token ids, and found text. Pass ids.")
        return join_lists(lengths, tokens.cast(pa.int64()))


@_encode.register
def _column(fitted: FittedColumn, name: str, batch: pa.RecordBatch) -> pa.Array:
    with naming(subject(name, fitted.columns[0])):
        values = values_of(batch, fitted.columns[0])
        if is_vector(values.type):
            values = as_lists(values, fitted.size or 0)
        return pack(values, fitted.dtype, fitted.fill)


def _look_up(values: pa.Array, ids: Ids, unknown: int, null: int) -> np.ndarray:
    """Looks up each distinct value once, so that the cost does not grow with the vocabulary."""
    encoded = pc.dictionary_encode(values)
    distinct = encoded.dictionary.to_pylist()
    found = (ids.find(value, unknown, null) for value in distinct)
    table = np.array([*found, null], np.int32)
    return table[encoded.indices.fill_null(len(distinct)).to_numpy()]


def _id_type(count: int) -> np.dtype:
    """The narrowest signed type that holds the ids below `count`."""
    return np.min_scalar_type(-max(count, 1))


def _some(values: list[Any]) -> str:
    return ", ".join(map(repr, values[:10])) + (f" and {len(values) - 10} more" if len(values) > 10 else "")
