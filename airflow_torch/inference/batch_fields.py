"""The fields of the batches that a model was trained on, each with the way to make it from new rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import pyarrow as pa

from airflow_torch.datasets.columns.fields import innermost, struct_members, values_of
from airflow_torch.datasets.columns.lists import decoded, is_text
from airflow_torch.datasets.columns.to_numpy import check_fields, tensor_dtype, to_nested
from airflow_torch.datasets.columns.vectors import is_vector
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.config import ScoringConfig
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.prepare.encoding.coercion import (
    NUMBER,
    as_time_kind,
    null_if_missing,
    parse_text,
    reshape_lists,
    time_kinds,
)
from airflow_torch.prepare.encoding.fitted import Fitted, column_errors, load_features
from airflow_torch.prepare.encoding.kinds.categorical import FittedCategorical
from airflow_torch.prepare.encoding.kinds.column import FittedColumn
from airflow_torch.prepare.encoding.kinds.label import FittedLabel
from airflow_torch.prepare.encoding.kinds.numeric import FittedNumeric


@dataclass(frozen=True)
class BatchField:
    name: str
    fitted: Fitted
    trained: pa.DataType | None = None  # of a `Column`, as the dataset stored it
    dtype: str | None = None  # of the tensor, where the packed values have another
    times: dict[str, str] | None = None  # the kind of each column that held times; None if unknown

    def encode(self, rows: pa.RecordBatch) -> pa.Array:
        """The packed column. Types that hold the same values as in training give the same result."""
        columns = {}
        for index, column in enumerate(self.fitted.columns):
            with column_errors(self.name, column):
                values = self._coerce(decoded(values_of(rows, column)), index)
                columns[column] = self._coerce_time(values, column)
        return self.fitted.encode(self.name, pa.record_batch(columns))

    @property
    def width(self) -> int:
        """How many numbers each row becomes. 0 where that varies, is not known, or is a picture's."""
        if isinstance(self.fitted, FittedNumeric):
            return self.fitted.width
        if self.trained is not None:
            return int(not pa.types.is_nested(self.trained))
        # Labels may come in lists, but those are no input, so their padding moves no prediction.
        return len(self.fitted.columns) if isinstance(self.fitted, FittedCategorical | FittedLabel) else 0

    def has_values(self, rows: pa.RecordBatch) -> bool:
        columns = (decoded(values_of(rows, column)) for column in self.fitted.columns)
        present = (null_if_missing(values) if is_text(values.type) else values for values in columns)
        return any(values.null_count < len(values) for values in present)

    def _coerce(self, values: pa.Array, index: int) -> pa.Array:
        if self.trained is None:
            return self.fitted.coerce(values, index)
        return reshape_lists(parse_text(values, self.trained), self.trained)

    def _coerce_time(self, values: pa.Array, column: str) -> pa.Array:
        if self.times is None:
            return values
        # A category is looked up by its text, so a date and its spelling are one.
        if self.fitted.holds_ids and (column not in self.times or is_text(innermost(values.type))):
            return values
        return as_time_kind(values, self.times.get(column, NUMBER))


def batch_fields(inputs: ModelInputs) -> list[BatchField]:
    """The fitted features. Without any, each column that the loader can hand out."""
    columns = list(_leaves(inputs.schema or ()))
    stored = {column.name: field for column in columns if (field := _from_stored_column(column))}
    if not inputs.features:
        # Prepare stores times as numbers. In other datasets, the schema tells their kinds.
        times = inputs.times if inputs.times is not None or inputs.transform else time_kinds(columns)
        return [replace(field, times=times) for field in stored.values()]
    fields = []
    for name, fitted in load_features(inputs.features).items():
        if not isinstance(fitted, FittedColumn):
            fields.append(BatchField(name, fitted, dtype="int64" if fitted.holds_ids else None))
        elif name in stored:
            fields.append(replace(stored[name], fitted=replace(fitted, dtype=stored[name].dtype)))
        else:
            fields.append(BatchField(name, fitted))
    return [replace(field, times=inputs.times) for field in fields]


def needed_columns(config: ScoringConfig, inputs: ModelInputs) -> set[str] | None:
    """The names that must be read, or None for all. A transform may use any column."""
    if config.has_transform or not (fields := batch_fields(inputs)):
        return None
    used = [column for field in fields for column in field.fitted.columns]
    used += config.files.sources if config.files else ()
    # "address.zip" may be a field of "address".
    return {start for name in used for start in accumulate(name.split("."), "{}.{}".format)}


def _leaves(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    for field in fields:
        members = struct_members(field)
        yield from _leaves(members) if members else [field]


def _from_stored_column(field: pa.Field) -> BatchField | None:
    try:
        check_fields([field])
    except ConfigurationError:
        return None
    if is_vector(field.type):
        return BatchField(field.name, FittedColumn([field.name]), dtype=tensor_dtype(field))
    empty = pa.nulls(0, field.type)
    dtype = tensor_dtype(field) or to_nested(field, empty)[0].dtype.name
    packed = "float32" if dtype == "bfloat16" else dtype  # Arrow has none
    return BatchField(field.name, FittedColumn([field.name], packed), decoded(empty).type, dtype)
