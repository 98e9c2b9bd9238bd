"""What a column of text holds: which cells are missing, and which spellings fit all the others."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.missing import MISSING, MISSING_IN_TEXT
from airflow_torch.sources.delimited.dates import is_in_calendar
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.value_formats import Spelling

_FEW_VALUES = 200  # Python checks these in less time than Arrow takes to compile a pattern
_FIRST_VALUES = 20  # of more, these are checked first, which rules out most spellings at little cost
_LONGEST_WITNESS = 100
_LIKE_A_NUMBER = re.compile(r"\W{0,2}(?!0\d)\d+([., ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?\W{0,2}")


class Seen(NamedTuple):
    """What is known of one column of one file."""

    fits: frozenset[str] | None = None  # None while it has shown no value
    witness: str = ""  # the value that last ruled out a spelling
    missing: frozenset[str] = frozenset()
    lead: int = 0  # by how many the numbers outnumber the other values, among the first

    def merged(self, other: "Seen") -> "Seen":
        if self.fits is None or other.fits is None:
            fits = other.fits if self.fits is None else self.fits
        else:
            fits = self.fits & other.fits
        witness = self.witness if fits == self.fits else other.witness
        return Seen(fits, witness, self.missing | other.missing, self.lead + other.lead)

    def after(self, column: pa.Array, spellings: Mapping[str, Spelling], options: CsvOptions) -> "Seen":
        is_text = not spellings or self.fits == frozenset()
        values = column if is_text else _trimmed(column.unique() if len(column) > _FEW_VALUES else column)
        is_missing = pc.is_in(values, _missing(options.null_value, is_text=False))
        missing = self.missing
        if is_missing.true_count:
            missing |= set(values.filter(is_missing).unique().to_pylist())
        if (is_empty := is_missing.true_count == len(values)) or is_text:
            return self._replace(fits=self.fits if is_empty else frozenset(), missing=missing)
        values = values.filter(pc.invert(is_missing)) if is_missing.true_count else values
        if options.is_permissive and options.declared is not None:
            values = values.filter(_is_readable(values, spellings))
        first = (values if len(values) <= _FEW_VALUES else values[:_FIRST_VALUES]).to_pylist()
        lead = sum(1 if _LIKE_A_NUMBER.fullmatch(value[:64]) else -1 for value in first[:_FIRST_VALUES])
        left, fits, last = spellings.keys() if self.fits is None else self.fits, set[str](), -1
        for spelling in (one for name, one in spellings.items() if name in left and name not in fits):
            last = max(last, misfit := _misfit(values, first, spelling))
            if misfit < 0:
                fits.update((spelling.name, *spelling.implies))
        witness = values[last].as_py()[:_LONGEST_WITNESS] if last >= 0 else self.witness
        return Seen(frozenset(fits.intersection(left)), witness, missing, self.lead + lead)


def _misfit(values: pa.Array, first: list[str], spelling: Spelling) -> int:
    """The place of the first value that is not spelt this way, or -1."""
    for place, value in enumerate(first):
        match = spelling.regex.fullmatch(value)
        if not match or (spelling.family == "time" and not is_in_calendar(match.groupdict())):
            return place
    if len(first) == len(values):
        return -1
    fitting = spelling.read(values).is_valid() if spelling.family == "time" else spelling.matches(values)
    return pc.index(fitting, False).as_py()


def _trimmed(column: pa.Array) -> pa.Array:
    """Without the spaces around a value, and with a plain minus."""
    values = pc.utf8_trim_whitespace(column)
    has_minus = b"\xe2" in bytes(values.buffers()[2] or b"")  # its first byte: far quicker than replacing
    return pc.replace_substring(values, "\u2212", "-") if has_minus else values


def misfits(column: pa.Array, spellings: Mapping[str, Spelling], options: CsvOptions) -> list[int]:
    """The rows whose value no spelling can read."""
    if not spellings:
        return []
    values = present(column, options)
    distinct = values.unique().drop_null()
    wrong = distinct.filter(pc.invert(_is_readable(distinct, spellings)))
    return pc.indices_nonzero(pc.is_in(values, wrong)).to_pylist() if len(wrong) else []


def _is_readable(values: pa.Array, spellings: Mapping[str, Spelling]) -> pa.Array:
    found = pa.repeat(False, len(values))
    for spelling in spellings.values():
        if found.false_count and spelling.matches(values).true_count:
            found = pc.or_(found, spelling.read(values).is_valid())
    return found


def present(column: pa.Array, options: CsvOptions, *, is_text: bool = False) -> pa.Array:
    """With nulls for the missing values. Only text keeps the spaces around it."""
    values = column if is_text else _trimmed(column)
    is_missing = pc.is_in(values, _missing(options.null_value, is_text=is_text))
    return pc.if_else(is_missing, None, values) if is_missing.true_count else values


def missing_spellings(null_value: str | None, *, is_text: bool) -> frozenset[str]:
    if null_value is None:
        return MISSING_IN_TEXT if is_text else MISSING
    return frozenset(("", null_value) if is_text else ("", null_value, null_value.strip(), "NaN"))


@lru_cache(16)
def _missing(null_value: str | None, *, is_text: bool) -> pa.Array:
    return pa.array(sorted(missing_spellings(null_value, is_text=is_text)))
