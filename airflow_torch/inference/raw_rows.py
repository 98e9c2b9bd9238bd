"""Turns dicts, a pandas frame or an Arrow table into the columns that training's rows had."""

import difflib
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import has_field, innermost, top_columns
from airflow_torch.datasets.columns.lists import decoded, is_text
from airflow_torch.datasets.columns.missing import null_texts
from airflow_torch.datasets.columns.packing import is_binary
from airflow_torch.datasets.columns.vectors import is_vector
from airflow_torch.datasets.manifest import schema_from_text
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.inference.batch_fields import BatchField, batch_fields
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.raw_values import in_trained_type, to_column
from airflow_torch.prepare.encoding.kinds.categorical import FittedCategorical
from airflow_torch.prepare.encoding.kinds.column import FittedColumn
from airflow_torch.prepare.encoding.kinds.image import FittedImage
from airflow_torch.prepare.encoding.kinds.label import FittedLabel
from airflow_torch.prepare.encoding.row_errors import RowError
from airflow_torch.prepare.encoding.vocabulary import vocabulary_of
from airflow_torch.prepare.transform import Transform

_TIMES = {
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "duration": pa.duration("us"),
    "time of day": pa.time64("us"),
}
_NEAR = 0.8  # how alike a key must be to a column's name to count as its misspelling


