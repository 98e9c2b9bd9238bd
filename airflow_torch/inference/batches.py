"""Turns new rows into the batch that the loader would have given the model.

Nothing tells an input from a target, which new rows lack. So a label that cannot be made is left out, as is
a field whose columns are absent or have no value. Its error is raised only if the model asks for it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import torch

from airflow_torch.datasets.columns.fields import has_field
from airflow_torch.datasets.columns.images import decode_images
from airflow_torch.datasets.columns.to_numpy import LENGTHS_SUFFIX
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.inference.batch_fields import BatchField, batch_fields
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.report import ScoringReport
from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.column_groups import ColumnGroups
from airflow_torch.loading.devices import device_copier
from airflow_torch.prepare.encoding.apply import check_columns
from airflow_torch.prepare.encoding.kinds.categorical import FittedCategorical
from airflow_torch.prepare.encoding.kinds.column import FittedColumn
from airflow_torch.prepare.encoding.kinds.image import BrokenPictureError, FittedImage
from airflow_torch.prepare.encoding.kinds.label import FittedLabel
from airflow_torch.prepare.encoding.kinds.text import POSITIONS_SUFFIX, FittedText
from airflow_torch.prepare.encoding.row_errors import RowError, find_bad_row
from airflow_torch.prepare.encoding.vocabulary import UNKNOWN_ID
from airflow_torch.settings.arguments import suggest

_Reason = ConfigurationError | DataError
_REFINE_TOO = "If training's refine made a column, new rows need it too."
_MOST_SCHEMAS = 64
_VALUES_AT_ONCE = 1 << 19


class _NoSuchFieldError(ConfigurationError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class InferenceBatch(dict[str, torch.Tensor]):
    """To ask for a field that was left out is an error, and so is to skip an input unnoticed."""

    left_out: dict[str, _Reason]
    columns: set[str]  # the fields that are columns as they are, as a regression's target is
    targets: set[str]  # the fields that may be one
    options: Sequence[str] = ()  # the optional parameters of the model's forward

    def part(self, start: int, stop: int) -> "InferenceBatch":
        part = InferenceBatch({name: tensor[start:stop] for name, tensor in super().items()})
        vars(part).update(vars(self))
        return part

    def why_left_out(self, name: str) -> _Reason | None:
        return self.left_out.get(_field_of(name, self.left_out))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if self._lacks_input(name) else super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> Any:
        self._check_whole()
        return super().keys()

    def items(self) -> Any:
        self._check_whole()
        return super().items()

    def _check_whole(self) -> None:
        """In `model(**batch)`, forward would take its default for an input that it had in training."""
        for name in filter(self._lacks_input, self.options):
            self.__missing__(name)

    def _lacks_input(self, name: str) -> bool:
        return _field_of(name, self.left_out) in self.left_out.keys() - self.targets

    def __missing__(self, name: str) -> NoReturn:
        if reason := self.why_left_out(name):
            raise type(reason)(f"The model asked for {name!r}. {reason}")
        names = list(super().keys())
        known = suggest(str(name), names) if names else "It has none: was the model saved by run.save_model?"
        raise _NoSuchFieldError(f"The model asked for {name!r}, which is no entry of a batch. {known}")


def _field_of(name: str, fields: dict[str, _Reason]) -> str:
    """`words_lengths` and `words_positions` come with `words`."""
    return name if name in fields else str(name).partition(LENGTHS_SUFFIX)[0].removesuffix(POSITIONS_SUFFIX)


class _Match(NamedTuple):
    """Which fields can be made of the columns that some rows have."""

    present: list[BatchField]
    absent: dict[str, _Reason]
    notes: dict[str, str]  # for the log, in place of an error that would alarm for nothing
    columns: set[str]


class BatchBuilder:
    """Threads may share one. `unread` names the source's other columns, for the hint on a missing one."""

    def __init__(self, inputs: ModelInputs, device: torch.device, unread: Sequence[str] = ()) -> None:
        self._inputs = inputs
        self._unread = [pa.field(name, pa.null()) for name in unread]
        self._move = None if device.type == "cpu" else device_copier(device)
        self._known = batch_fields(inputs)
        self.labels = {field.name for field in self._known if isinstance(field.fitted, FittedLabel)}
        self._match = lru_cache(_MOST_SCHEMAS)(self._match_columns)

    def rows_at_once(self, batch_size: int) -> int:
        """Several batches of narrow rows are encoded together, if none is padded to its own longest row."""
        widths = [field.width for field in self._known]
        if not widths or not all(widths):
            return batch_size
        return batch_size * max(1, _VALUES_AT_ONCE // (sum(widths) * batch_size))

    def __call__(self, rows: pa.RecordBatch, report: ScoringReport) -> InferenceBatch:
        match = self._match(tuple(zip(rows.schema.names, rows.schema.types, strict=True)))
        tensors: dict[str, torch.Tensor] = {}
        left_out = dict(match.absent)
        for field in match.present:
            try:
                tensors |= _tensors(field, field.encode(rows))
            except BrokenPictureError:
                raise
            except (ConfigurationError, DataError) as error:
                # `in` would never see the error, nor would `get` or `model(**batch)` for a Column.
                if field.name not in self.labels and field.has_values(rows):
                    raise _with_row(error, field, rows) from None
                left_out[field.name] = error
            else:
                _count_unseen(field, tensors[field.name], report)
        report.left_out |= {name: str(reason) for name, reason in left_out.items()} | match.notes
        batch = InferenceBatch(self._move(tensors) if self._move else tensors)
        batch.left_out, batch.columns, batch.targets = left_out, match.columns, self.labels | match.columns
        return batch

    def _match_columns(self, given: tuple[tuple[str, pa.DataType], ...]) -> _Match:
        schema, match = pa.schema(given), _Match([], {}, {}, set())
        offered = pa.schema([*schema, *self._unread])
        # A model with no record of its dataset gets the columns as they are.
        for field in self._known or batch_fields(replace(self._inputs, schema=schema)):
            if isinstance(field.fitted, FittedColumn):
                match.columns.add(field.name)
            try:
                check_columns({field.name: field.fitted.columns}, offered)
                match.present.append(field)
            except ConfigurationError as error:
                columns, reason = field.fitted.columns, ConfigurationError(f"{error} {_REFINE_TOO}")
                if any(has_field(schema, column) for column in columns):
                    raise reason from None
                match.absent[field.name] = reason
                if isinstance(field.fitted, FittedLabel | FittedColumn):
                    match.notes[field.name] = f"The rows lack {columns[0]!r}, which is usual for a target."
        return match


def _with_row(error: _Reason, field: BatchField, rows: pa.RecordBatch) -> _Reason:
    """A ConfigurationError is about a column's type, which is no one row's fault."""
    advice = "If the model does not read it, leave it out."
    if isinstance(error, DataError) and (row := find_bad_row(field.encode, rows)) is not None:
        try:
            field.encode(rows[row : row + 1])
        except DataError as own:  # the first error may be about another row
            return RowError(f"{own} {advice}", row)
    return type(error)(f"{error} {advice}")


def _tensors(field: BatchField, packed: pa.Array) -> dict[str, torch.Tensor]:
    if isinstance(field.fitted, FittedImage):
        return {field.name: torch.from_numpy(decode_images(packed.to_pylist(), field.fitted.size))}
    table = pa.table({field.name: packed})
    buffer = WindowBuffer(ColumnGroups(list(table.schema)), {})
    buffer.fill([table], table.num_rows)
    [tensors] = buffer.gather(np.arange(table.num_rows)[None], {})
    if field.dtype:
        tensors[field.name] = tensors[field.name].to(getattr(torch, field.dtype))
    if isinstance(field.fitted, FittedText) and field.fitted.pack:
        # Each row gets its own prediction, so it holds one document. Padding is at 0, as in training.
        places = torch.arange(tensors[field.name].shape[1])
        is_real = places < tensors[field.name + LENGTHS_SUFFIX][:, None]
        tensors[field.name + POSITIONS_SUFFIX] = places * is_real
    return tensors


def _count_unseen(field: BatchField, ids: torch.Tensor, report: ScoringReport) -> None:
    if isinstance(field.fitted, FittedCategorical):
        counts = [np.count_nonzero(column) for column in (ids.numpy() == UNKNOWN_ID).T]
        report.unseen.update(dict(zip(field.fitted.columns, map(int, counts), strict=True)))


def rebatch(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The last may be shorter."""
    held: list[pa.RecordBatch] = []
    room = size
    for batch in batches:
        while batch.num_rows:
            held.append(batch.slice(0, room))
            batch, room = batch.slice(held[-1].num_rows), room - held[-1].num_rows
            if not room:
                yield pa.concat_batches(held)
                held, room = [], size
    if held:
        yield pa.concat_batches(held)
