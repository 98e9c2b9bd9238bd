"""What the user has said about CSV files. Whatever is None here is detected.

PERMISSIVE pads or cuts ragged rows, and makes nulls of values that do not fit. `samplingRatio` has no effect.
"""

from collections.abc import Mapping

import pyarrow as pa

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_bool, as_choice, as_int
from airflow_torch.sources.file_reader import ReadRequest, check_option_names
from airflow_torch.sources.text import parse_encoding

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


class CsvOptions:
    def __init__(self, request: ReadRequest) -> None:
        given = request.options
        mode = as_choice("The option mode", given.get("mode", "failfast"), _MODES)
        self.encoding = parse_encoding(given)
        self.sep = _separator(given.get("sep", given.get("delimiter")))
        self.quote, self.escape = _character(given, "quote", '"') or "", _character(given, "escape")
        self.comment = _character(given, "comment") or ""
        self.multiline = _switch(given, "multiLine") is not False
        self.trusts_quotes = "quote" in given or "multiline" in given
        self.trim_left = _switch(given, "ignoreLeadingWhiteSpace")
        self.trim_right = _switch(given, "ignoreTrailingWhiteSpace")
        self.skip_rows, self.skip_footer = _count(given, "skipRows", 0), _count(given, "skipFooter", 0)
        self.header, self.header_rows = _switch(given, "header"), _count(given, "headerRows", 1)
        self.by_position = bool(_switch(given, "enforceSchema"))
        self.infer = _switch(given, "inferSchema") is not False
        self.null_value = given.get("nullvalue")
        mark = given.get("decimal")
        self.decimal = None if mark is None else as_choice("The option decimal", mark, (".", ","))
        self.date_format = given.get("dateformat")
        self.timestamp_formats = [given[n] for n in ("timestampformat", "timestampntzformat") if n in given]
        self.time_zone, self.session_zone = given.get("timezone"), request.time_zone
        self.is_permissive = mode == "permissive"
        self.max_bad_rows = request.max_bad_rows or (MOST_BAD_ROWS if mode == "dropmalformed" else 0)
        # The fields of source_schema, by their names in lower case.
        self.declared = None if request.schema is None else {one.name.lower(): one for one in request.schema}
        if request.schema is not None and len(self.declared or ()) < len(request.schema):
            raise ConfigurationError(f"source_schema repeats a name in {request.schema.names}. Rename one.")

    def declared_type(self, name: str) -> pa.DataType | None:
        return getattr((self.declared or {}).get(name.lower()), "type", None)


def find_spark_csv_option(given: Mapping[str, str]) -> str | None:
    """An option that only Spark's own reader knows."""
    check_option_names("CSV", given, (*OWN_OPTIONS, *_SHARED.split(), *_SPARKS.split()))
    has_odd_lines = given.get("linesep", "\n") not in ("\n", "\r", "\r\n")
    found = (name for name in _SPARKS.split() if name.lower() in given)
    return next(found, "lineSep" if has_odd_lines else None)


def _switch(given: Mapping[str, str], name: str) -> bool | None:
    return as_bool(f"The option {name}", given[name.lower()]) if name.lower() in given else None


def _count(given: Mapping[str, str], name: str, minimum: int) -> int | None:
    value = given.get(name.lower())
    return None if value is None else as_int(f"The option {name}", value, minimum=minimum)


def _separator(sep: str | None) -> str | None:
    if sep is None:
        return None
    for written, meant in (("\\t", "\t"), ("\\u0000", "\0"), ("\\u0001", "\1"), ("\\\\", "\\")):
        sep = sep.replace(written, meant)
    if not sep or {"\r", "\n"} & set(sep):
        raise ConfigurationError(f"The option sep must be some text other than a line break, not {sep!r}.")
    return sep


def _character(given: Mapping[str, str], name: str, default: str | None = None) -> str | None:
    value = given.get(name, default)
    if value is not None and len(value) > 1:
        raise ConfigurationError(f"The option {name} must be one character, or empty, not {value!r}.")
    return value and value.replace("\0", "")
