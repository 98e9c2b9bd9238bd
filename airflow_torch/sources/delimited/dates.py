"""Dates and times: Spark's patterns as regular expressions, and the text that matches them as numbers."""

import re
from calendar import monthrange

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.errors import ConfigurationError

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {n: at for at, name in enumerate(_MONTHS.split(), 1) for n in (name, name[:3])} | {"sept": 9}
_HOUR, _SIXTY, _HALF = r"2[0-3]|[01]?\d", r"[0-5]\d", "(?P<half>[AaPp][Mm])"
_FRACTION = r"(?P<fraction>\d{1,6})0{0,3}"  # a finer one would not arrive exactly

ZONE = r"(?:Z|UTC|GMT|(?P<sign>[-+])(?P<hours>[01]\d)(?::?(?P<minutes>[0-5]\d))?)"
TIME = (
    rf"[ T](?P<hour>{_HOUR}):(?P<minute>{_SIXTY})(?::(?P<second>{_SIXTY})(?:[.,]{_FRACTION})?)?(?: ?{_HALF})?"
)

_LETTERS = {
    "yyyy|uuuu|y": r"(?P<year>\d{4})",
    "yy": r"(?P<short_year>\d\d)",
    "MM?": r"(?P<month>1[0-2]|0?[1-9])",
    "MMMM?": f"(?P<month_name>(?i:{'|'.join(_MONTH_NUMBERS)}))",
    "dd?": r"(?P<day>3[01]|[12]\d|0?[1-9])",
    "HH?|hh?": f"(?P<hour>{_HOUR})",
    "mm": f"(?P<minute>{_SIXTY})",
    "ss": f"(?P<second>{_SIXTY})",
    "S+": _FRACTION,
    "a": _HALF,
    "E+": "[A-Za-z]{3,9}",
    "X+|x+|Z+|z+": ZONE,
    r"\[": "(?:",
    r"\]": ")?",
}
_TWO_DIGITS = {
    "MM": r"(?P<month>1[0-2]|0[1-9])",
    "dd": r"(?P<day>3[01]|[12]\d|0[1-9])",
    "HH": r"(?P<hour>\d\d)",
}


def date_regex(pattern: str) -> str:
    """From a pattern such as dd/MM/yyyy."""
    regex = ""
    runs_together = re.search("MMdd|ddMM|HHmm|yMM", pattern)
    for token in (match[0] for match in re.finditer(r"'[^']*'|([A-Za-z])\1*|.", pattern)):
        known = next((part for form, part in _LETTERS.items() if re.fullmatch(form, token)), None)
        if known is None and token[0].isascii() and token[0].isalpha():
            raise ConfigurationError(
                f"{token!r} in the date pattern {pattern!r} is not supported. Write it like "
                "'dd/MM/yyyy HH:mm:ss', or read the column as STRING and convert it in refine."
            )
        regex += (runs_together and _TWO_DIGITS.get(token)) or known or re.escape(token.strip("'"))
    if regex.count("<minute>") > ("<hour>" in regex):
        raise ConfigurationError(f"In the date pattern {pattern!r}, mm is minutes. Write MM for the month.")
    try:
        re.compile(regex)
    except re.error:
        raise ConfigurationError(f"The date pattern {pattern!r} repeats a part, or lacks a ].") from None
    return regex


def is_in_calendar(parts: dict[str, str | None]) -> bool:
    """For one value, what `read_times` checks of many: a pattern lets 30 February and 13:00 PM pass."""
    year = int(parts.get("year") or 2000 + int(parts.get("short_year") or -30))
    month = _MONTH_NUMBERS.get((parts.get("month_name") or "").lower()) or int(parts.get("month") or 1)
    day, hour = int(parts.get("day") or 1), int(parts.get("hour") or 0)
    is_day = year > 0 and (day < 29 or day <= monthrange(year, month)[1])
    return is_day and hour <= (12 if parts.get("half") else 23)


def read_times(values: pa.Array, regex: str, kind: pa.DataType, zone: str) -> pa.Array:
    """Null where a value does not match, or is not in the calendar. `zone` is for times that name none."""
    coded = values.dictionary_encode()
    found = pc.extract_regex(coded.dictionary, f"^(?:{regex})$")
    parts = dict(zip((field.name for field in found.type), found.flatten(), strict=True))

    def text(name: str) -> pa.Array:
        part = parts.get(name, pa.nulls(len(found), pa.string()))
        return pc.if_else(pc.equal(part, ""), None, pc.utf8_lower(part))

    def number(part: pa.Array, default: int = 0) -> np.ndarray:
        return part.cast(pa.int64()).fill_null(default).to_numpy()

    def has(name: str, value: str) -> np.ndarray:
        return pc.equal(text(name), value).fill_null(False).to_numpy(zero_copy_only=False)

    year = 2000 + number(text("short_year")) if "short_year" in parts else number(text("year"), 1970)
    names, numbers = pa.array(list(_MONTH_NUMBERS)), pa.array(list(_MONTH_NUMBERS.values()))
    month = numbers.take(pc.index_in(text("month_name"), names)) if "month_name" in parts else text("month")
    months = ((year - 1970) * 12 + number(month, 1) - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (number(text("day"), 1) - 1).astype("m8[D]")
    wrong = (days.astype("M8[M]") != months) | (year < 1) | found.is_null().to_numpy(zero_copy_only=False)
    if kind == pa.date32():
        return pa.array(days, kind, mask=wrong).take(coded.indices)
    hour, is_am, is_pm = number(text("hour")), has("half", "am"), has("half", "pm")
    wrong |= hour > np.where(is_am | is_pm, 12, 23)
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    offset = (number(text("hours")) * 60 + number(text("minutes"))) * np.where(has("sign", "-"), -1, 1)
    seconds = ((days.astype("int64") * 24 + hour) * 60 + number(text("minute")) - offset) * 60
    micros = (seconds + number(text("second"))) * 10**6 + number(pc.utf8_rpad(text("fraction"), 6, "0"))
    times = pa.array(micros, pa.timestamp("us"), mask=wrong)
    if kind.tz and zone != "UTC":
        has_zone = pc.match_substring_regex(coded.dictionary, r"(Z|UTC|GMT|:.*[-+]\d\d(:?\d\d)?)$")
        times = pc.if_else(has_zone, times.cast(kind), _in_zone(times, zone).cast(kind))
    return times.cast(kind).take(coded.indices)


def _in_zone(times: pa.Array, zone: str) -> pa.Array:
    try:
        return pc.assume_timezone(times, zone, ambiguous="earliest", nonexistent="latest")
    except pa.ArrowInvalid:
        raise ConfigurationError(f"The option timeZone must be like 'Europe/Oslo', not {zone!r}.") from None
