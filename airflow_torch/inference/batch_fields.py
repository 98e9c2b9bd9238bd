"""The entries of the batches that a model was trained on, each with the way to make it from new rows."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.arrays import check_fields, handed_dtype, to_nested
from airflow_torch.datasets.columns.fields import children, innermost, values_of
from airflow_torch.datasets.columns.missing import MISSING
from airflow_torch.datasets.columns.packing import with_leaf
from airflow_torch.datasets.columns.values import decoded, is_list, is_text, naming
from airflow_torch.datasets.columns.vectors import is_vector
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.prepare.encoding.apply import apply_features
from airflow_torch.prepare.encoding.fitted import (
    Fitted,
    FittedCategorical,
    FittedColumn,
    FittedNumeric,
    FittedTokens,
    load_features,
)
from airflow_torch.prepare.encoding.times import NUMBER, as_kind, time_kinds
from airflow_torch.prepare.encoding.validation import subject

_MISSING = pa.array(sorted(MISSING))


@dataclass(frozen=True)
class Entry:
    name: str
    fitted: Fitted
    trained: pa.DataType | None = None  # of a `Column`, as the dataset stored it
    dtype: str | None = None  # of the tensor, where the packed values have another
    times: dict[str, str] | None = None  # the kind of each column that held times; None if unknown

    def encode(self, rows: pa.RecordBatch) -> pa.Array:
        """The packed column. Types that hold the same values as in training give the same result."""
        columns = {}
        for index, column in enumerate(self.fitted.columns):
            with naming(subject(self.name, column)):
                values = self._as_in_training(decoded(values_of(rows, column)), index)
                columns[column] = self._in_trainings_time(values, column)
        return apply_features({self.name: self.fitted}, pa.record_batch(columns)).column(0)

    def has_values(self, rows: pa.RecordBatch) -> bool:
        columns = (decoded(values_of(rows, column)) for column in self.fitted.columns)
        stated = (_stated(values) if is_text(values.type) else values for values in columns)
        return any(values.null_count < len(values) for values in stated)

    def _as_in_training(self, values: pa.Array, index: int) -> pa.Array:
        if isinstance(self.fitted, FittedNumeric):
            is_wide = self.fitted.widths[index] > 1
            return _parsed(values, pa.list_(pa.float64()) if is_wide else pa.float64())
        if isinstance(self.fitted, FittedTokens) and pa.types.is_primitive(values.type):
            return values if self.fitted.vocabulary is None else values.cast(pa.string())
        if isinstance(self.fitted, FittedCategorical) and pa.types.is_decimal(values.type):
            return _in_trainings_scale(values, self.fitted.vocabularies[index])
        if self.trained is None:
            return values
        return _shaped(_parsed(values, self.trained), self.trained)

    def _in_trainings_time(self, values: pa.Array, column: str) -> pa.Array:
        if self.times is None:
            return values
        # A category is looked up by its text, so a date and its spelling are one.
        is_category = not isinstance(self.fitted, FittedNumeric | FittedColumn)
        if is_category and (column not in self.times or is_text(innermost(values.type))):
            return values
        return as_kind(values, self.times.get(column, NUMBER))


def entries_of(inputs: ModelInputs) -> list[Entry]:
    """The fitted features. Without any, each column that the loader can hand out."""
    fields = list(_leaves(inputs.schema or ()))
    stored = {field.name: entry for field in fields if (entry := _as_stored(field))}
    if not inputs.features:
        # Prepare stores times as numbers. In other datasets, the schema tells their kinds.
        times = inputs.times if inputs.times is not None or inputs.transform else time_kinds(fields)
        return [replace(entry, times=times) for entry in stored.values()]
    entries = []
    for name, fitted in load_features(inputs.features).items():
        if not isinstance(fitted, FittedColumn):
            entries.append(Entry(name, fitted, dtype=None if isinstance(fitted, FittedNumeric) else "int64"))
        elif name in stored:
            entries.append(replace(stored[name], fitted=replace(fitted, dtype=stored[name].dtype)))
        else:
            entries.append(Entry(name, fitted))
    return [replace(entry, times=inputs.times) for entry in entries]


def _leaves(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    for field in fields:
        members = [] if is_vector(innermost(field.type)) else children(field)
        yield from _leaves(members) if members else [field]


def _as_stored(field: pa.Field) -> Entry | None:
    try:
        check_fields([field])
    except ConfigurationError:
        return None
    if is_vector(field.type):
        return Entry(field.name, FittedColumn([field.name]), dtype=handed_dtype(field))
    empty = pa.nulls(0, field.type)
    dtype = handed_dtype(field) or to_nested(field, empty)[0].dtype.name
    packed = "float32" if dtype == "bfloat16" else dtype  # Arrow has none
    return Entry(field.name, FittedColumn([field.name], packed), decoded(empty).type, dtype)


def _stated(values: pa.Array) -> pa.Array:
    """As text, with a null for each spelling of a missing value."""
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    return pc.if_else(pc.is_in(text, _MISSING), None, text)


def _parsed(values: pa.Array, trained: pa.DataType) -> pa.Array:
    """A CSV column is text where it has no value, or one such as 007."""
    if not is_text(values.type) and not pa.types.is_null(values.type):
        return values
    text = _stated(values)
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


def _in_trainings_scale(values: pa.Array, vocabulary: list[Any]) -> pa.Array:
    """A decimal category is known by its text, and 1.50 is 1.5."""
    spellings = {}
    for text in reversed(vocabulary):
        with suppress(InvalidOperation, TypeError):
            if isinstance(text, str):
                spellings[Decimal(text)] = text
    found = pc.dictionary_encode(values)
    texts = [spellings.get(value, str(value)) for value in found.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(found.indices)


def _shaped(values: pa.Array, trained: pa.DataType) -> pa.Array:
    """Spark has no lists of a fixed size."""
    if not is_list(values.type):
        return values
    try:
        return values.cast(with_leaf(trained, innermost(values.type)))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(f"its lists must have the shape of training's, {trained} ({error}).") from None
