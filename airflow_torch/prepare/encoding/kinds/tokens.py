"""`Tokens`: a list of ids for each row, from a vocabulary of words, or as the column holds them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import is_list, values_of
from airflow_torch.datasets.columns.lists import decoded, is_text, join_lists, split_lists
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.encoding.fitted import Fitted, column_errors
from airflow_torch.prepare.encoding.vocabulary import (
    RESERVED_IDS,
    UNKNOWN_ID,
    VOCABULARY_OPTIONS,
    Ids,
    VocabularyFitter,
    id_type,
    vocabulary_of,
)
from airflow_torch.settings.arguments import as_bool, as_int


class TokensFitter(VocabularyFitter):
    output_type = pa.list_(pa.null())

    def __init__(self, title: str, options: Mapping[str, Any], empty: pa.Array) -> None:
        super().__init__(title, options, empty)
        self.has_ids = pa.types.is_integer(self.items(empty).type)
        self.largest_id = 0

    def items(self, values: pa.Array) -> pa.Array:
        return _as_tokens(values, self.options["max_length"], self.options["lowercase"])[1]

    def add(self, values: pa.Array) -> None:
        if self.has_ids:
            self.largest_id = max(self.largest_id, pc.max(self.items(values)).as_py() or 0)
        else:
            super().add(values)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.largest_id = max(self.largest_id, other.largest_id)

    def dump(self) -> dict[str, Any]:
        return {**super().dump(), "largest_id": self.largest_id}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.largest_id = state["largest_id"]


@dataclass(frozen=True)
class FittedTokens(Fitted):
    """`vocabulary[i]` has the id `i + 2`. There is no vocabulary where the column held ids already."""

    kind = "tokens"
    option_checks: ClassVar = {
        **VOCABULARY_OPTIONS,
        "max_length": partial(as_int, minimum=1),
        "lowercase": as_bool,
    }
    fitter = TokensFitter
    holds_ids = True
    first_id = RESERVED_IDS

    vocabulary: list[str] | None = field(repr=False)
    vocab_size: int  # the size of the embedding, reserved ids included
    max_length: int | None
    lowercase: bool

    @cached_property
    def ids(self) -> Ids:
        return Ids.of(self.vocabulary or [], RESERVED_IDS)

    @classmethod
    def fit(cls, fitters: list[TokensFitter], columns: list[str], earlier: Self | None) -> Self:
        [fitter] = fitters
        if fitter.has_ids:
            before = earlier.vocab_size if earlier and earlier.vocabulary is None else 0
            words, size = None, max(before, fitter.largest_id + 1)
        else:
            words = fitter.vocabulary(vocabulary_of(earlier, columns[0]))
            size = len(words) + RESERVED_IDS
        return cls(columns, words, size, fitter.options["max_length"], fitter.options["lowercase"])

    def encode(self, name: str, batch: pa.RecordBatch) -> pa.Array:
        with column_errors(name, self.columns[0]):
            lengths, tokens = _as_tokens(values_of(batch, self.columns[0]), self.max_length, self.lowercase)
            if self.vocabulary is not None:
                ids = self.ids.look_up(tokens, UNKNOWN_ID, UNKNOWN_ID)
                return join_lists(lengths, pa.array(ids.astype(id_type(self.vocab_size))))
            if len(tokens) and not pa.types.is_integer(tokens.type):
                raise DataError("it was fitted on token ids, and found text. Pass ids.")
            return join_lists(lengths, tokens.cast(pa.int64()))

    def coerce(self, values: pa.Array, index: int) -> pa.Array:
        was_text = self.vocabulary is not None and pa.types.is_primitive(values.type)
        return values.cast(pa.string()) if was_text else values

    def values_by_id(self) -> list[list[Any]]:
        return [] if self.vocabulary is None else [self.vocabulary]

    def id_counts(self) -> list[int]:
        return [self.vocab_size]

    def describe_kind(self) -> str:
        return "Tokens of given ids" if self.vocabulary is None else "Tokens"


def _as_tokens(values: pa.Array, max_length: int | None, lowercase: bool) -> tuple[np.ndarray, pa.Array]:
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
