"""What a column of text holds: which cells are missing, and which spellings fit all the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.contracts.missing import MISSING, MISSING_IN_TEXT
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.spellings import Spelling

_FIRST_VALUES = 8  # tried one by one, which rules out most spellings at little cost
_LONGEST_WITNESS = 100


@dataclass(frozen=True)
class Seen:
    """What is known of one column of one file."""

    fits: frozenset[str] | None = None  # None while it has shown no value
    witness: str = ""  # the value that last ruled out a spelling
    missing: frozenset[str] = frozenset()

    def merged(self, other: "Seen") -> "Seen":
        missing = self.missing | other.missing
        if self.fits is None or other.fits is None:
            known = other if self.fits is None else self
            return Seen(known.fits, known.witness, missing)
        fits = self.fits & other.fits
        return Seen(fits, self.witness if fits == self.fits else other.witness, missing)

    def after(self, column: pa.Array, spellings: Mapping[str, Spelling], options: CsvOptions) -> "Seen":
        is_text = not spellings or self.fits == frozenset()
        values = column if is_text else pc.utf8_trim_whitespace(column.unique())
        is_missing = pc.is_in(values, _missing(options.null_value, is_text=False))
        missing = self.missing
        if is_missing.true_count:
            missing |= set(values.filter(is_missing).unique().to_pylist())
        if is_missing.true_count == len(values):
            return Seen(self.fits, self.witness, missing)
        if is_text:
            return Seen(frozenset(), self.witness, missing)
        left = [one for one in spellings.values() if self.fits is None or one.name in self.fits]
        values = values.filter(pc.invert(is_missing)) if is_missing.true_count else values
        if options.is_permissive and options.declared is not None:
            values = values.filter(_is_readable(values, spellings))
        fits, witness = _fitting(values, left)
        return Seen(fits, witness[:_LONGEST_WITNESS] or self.witness, missing)


def _fitting(values: pa.Array, spellings: list[Spelling]) -> tuple[frozenset[str], str]:
    """The spellings that fit all values, and a value that has ruled out another."""
    witness, names = "", {spelling.name for spelling in spellings}
    for value in values[:_FIRST_VALUES].to_pylist():
        left = [spelling for spelling in spellings if spelling.regex.fullmatch(value)]
        spellings, witness = left, value if len(left) < len(spellings) else witness
    fits: set[str] = set()
    for spelling in spellings:
        is_time = spelling.family == "time"  # a pattern lets 30 February pass
        if spelling.name not in fits and (is_time or len(values) > _FIRST_VALUES):
            fitting = spelling.read(values).is_valid() if is_time else spelling.matches(values)
            if fitting.false_count:
                witness = values[pc.index(fitting, False).as_py()].as_py()
                continue
        fits.update((spelling.name, *spelling.implies))
    return frozenset(fits & names), witness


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
    values = column if is_text else pc.utf8_trim_whitespace(column)
    is_missing = pc.is_in(values, _missing(options.null_value, is_text=is_text))
    return pc.if_else(is_missing, None, values) if is_missing.true_count else values


def missing_spellings(null_value: str | None, *, is_text: bool) -> frozenset[str]:
    if null_value is None:
        return MISSING_IN_TEXT if is_text else MISSING
    return frozenset(("", null_value) if is_text else ("", null_value, null_value.strip(), "NaN"))


@lru_cache(16)
def _missing(null_value: str | None, *, is_text: bool) -> pa.Array:
    return pa.array(sorted(missing_spellings(null_value, is_text=is_text)))
