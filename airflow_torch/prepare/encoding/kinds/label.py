"""`Label`: a class id for each row, or a list of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.columns.fields import is_list, values_of
from airflow_torch.datasets.columns.lists import decoded, join_lists, split_lists
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.encoding.fitted import Fitted, column_errors, is_ordered
from airflow_torch.prepare.encoding.vocabulary import (
    Ids,
    VocabularyFitter,
    as_categories,
    id_type,
    vocabulary_of,
)

_NOT_A_CLASS = -1


def _check_classes(name: str, given: Any) -> list[str]:
    """As text, until the column's type is known."""
    if not is_ordered(given) or not (classes := list(given)) or any(value is None for value in classes):
        raise ConfigurationError(f"{name} must be a list of labels in the order of their ids, not {given!r}.")
    return [str(value) for value in classes]


class LabelFitter(VocabularyFitter):
    def __init__(self, title: str, options: Mapping[str, Any], empty: pa.Array) -> None:
        super().__init__(title, options, empty)
        given = options["classes"]
        self._given = given and _typed_classes(given, self.items(empty).type)
        self.needs_rows = not given
        if is_list(decoded(empty).type):
            self.output_type = pa.list_(pa.null())

    def items(self, values: pa.Array) -> pa.Array:
        return _as_labels(values)[1]

    def overflow_advice(self) -> str:
        return "That is too many classes. Use Column for a number to predict."

    def vocabulary(self, kept: list[Any]) -> list[Any]:
        if not self._given:
            return super().vocabulary(kept)
        ids = Ids.of(kept)
        if [ids.find(value, -1, -1) for value in self._given[: len(kept)]] != list(range(len(kept))):
            raise ConfigurationError(
                f"{self.title}: classes must begin with those of fitted_from, {kept!r:.500}, so that "
                "they keep their ids. List new ones after them."
            )
        return kept + self._given[len(kept) :]


@dataclass(frozen=True)
class FittedLabel(Fitted):
    """`classes[i]` has the id `i`."""

    kind = "label"
    option_checks: ClassVar = {"classes": _check_classes}
    fitter = LabelFitter
    holds_ids = True

    classes: list[Any]

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @cached_property
    def ids(self) -> Ids:
        return Ids.of(self.classes)

    @classmethod
    def fit(cls, fitters: list[LabelFitter], columns: list[str], earlier: Self | None) -> Self:
        return cls(columns, fitters[0].vocabulary(vocabulary_of(earlier, columns[0])))

    def encode(self, name: str, batch: pa.RecordBatch) -> pa.Array:
        with column_errors(name, self.columns[0]):
            lengths, labels = _as_labels(values_of(batch, self.columns[0]))
            ids = self.ids.look_up(labels, _NOT_A_CLASS, _NOT_A_CLASS)
            if unseen := labels.filter(pa.array(ids == _NOT_A_CLASS)).unique().to_pylist():
                raise DataError(
                    f"found {_first_few(unseen)}, outside the classes {_first_few(self.classes)}. Classes "
                    "come from 'train' unless you list them all in Label(classes=...). List them, or drop "
                    "such rows."
                )
        narrow = pa.array(ids.astype(id_type(self.num_classes)))
        return narrow if lengths is None else join_lists(lengths, narrow)

    def values_by_id(self) -> list[list[Any]]:
        return [self.classes]


def _as_labels(values: pa.Array) -> tuple[np.ndarray | None, pa.Array]:
    """The rows' lengths, where each row is a list of labels, and the labels."""
    values = decoded(values)
    lengths, items = split_lists(values) if is_list(values.type) else (None, values)
    labels = as_categories(items)
    if values.null_count or labels.null_count:
        raise DataError("a label is null, NaN or infinite. Drop or fill such rows in refine or transform.")
    return lengths, labels


def _typed_classes(classes: list[str], kind: pa.DataType) -> list[Any]:
    try:
        typed = as_categories(pa.array(classes).cast(kind)).to_pylist()
    except pa.ArrowInvalid as error:
        raise ConfigurationError(f"classes must be values of the column's type, {kind} ({error}).") from None
    if None in typed or len(set(typed)) < len(typed):
        raise ConfigurationError(f"classes must be finite and differ from each other; found {classes[:20]}.")
    return typed


def _first_few(values: list[Any]) -> str:
    return ", ".join(map(repr, values[:10])) + (f" and {len(values) - 10} more" if len(values) > 10 else "")