class RawRows:
    """`types` has the columns to read, with training's type where that is known. Empty means all."""

    def __init__(self, inputs: ModelInputs, transform: Transform | None) -> None:
        schema = schema_from_text(inputs.input_schema) if inputs.input_schema else None
        if schema is None and not inputs.features and not inputs.transform and inputs.times is None:
            schema = inputs.schema  # it was not prepared
        self._known = set(schema.names if schema else ())
        self._feeds_transform = transform is not None
        self._labels: set[str] = set()
        self._only_if_given: set[str] = set()
        self.types: dict[str, pa.DataType | None] = {}
        fields, texts = batch_fields(inputs), {field.name: null_texts(field) for field in schema or ()}
        if transform is None:
            self._add_fields(fields, schema, texts)
            texts = {name: found for name, found in texts.items() if name in self.types.keys() - self._labels}
        elif schema and transform.name == inputs.transform:  # a stand-in may take other columns
            self.types = {field.name: _plain_type(field.type) for field in schema}
            self._labels = _label_columns(fields) & self._known
        self._null_texts = {name: pa.array(sorted(found)) for name, found in texts.items() if found}

    def _add_fields(
        self, fields: list[BatchField], schema: pa.Schema | None, texts: dict[str, set[str]]
    ) -> None:
        read, nullable = set(), set()
        for field in fields:
            fitted = field.fitted
            for column in fitted.columns:
                if schema and has_field(schema, column):
                    [name] = top_columns(schema, [column])
                    kind = _plain_type(schema.field(name).type)
                else:
                    name, kind = column, _TIMES.get((field.times or {}).get(column, ""))
                    kind = pa.binary() if isinstance(fitted, FittedImage) else kind
                # A vocabulary knows the number 7 as "007".
                is_category = fitted.stacks_columns and fitted.holds_ids and kind and is_text(kind)
                self.types[name] = None if is_category else kind
                if isinstance(fitted, FittedCategorical) and column in texts:
                    # One that is among the categories was put there by refine.
                    texts[column].difference_update(vocabulary_of(fitted, column))
                if not isinstance(fitted, FittedLabel):
                    read.add(name)
                    if not isinstance(fitted, FittedColumn) or fitted.fill is not None:
                        nullable.add(name)
        self._labels = self.types.keys() - read
        self._only_if_given = self.types.keys() - nullable  # each may be a target

    def read(self, rows: Any) -> list[pa.RecordBatch]:
        if isinstance(rows, pa.Table | pa.RecordBatch):
            whole = pa.concat_batches(rows.to_batches()) if isinstance(rows, pa.Table) and len(rows) else rows
            return [self.conform(whole)] if len(rows) else []
        if (pandas := sys.modules.get("pandas")) and isinstance(rows, pandas.DataFrame):
            return [self.conform(self._from_frame(rows))] if len(rows) else []
        if isinstance(rows, str | bytes) or not isinstance(rows, Sequence):
            raise ConfigurationError(
                f"rows must be a list of dicts, a pandas frame or an Arrow table, not a "
                f"{type(rows).__name__}. Put a single row in a list."
            )
        return [self._as_in_training(self._from_dicts(rows))] if rows else []

    def conform(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Reads what a file holds as text because it has no such type, as JSON has no dates."""
        for index, field in enumerate(rows.schema):
            trained = self.types.get(field.name)
            if trained and self._is_spelt(field, trained):
                values = self._column(field.name, rows.column(index).to_pylist())
                rows = rows.set_column(index, field.name, values)
        return self._as_in_training(rows)

    def _is_spelt(self, field: pa.Field, trained: pa.DataType) -> bool:
        found, trained = innermost(field.type), innermost(trained)
        if not is_text(found.value_type if pa.types.is_dictionary(found) else found) or is_text(trained):
            return False
        if self._feeds_transform:
            return True
        # The features parse numbers themselves.
        return field.name not in self._labels and (pa.types.is_temporal(trained) or is_binary(trained))

    def _as_in_training(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        for index, field in enumerate(rows.schema if self._feeds_transform else ()):
            if (trained := self.types.get(field.name)) and field.type != trained:
                values = in_trained_type(field.name, rows.column(index), trained)
                rows = rows.set_column(index, field.name, values)
        for name, texts in self._null_texts.items():
            if (index := rows.schema.get_field_index(name)) >= 0:
                rows = _with_nulls(rows, index, texts)
        return rows

    def _from_dicts(self, rows: Sequence[Any]) -> pa.RecordBatch:
        if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
            row = next(index for index, one in enumerate(rows) if not isinstance(one, Mapping))
            raise RowError(f"It must be a dict of values by column, not {rows[row]!r:.100}.", row)
        keys = dict.fromkeys([*rows[0], *sorted(set().union(*rows), key=str)])
        absent = [name for name in self.types if name not in keys and name not in self._only_if_given]
        given = [key for key in keys if self._is_read(key)]
        columns = self._columns({name: [row.get(name) for row in rows] for name in given})
        # Only an older model's names may lead into a struct that is among the keys.
        nulls = (name for name in absent if name.partition(".")[0] not in columns)
        columns |= {name: pa.nulls(len(rows), self.types[name]) for name in nulls}
        self._check_keys(rows, keys, [name for name, values in columns.items() if values.null_count])
        if not columns or (keys and not given):
            raise DataError(f"The rows have none of the model's columns, such as {list(self.types)[:20]}.")
        return pa.record_batch(columns)

    def _check_keys(self, rows: Sequence[Any], keys: Collection[Any], with_nulls: list[str]) -> None:
        """An absent key is a null, so a misspelt one would give a wrong prediction and no error."""
        unknown = {str(key).lower(): key for key in keys if key not in self.types and key not in self._known}
        for name in with_nulls if unknown and self.types else ():
            for near in difflib.get_close_matches(name.lower(), unknown, cutoff=_NEAR):
                key = unknown[near]
                row = next((at for at, one in enumerate(rows) if key in one and name not in one), None)
                if row is not None:
                    raise RowError(
                        f"It lacks the column {name!r}, and has {key!r}, which the model does not know. "
                        f"Rename it, or give {name!r} as null.",
                        row,
                    )

    def _from_frame(self, frame: Any) -> pa.RecordBatch:
        if not frame.columns.is_unique:
            raise DataError(
                f"The frame has the column {frame.columns[frame.columns.duplicated()][0]!r} twice."
            )
        objects, columns = {}, {}
        for name in filter(self._is_read, frame.columns):
            if (series := frame[name]).dtype == object:
                objects[name] = series.where(series.notna(), None).tolist()
            else:
                values = pa.array(series)
                columns[name] = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if not (columns := columns | self._columns(objects)):
            raise DataError(f"The frame has none of the model's columns, such as {list(self.types)[:20]}.")
        return pa.record_batch({name: columns[name] for name in frame.columns if name in columns})

    def _is_read(self, key: Any) -> bool:
        if not self.types or key in self.types:
            return isinstance(key, str)
        return not self._known and any(name.startswith(f"{key}.") for name in self.types)

    def _columns(self, lists: dict[str, list[Any]]) -> dict[str, pa.Array]:
        return {name: self._column(name, values) for name, values in lists.items()}

    def _column(self, name: str, values: list[Any]) -> pa.Array:
        """A label may hold any placeholder. One of another type counts as none."""
        try:
            return to_column(name, values, self.types.get(name))
        except RowError:
            if name not in self._labels:
                raise
            return pa.nulls(len(values), self.types[name])


def _label_columns(fields: list[BatchField]) -> set[str]:
    """Those that nothing but a `Label` reads."""
    uses = [(column, isinstance(one.fitted, FittedLabel)) for one in fields for column in one.fitted.columns]
    return {column for column, is_label in uses if is_label and (column, False) not in uses}


def _with_nulls(rows: pa.RecordBatch, index: int, texts: pa.Array) -> pa.RecordBatch:
    values = decoded(rows.column(index))
    if is_text(values.type) and (is_null := pc.is_in(values, texts)).true_count:
        return rows.set_column(index, rows.schema.names[index], pc.if_else(is_null, None, values))
    return rows


def _plain_type(kind: pa.DataType) -> pa.DataType | None:
    """None for a type that JSON may spell in several ways."""
    if is_vector(kind) or pa.types.is_null(kind) or pa.types.is_map(kind):
        return None
    return decoded(pa.nulls(0, kind)).type
