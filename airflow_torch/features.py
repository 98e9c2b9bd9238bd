"""What `PrepareOperator(features=...)` makes of a table's columns. B is the number of rows in a batch.

A column's name may also be a struct's field, as in "address.zip".
These are settings only. Column names and numbers may be templates, so they are checked when the task runs.
Each has a module of its name in `prepare/encoding/kinds`, which does the work.
"""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

__all__ = ["Feature", "Numeric", "Categorical", "Label", "Tokens", "Text", "Image", "Column"]  # noqa: RUF022


class Feature:
    """The base of the features below. For another encoding, use `transform`."""

    template_fields: ClassVar[Sequence[str]] = ()


@dataclass
class Numeric(Feature):
    """float32 (B, n), scaled to mean 0 and standard deviation 1 on `train`.

    Nulls, NaN and infinities take no part in the fit, and become the mean.

    :param columns: numbers, booleans, decimals, dates, timestamps, Spark ML vectors, or lists of one length
    :param standardize: False keeps the scale of the values
    """

    template_fields: ClassVar[Sequence[str]] = ("columns", "standardize")

    columns: str | Sequence[str]
    _: KW_ONLY
    standardize: bool | str = True


@dataclass
class Categorical(Feature):
    """int64 (B, n). Id 0 is a null, 1 a value outside the vocabulary; the rest follow in sorted order.

    With `fitted_from`, its values come first.

    :param columns: text, numbers, booleans, dates or timestamps; each column has its own vocabulary
    :param min_count: values that `train` holds fewer times are left out of the vocabulary
    :param max_size: keep only this many of each column's most frequent values; those of `fitted_from` stay
    """

    template_fields: ClassVar[Sequence[str]] = ("columns", "min_count", "max_size")

    columns: str | Sequence[str]
    _: KW_ONLY
    min_count: int | str = 1
    max_size: int | str | None = None


@dataclass
class Label(Feature):
    """Class ids from 0 in sorted order, int64 (B,). A list of labels in each row is padded with 0.

    With `fitted_from`, its classes come first. A null, or a label outside the classes, is an error.

    :param column: a label, or a list of labels, in each row
    :param classes: all classes in the order of their ids, in place of those found in `train`
    """

    template_fields: ClassVar[Sequence[str]] = ("column", "classes")

    column: str
    _: KW_ONLY
    classes: Sequence[Any] | None = None


@dataclass
class Tokens(Feature):
    """int64 ids (B, longest row), and `<name>_lengths`. Id 0 is padding, 1 a token outside the vocabulary.

    With lists of ids, `vocab_size` is the largest id in `train` plus one, so size the embedding from your
    tokenizer.

    :param column: text, which is split at white space; lists of tokens; or lists of ids, which are kept
    :param min_count: tokens that `train` holds fewer times are left out of the vocabulary
    :param max_size: keep only this many of the most frequent tokens; those of `fitted_from` stay
    :param max_length: cut longer rows to this many tokens
    :param lowercase: ignore case
    """

    template_fields: ClassVar[Sequence[str]] = ("column", "min_count", "max_size", "max_length", "lowercase")

    column: str
    _: KW_ONLY
    min_count: int | str = 1
    max_size: int | str | None = None
    max_length: int | str | None = None
    lowercase: bool | str = False


@dataclass
class Text(Feature):
    """int64 ids from a Hugging Face tokenizer, (B, longest row) padded with 0, and `<name>_lengths`.

    The tokenizer is stored with the fitted features, so only prepare downloads it.

    :param column: text
    :param tokenizer: a model's name on the hub, or a folder on the worker that `save_pretrained` wrote.
        If `fitted_from` has one of this name, its stored copy is used
    :param max_length: cut longer texts to this many tokens
    :param pack: lay the texts end to end, each with the end token, in full rows (B, pack). Beside them,
        `<name>_positions` counts from 0 in each text. It must be the only feature
    :param special_tokens: False adds none of the tokenizer's own, as for text from a chat template
    """

    template_fields: ClassVar[Sequence[str]] = ("column", "tokenizer", "max_length", "pack", "special_tokens")

    column: str
    _: KW_ONLY
    tokenizer: str | os.PathLike[str]
    max_length: int | str | None = None
    pack: int | str | None = None
    special_tokens: bool | str = True


@dataclass
class Image(Feature):
    """uint8 RGB (B, 3, size, size). The encoded bytes are stored, and the loader decodes and crops them.

    A broken picture, or a null, is a bad row: see prepare's `max_bad_rows`.

    :param column: the bytes of JPEG, PNG, WebP or other files; or their paths, with `prefetch_files`
    :param size: the side of the square. A picture whose shorter side is over 3 times this is stored as a
        JPEG at 2 times
    """

    template_fields: ClassVar[Sequence[str]] = ("column", "size")

    column: str
    _: KW_ONLY
    size: int | str = 224


@dataclass
class Column(Feature):
    """The values as they are. A null becomes NaN among floats and an empty list among lists; else an error.

    Sparse vectors are stored in full, so for long ones use `compression="zstd"`.

    :param column: numbers, booleans, times, bytes, Spark ML vectors, or lists of numbers
    :param dtype: a numpy name such as "float32"; a value that an integer type cannot hold is an error
    :param fill: the value that stands in for a null
    """

    template_fields: ClassVar[Sequence[str]] = ("column", "dtype", "fill")

    column: str
    _: KW_ONLY
    dtype: Any = None
    fill: Any = None
