"""`Categorical`: an id for each column's value, from a vocabulary of its own."""

from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import values_of
from airflow_torch.datasets.columns.lists import nest
from airflow_torch.prepare.encoding.fitted import Fitted, column_errors
from airflow_torch.prepare.encoding.vocabulary import (
    NULL_ID,
    RESERVED_IDS,
    UNKNOWN_ID,
    VOCABULARY_OPTIONS,
    Ids,
    VocabularyFitter,
    as_categories,
    id_type,
    vocabulary_of,
)


@dataclass(frozen=True)
class FittedCategorical(Fitted):
    """In column `c`, the value `vocabularies[c][i]` has the id `i + 2`."""

    kind = "categorical"
    option_checks = VOCABULARY_OPTIONS
    fitter = VocabularyFitter
    holds_ids = True
    first_id = RESERVED_IDS
    stacks_columns = True

    vocabularies: list[list[Any]] = field(repr=False)

    @property
    def cardinalities(self) -> list[int]:
        """The size of each column's embedding, reserved ids included."""
        return self.id_counts()

    @cached_property
    def ids(self) -> list[Ids]:
        return [Ids.of(vocabulary, RESERVED_IDS) for vocabulary in self.vocabularies]

    @classmethod
    def fit(cls, fitters: list[VocabularyFitter], columns: list[str], earlier: Self | None) -> Self:
        pairs = zip(fitters, columns, strict=True)
        return cls(columns, [fitter.vocabulary(vocabulary_of(earlier, column)) for fitter, column in pairs])

    def encode(self, name: str, batch: pa.RecordBatch) -> pa.Array:
        rows = np.empty((batch.num_rows, len(self.columns)), id_type(max(self.cardinalities)))
        for index, (column, ids) in enumerate(zip(self.columns, self.ids, strict=True)):
            with column_errors(name, column):
                rows[:, index] = ids.look_up(as_categories(values_of(batch, column)), UNKNOWN_ID, NULL_ID)
        return nest(pa.array(rows.ravel()), [len(self.columns)])

    def coerce(self, values: pa.Array, index: int) -> pa.Array:
        is_decimal = pa.types.is_decimal(values.type)
        return _spell_decimals(values, self.vocabularies[index]) if is_decimal else values

    def values_by_id(self) -> list[list[Any]]:
        return self.vocabularies


def _spell_decimals(values: pa.Array, vocabulary: list[Any]) -> pa.Array:
    """A decimal category is known by its text, and 1.50 is 1.5."""
    spellings = {}
    for text in reversed(vocabulary):
        with suppress(InvalidOperation, TypeError):
            if isinstance(text, str):
                spellings[Decimal(text)] = text
    found = pc.dictionary_encode(values)
    texts = [spellings.get(value, str(value)) for value in found.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(found.indices)
