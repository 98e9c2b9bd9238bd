"""`Text`: a list of ids for each row, from a Hugging Face tokenizer. `prepare/text_packing.py` packs them."""

import os
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.attachments import Attachment
from airflow_torch.datasets.columns.fields import values_of
from airflow_torch.datasets.columns.lists import decoded, is_text, join_lists
from airflow_torch.datasets.prefetch import prefetch
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.encoding import tokenizer_archive
from airflow_torch.prepare.encoding.fitted import ColumnFitter, FeatureConfig, Fitted, column_errors
from airflow_torch.settings.arguments import as_bool, as_int, must_be

POSITIONS_SUFFIX = "_positions"
MAX_PACK = 1 << 24
# A tokenizer takes about a hundred times a text's size in memory.
MAX_TEXT_BYTES = 32 << 20
_BYTES_AT_ONCE = 1 << 20


def _check_source(name: str, given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        wanted = "a name on the Hugging Face hub, or a folder that save_pretrained wrote"
        raise must_be(name, wanted, type(given))
    return str(os.fspath(given))


class TextFitter(ColumnFitter):
    needs_rows = False
    output_type = pa.list_(pa.null())

    def __init__(self, title: str, options: Mapping[str, Any], empty: pa.Array) -> None:
        super().__init__(title, options, empty)
        _as_text(empty)


@dataclass(frozen=True)
class FittedText(Fitted):
    kind = "text"
    option_checks: ClassVar = {
        "tokenizer": _check_source,
        "max_length": partial(as_int, minimum=1),
        "pack": partial(as_int, minimum=2, maximum=MAX_PACK),
        "special_tokens": as_bool,
    }
    fitter = TextFitter
    holds_ids = True

    source: str  # the name or folder that the tokenizer came from
    attachment: str
    vocab_size: int  # the size of the embedding, added tokens included
    end_id: int | None
    max_length: int | None = None
    pack: int | None = None
    special_tokens: bool = True

    @cached_property
    def tokenizer(self) -> Any:
        """The stored tokenizer, as `AutoTokenizer` gives it."""
        return tokenizer_archive.load_tokenizer(self.attached.read())

    @cached_property
    def _backend(self) -> Any:
        limits = [limit for limit in (self.max_length, self.pack) if limit]
        return tokenizer_archive.load_backend(self.attached.read(), min(limits, default=None))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("tokenizer", "_backend")}

    @classmethod
    def starting_point(cls, feature: FeatureConfig, earlier: Self | None) -> Self:
        options = dict(feature.options)
        source = options.pop("tokenizer")
        if earlier and earlier.source == source:
            fitted = replace(earlier, columns=feature.columns, **options).attach(earlier.attached)
        else:
            tokenizer = tokenizer_archive.fetch_tokenizer(source)
            file = Attachment.of(tokenizer_archive.archive_tokenizer(tokenizer))
            end_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
            size = max(tokenizer.get_vocab().values()) + 1
            fitted = cls(feature.columns, source, file.name, size, end_id, **options).attach(file)
            if earlier and fitted.values_by_id()[0][: earlier.vocab_size] != earlier.values_by_id()[0]:
                raise ConfigurationError(
                    f"fitted_from has the tokenizer {earlier.source!r}, and {source!r} gives its ids to "
                    "other tokens. Name the same tokenizer, or leave fitted_from out."
                )
        fitted._check_options()
        return fitted

    def _check_options(self) -> None:
        if self.pack and self.end_id is None:
            raise ConfigurationError(
                f"pack parts documents by the end token, and the tokenizer {self.source!r} has none. "
                "Set its eos_token, and save it to a folder with save_pretrained."
            )
        if self.max_length and self.special_tokens:
            added = self._backend.num_special_tokens_to_add(is_pair=False)
            if self.max_length <= added:
                raise must_be("max_length", f"above the {added} special tokens of each row", self.max_length)

    @classmethod
    def fit(cls, fitters: list[TextFitter], columns: list[str], earlier: Self | None) -> Self:
        assert earlier, "starting_point has made it"
        return earlier

    def encode(self, name: str, batch: pa.RecordBatch) -> pa.Array:
        """Each row by itself. With `pack`, it is cut to the longest that the model has seen."""
        with column_errors(name, self.columns[0]):
            texts = _as_text(values_of(batch, self.columns[0]))
            lengths = np.zeros(len(texts), np.int64)
            rows = list(chain.from_iterable(self.tokenize(texts.drop_null())))
        lengths[texts.is_valid().to_numpy(zero_copy_only=False)] = list(map(len, rows))
        return join_lists(lengths, pa.array(np.concatenate([np.empty(0, self.id_type), *rows])))

    def tokenize(self, texts: pa.Array) -> Iterator[list[np.ndarray]]:
        """The ids of each text, a few texts at a time. The tokenizer goes on while the caller has them."""
        dtype = self.id_type
        for encodings in prefetch(self._encodings(texts), "prepare-tokenize"):
            yield [np.fromiter(encoding.ids, dtype, len(encoding)) for encoding in encodings]

    def _encodings(self, texts: pa.Array) -> Generator[list[Any], None, None]:
        sizes = pc.binary_length(texts).to_numpy()
        if sizes.max(initial=0) > MAX_TEXT_BYTES:
            raise DataError(
                f"a text has {sizes.max():,} bytes, and at most {MAX_TEXT_BYTES:,} are tokenized at once. "
                "Cut it into several rows, in refine or transform."
            )
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _BYTES_AT_ONCE, prepend=-1)).tolist()
        for start, stop in pairwise([*cuts, len(texts)]):
            part = texts[start:stop].to_pylist()
            try:
                found = self._backend.encode_batch_fast(part, add_special_tokens=self.special_tokens)
            except Exception as error:
                if type(error) is not Exception:  # which is what tokenizers raises
                    raise
                raise DataError(f"the tokenizer refuses a text ({error}). Drop such rows.") from None
            yield found

    @property
    def id_type(self) -> np.dtype:
        return np.dtype(np.uint16 if self.vocab_size <= 1 << 16 else np.int32)

    def unpacked(self) -> Self:
        """The same feature, with rows that `pack` does not cut."""
        return replace(self, pack=None).attach(self.attached)

    def coerce(self, values: pa.Array, index: int) -> pa.Array:
        return values.cast(pa.string()) if pa.types.is_primitive(values.type) else values

    def values_by_id(self) -> list[list[Any]]:
        return [list(map(self._backend.id_to_token, range(self.vocab_size)))]

    def id_counts(self) -> list[int]:
        return [self.vocab_size]


def _as_text(values: pa.Array) -> pa.Array:
    values = decoded(values)
    if not is_text(values.type) and not pa.types.is_null(values.type):
        raise ConfigurationError(
            f"Text needs text, and found {values.type}. Convert it in transform, or use Tokens for lists of "
            "words or ids."
        )
    return values.cast(pa.large_string())
