"""The formats of values, each a pattern and a type, and which of them fit the cells of a column.

Integers are INT up to 9 digits, then BIGINT, then DECIMAL(38,0). Fractions are DOUBLE, so more than 15 digits
need a DECIMAL in `source_schema`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.missing import MISSING, MISSING_IN_TEXT
from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.delimited.dates import TIME, ZONE, date_regex, is_in_calendar, read_times
from airflow_torch.sources.delimited.options import CsvOptions

POINT, COMMA, DAY_FIRST, MONTH_FIRST = "decimal point", "decimal comma", "day first", "month first"
LOCAL_TIME, INSTANT = pa.timestamp("us"), pa.timestamp("us", "UTC")

_FEW_VALUES = 200  # Python checks these in less time than Arrow takes to compile a pattern
_FIRST_VALUES = 20  # of more, these are checked first, which rules out most formats at little cost
_LONGEST_EXAMPLE = 100
_LIKE_A_NUMBER = re.compile(r"\W{0,2}(?!0\d)\d+([., ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?\W{0,2}")
_SPACES = " '\xa0\u202f\u2009\u2019"
_MARKS = {"": ("", _SPACES), POINT: (".", f",{_SPACES}"), COMMA: (",", f".{_SPACES}")}
_EXPONENT = r"(?:[eE](?:[-+]?(?:[0-2]?\d?\d|30[0-8])|-3[0-2]\d))?"
_INFINITY = "[-+]?(?i:inf|infinity)"
_DATES = {
    "": ("yyyy-M-d", "yyyy/M/d", "yyyy.M.d", "d MMM yyyy", "d-MMM-yyyy", "MMM d[,] yyyy"),
    DAY_FIRST: ("d/M/yyyy", "d-M-yyyy", "d.M.yyyy"),
    MONTH_FIRST: ("M/d/yyyy", "M-d-yyyy", "M.d.yyyy"),
}


@dataclass(frozen=True)
class ValueFormat:
    name: str
    family: str  # "time", "number" or "boolean"
    type: pa.DataType
    pattern: str
    convention: str = ""  # one of two conflicting ways to read the same text
    implies: tuple[str, ...] = ()  # the formats that read whatever this one does
    zone: str = "UTC"
    drops_zeros: bool = False  # 1.0 is the whole number 1

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern, re.ASCII)

    def matches(self, values: pa.Array) -> pa.Array:
        return pc.match_substring_regex(values, f"^(?:{self.pattern})$")

    def read(self, values: pa.Array, *, is_checked: bool = False) -> pa.Array:
        """Null where a value is not in this format, or the type cannot hold it."""
        is_iso = self.name in ("yyyy-M-d", "yyyy-M-d and time")
        if is_checked and (is_iso or (self.family != "time" and self.convention != COMMA)):
            with suppress(pa.ArrowInvalid):  # a cast costs far less than compiling the pattern
                return values.cast(self.type)
        if self.family == "time":
            return read_times(values, self.pattern, self.type, self.zone)
        values = pc.if_else(self.matches(values), values, None)
        if self.family == "boolean":
            return pc.match_substring_regex(values, "^(?i:true|1)$")
        if self.drops_zeros:
            values = pc.replace_substring_regex(values, "[.,]00?$", "")
        if self.convention == COMMA:
            values = pc.replace_substring(pc.replace_substring(values, ".", ""), ",", ".")
        try:
            numbers = values.cast(self.type)
        except pa.ArrowInvalid:
            numbers = _cast(pc.replace_substring_regex(values, rf"^\+|[,{_SPACES}]", ""), self.type)
        if self.type != pa.float32():
            return numbers
        overflows = pc.and_(pc.is_inf(numbers), pc.match_substring_regex(values, r"\d"))
        return pc.if_else(overflows, None, numbers)


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return values.cast(kind)
    except pa.ArrowInvalid:
        if len(values) == 1:
            return pa.nulls(1, kind)
        half = len(values) // 2
        return pa.concat_arrays([_cast(values[:half], kind), _cast(values[half:], kind)])


@lru_cache(256)
def candidate_formats(options: CsvOptions, declared: pa.DataType | None, sep: str) -> dict[str, ValueFormat]:
    """By name, the narrowest first. Empty for a column that is text whatever it holds."""
    digits = "" if declared is None else "|[01]"
    boolean = ValueFormat("boolean", "boolean", pa.bool_(), f"(?i:true|false){digits}")
    if declared is None:
        kinds = (pa.date32(), *(() if options.time_zone else (LOCAL_TIME,)), INSTANT)
        times = [one for kind in kinds for one in _times(options, kind, needs_zone=not options.time_zone)]
        times = [one for one in times if one.type != pa.date32() or "<hour>" not in one.pattern]
        found = [*times, *_inferred_numbers(options), boolean] if options.infer else []
    elif pa.types.is_date(declared) or pa.types.is_timestamp(declared):
        found = _times(options, declared, needs_zone=False)
    elif pa.types.is_integer(declared) or pa.types.is_floating(declared) or pa.types.is_decimal(declared):
        found = _declared_numbers(options, declared, sep)
    elif declared in (pa.bool_(), pa.string(), pa.binary()):
        found = [boolean] if declared == pa.bool_() else []
    else:
        raise ConfigurationError(
            f"CSV cannot hold {declared}. Make it STRING in source_schema, and refine it."
        )
    return {fmt.name: fmt for fmt in found}


def _conventions(options: CsvOptions) -> list[str]:
    return ["", *(name for name in (POINT, COMMA) if options.decimal in (None, _MARKS[name][0]))]


def _groups_of_3(marks: str, most: int) -> str:
    return "|".join(rf"[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}}){{1,{most}}}" for mark in marks)


def _digits_up_to(limit: int) -> str:
    """The numbers that have as many digits as `limit`, and are no larger."""
    digits = str(limit)
    places = [(at, int(digit)) for at, digit in enumerate(digits) if digit != "0"]
    lower = (
        rf"{digits[:at]}[{int(at == 0)}-{digit - 1}]\d{{{len(digits) - at - 1}}}" for at, digit in places
    )
    return "|".join([*lower, digits])


def _inferred_numbers(options: CsvOptions) -> list[ValueFormat]:
    """Leading zeros, and the plus of a telephone number, make text. So do digits that a double would lose."""
    found, conventions = [], _conventions(options)
    for convention in conventions:
        mark, groups = _MARKS[convention]

        def whole(digits: int, more: str = "", groups: str = groups) -> str:
            plain = rf"0|[1-9]\d{{0,{digits - 1}}}{more}|{_groups_of_3(groups, digits // 3 - 1)}"
            return rf"-?(?:{plain})|\+(?:0|[1-9]\d{{0,5}})"

        fraction = (
            rf"|[-+]?(?:(?:0|[1-9]\d{{0,15}}|{_groups_of_3(groups, 4)})[{mark}]\d*|[{mark}]\d+){_EXPONENT}"
        )
        patterns = {
            pa.int32(): whole(9),
            pa.int64(): whole(18, f"|{_digits_up_to(2**63 - 1)}") + f"|{-(2**63)}",
            pa.decimal128(38, 0): whole(38),
            pa.float64(): f"(?:{whole(15, f'|{_digits_up_to(2**53)}')}){_EXPONENT}|{_INFINITY}"
            + fraction * bool(mark),
        }
        kinds = list(patterns)
        for kind, wider in zip(kinds, (kinds, kinds[1:3], kinds[2:3], kinds[3:]), strict=True):
            rivals = [convention] if convention else conventions
            implies = tuple(_number_name(one, rival) for one in wider for rival in rivals)
            name = _number_name(kind, convention)
            found.append(ValueFormat(name, "number", kind, patterns[kind], convention, implies))
    return found


def _number_name(kind: pa.DataType, convention: str) -> str:
    return f"{kind}, {convention}".removesuffix(", ")


def _declared_numbers(options: CsvOptions, kind: pa.DataType, sep: str) -> list[ValueFormat]:
    conventions, is_whole = _conventions(options), pa.types.is_integer(kind)
    if is_whole and options.decimal is None:
        # Among commas, 1.500 is more likely a wrong value than fifteen hundred.
        conventions.remove(POINT if sep == ";" else COMMA)
    found = []
    for convention in conventions:
        mark, groups = _MARKS[convention]
        number = rf"(?:\d+|{_groups_of_3(groups, 12)})"
        if is_whole:  # not three zeros, which may be a thousand
            number += f"(?:[{mark}]00?)?" * bool(mark)
            number = number if options.decimal == "," else rf"(?:{number}|\d+\.00?)"
        else:
            number = rf"(?:{number}(?:[{mark}]\d*)?|[{mark}]\d+)" if mark else number
            number += _EXPONENT
        pattern = f"[-+]?{number}" + f"|{_INFINITY}" * pa.types.is_floating(kind)
        implies = () if convention else tuple(_number_name(kind, rival) for rival in conventions)
        name = _number_name(kind, convention)
        found.append(ValueFormat(name, "number", kind, pattern, convention, implies, drops_zeros=is_whole))
    return found


def _times(options: CsvOptions, kind: pa.DataType, *, needs_zone: bool) -> list[ValueFormat]:
    zone = options.time_zone or options.session_zone
    zoned = f"{TIME} ?{ZONE}" if needs_zone else f"(?:{TIME}(?: ?{ZONE})?)?"
    unzoned = {pa.date32(): ("", ""), LOCAL_TIME: (" and time", f"(?:{TIME})?")}
    label, suffix = unzoned.get(kind, (" and time with zone", zoned))
    found = []
    given = () if options.date_format is None else (options.date_format,)
    with_time = (*options.timestamp_formats, *(form for form in given if "<hour>" in date_regex(form)))
    for form in with_time if label else ():
        regex = date_regex(form)
        if (ZONE in regex) == (kind == INSTANT) or (kind == INSTANT and not needs_zone):
            found.append(ValueFormat(f"{form} as {kind}", "time", kind, regex, zone=zone))
    dates = {"": (*given, *_DATES[""])} if given or (label and options.timestamp_formats) else _DATES
    for convention, forms in dates.items():
        for form in forms:
            regex = date_regex(form)
            if "<hour>" not in regex or not label:
                implies = () if label else (f"{form} and time",)
                found.append(
                    ValueFormat(form + label, "time", kind, regex + suffix, convention, implies, zone)
                )
    return found


def find_unreadable(column: pa.Array, formats: Mapping[str, ValueFormat], options: CsvOptions) -> list[int]:
    """The rows whose value no format can read."""
    values = mark_missing(column, options)
    distinct = values.unique().drop_null()
    wrong = distinct.filter(pc.invert(_is_readable(distinct, formats)))
    return pc.indices_nonzero(pc.is_in(values, wrong)).to_pylist() if len(wrong) else []


def _is_readable(values: pa.Array, formats: Mapping[str, ValueFormat]) -> pa.Array:
    found = pa.repeat(False, len(values))
    for fmt in formats.values():
        if found.false_count and fmt.matches(values).true_count:
            found = pc.or_(found, fmt.read(values).is_valid())
    return found


def mark_missing(column: pa.Array, options: CsvOptions, *, is_text: bool = False) -> pa.Array:
    """With nulls for the missing values. Only text keeps the spaces around it."""
    values = column if is_text else _trim(column)
    is_missing = pc.is_in(values, _missing_array(options.null_value, is_text=is_text))
    return pc.if_else(is_missing, None, values) if is_missing.true_count else values


def _trim(column: pa.Array) -> pa.Array:
    """Without the spaces around a value, and with a plain minus."""
    values = pc.utf8_trim_whitespace(column)
    has_minus = b"\xe2" in bytes(values.buffers()[2] or b"")  # its first byte: far quicker than replacing
    return pc.replace_substring(values, "\u2212", "-") if has_minus else values


def missing_markers(null_value: str | None, *, is_text: bool) -> frozenset[str]:
    if null_value is None:
        return MISSING_IN_TEXT if is_text else MISSING
    return frozenset(("", null_value) if is_text else ("", null_value, null_value.strip(), "NaN"))


@lru_cache(16)
def _missing_array(null_value: str | None, *, is_text: bool) -> pa.Array:
    return pa.array(sorted(missing_markers(null_value, is_text=is_text)))


class ColumnStats(NamedTuple):
    """What is known of one column of one file."""

    fits: frozenset[str] | None = None  # the names of the formats that fit; None before the first value
    example: str = ""  # the value that last ruled out a format
    missing: frozenset[str] = frozenset()
    surplus: int = 0  # of numbers over other values, among the first of each block

    def merge(self, other: "ColumnStats") -> "ColumnStats":
        known = [one.fits for one in (self, other) if one.fits is not None]
        fits = frozenset.intersection(*known) if known else None
        example = self.example if fits == self.fits else other.example
        return ColumnStats(fits, example, self.missing | other.missing, self.surplus + other.surplus)

    def update(
        self, column: pa.Array, formats: Mapping[str, ValueFormat], options: CsvOptions
    ) -> "ColumnStats":
        is_text = not formats or self.fits == frozenset()
        values = column if is_text else _trim(column.unique() if len(column) > _FEW_VALUES else column)
        is_missing = pc.is_in(values, _missing_array(options.null_value, is_text=False))
        missing = self.missing
        if is_missing.true_count:
            missing |= set(values.filter(is_missing).unique().to_pylist())
        if (is_empty := is_missing.true_count == len(values)) or is_text:
            return self._replace(fits=self.fits if is_empty else frozenset(), missing=missing)
        values = values.filter(pc.invert(is_missing)) if is_missing.true_count else values
        if options.is_permissive and options.declared is not None:
            values = values.filter(_is_readable(values, formats))
        first = (values if len(values) <= _FEW_VALUES else values[:_FIRST_VALUES]).to_pylist()
        surplus = sum(1 if _LIKE_A_NUMBER.fullmatch(value[:64]) else -1 for value in first[:_FIRST_VALUES])
        left, fits, last = formats.keys() if self.fits is None else self.fits, set[str](), -1
        for fmt in (one for name, one in formats.items() if name in left and name not in fits):
            last = max(last, mismatch := _first_mismatch(values, first, fmt))
            if mismatch < 0:
                fits.update((fmt.name, *fmt.implies))
        example = values[last].as_py()[:_LONGEST_EXAMPLE] if last >= 0 else self.example
        return ColumnStats(frozenset(fits.intersection(left)), example, missing, self.surplus + surplus)


def _first_mismatch(values: pa.Array, first: list[str], fmt: ValueFormat) -> int:
    """The position of the first value that is not in this format, or -1."""
    for position, value in enumerate(first):
        match = fmt.regex.fullmatch(value)
        if not match or (fmt.family == "time" and not is_in_calendar(match.groupdict())):
            return position
    if len(first) == len(values):
        return -1
    fitting = fmt.read(values).is_valid() if fmt.family == "time" else fmt.matches(values)
    return pc.index(fitting, False).as_py()
