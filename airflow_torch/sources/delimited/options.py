"""What the user has said about CSV files. Whatever is None here is detected."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_bool, as_choice, as_int, nearest
from airflow_torch.sources.text import given_encoding

MOST_BAD_ROWS = 1_000_000
OWN_OPTIONS = ("decimal", "skipRows", "headerRows", "skipFooter")  # Spark's own reader would ignore these

_SHARED = """sep delimiter encoding charset quote escape comment header multiLine lineSep mode samplingRatio
    ignoreLeadingWhiteSpace ignoreTrailingWhiteSpace inferSchema enforceSchema nullValue dateFormat
    timestampFormat timestampNTZFormat timeZone"""
_SPARKS = """nanValue positiveInf negativeInf emptyValue locale preferDate timeFormat maxColumns basePath
    maxCharsPerColumn charToEscapeQuoteEscaping unescapedQuoteHandling columnNameOfCorruptRecord compression
    enableDateTimeParsingFallback singleVariantColumn inputBufferSize pathGlobFilter recursiveFileLookup
    modifiedBefore modifiedAfter ignoreCorruptFiles ignoreMissingFiles ignoredPathSegmentRegex
    columnPruning"""
_MODES = ("failfast", "dropmalformed", "permissive")


@dataclass(frozen=True)
class CsvOptions:
    encoding: str = "utf-8"
    sep: str | None = None
    quote: str = '"'
    escape: str | None = None
    comment: str = ""
    multiline: bool = True
    trusts_quotes: bool = False  # quote or multiLine was given
    trim_left: bool | None = None
    trim_right: bool | None = None
    skip_rows: int | None = None
    header_rows: int | None = None
    skip_footer: int | None = None
    header: bool | None = None
    by_position: bool = False
    infer: bool = True
    null_value: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    timestamp_formats: tuple[str, ...] = ()
    time_zone: str | None = None
    session_zone: str = "UTC"
    is_permissive: bool = False
    max_bad_rows: int = 0
    # From source_schema. It is left out of the hash, which is taken for each column.
    declared: tuple[tuple[str, pa.DataType], ...] | None = field(default=None, compare=False)


def needs_spark(given: Mapping[str, str]) -> str | None:
    """An option that only Spark's own reader knows."""
    known = {name.lower(): name for name in (*OWN_OPTIONS, *_SHARED.split(), *_SPARKS.split())}
    if unknown := [name for name in given if name not in known]:
        raise ConfigurationError(f"CSV has no option {unknown[0]!r}. {nearest(unknown[0], known.values())}")
    found = [name for name in _SPARKS.split() if name.lower() in given]
    found += ["lineSep"] if given.get("linesep", "\n") not in ("\n", "\r", "\r\n") else []
    return found[0] if found else None


def parse_options(given: Mapping[str, str], max_bad_rows: int = 0) -> CsvOptions:
    """`given` has its names in lower case."""

    def switch(name: str) -> bool | None:
        return as_bool(f"The option {name}", given[name.lower()]) if name.lower() in given else None

    def count(name: str, minimum: int) -> int | None:
        value = given.get(name.lower())
        return None if value is None else as_int(f"The option {name}", value, minimum=minimum)

    mode = as_choice("The option mode", given.get("mode", "failfast"), _MODES)
    quote, decimal = _character(given, "quote"), given.get("decimal")
    return CsvOptions(
        encoding=given_encoding(given),
        sep=_separator(given.get("sep", given.get("delimiter"))),
        quote='"' if quote is None else quote,
        escape=_character(given, "escape"),
        comment=_character(given, "comment") or "",
        multiline=switch("multiLine") is not False,
        trusts_quotes=quote is not None or "multiline" in given,
        trim_left=switch("ignoreLeadingWhiteSpace"),
        trim_right=switch("ignoreTrailingWhiteSpace"),
        skip_rows=count("skipRows", 0),
        header_rows=count("headerRows", 1),
        skip_footer=count("skipFooter", 0),
        header=switch("header"),
        by_position=bool(switch("enforceSchema")),
        infer=switch("inferSchema") is not False,
        null_value=given.get("nullvalue"),
        decimal=None if decimal is None else as_choice("The option decimal", decimal, (".", ",")),
        date_format=given.get("dateformat"),
        timestamp_formats=tuple(given[n] for n in ("timestampformat", "timestampntzformat") if n in given),
        time_zone=given.get("timezone"),
        is_permissive=mode == "permissive",
        max_bad_rows=max_bad_rows or (MOST_BAD_ROWS if mode == "dropmalformed" else 0),
    )


def _separator(sep: str | None) -> str | None:
    if sep is None:
        return None
    for written, meant in (("\\t", "\t"), ("\\u0000", "\0"), ("\\u0001", "\1"), ("\\\\", "\\")):
        sep = sep.replace(written, meant)
    if not sep or {"\r", "\n"} & set(sep):
        raise ConfigurationError(f"The option sep must be some text other than a line break, not {sep!r}.")
    return sep


def _character(given: Mapping[str, str], name: str) -> str | None:
    value = given.get(name)
    if value is not None and len(value) > 1:
        raise ConfigurationError(f"The option {name} must be one character, or empty, not {value!r}.")
    return value and value.replace("\0", "")
