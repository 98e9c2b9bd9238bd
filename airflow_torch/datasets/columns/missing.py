"""How text files spell a missing value."""

import json
from collections.abc import Iterable

import pyarrow as pa

MISSING_IN_TEXT = frozenset(("", "\\N", "NULL", "null", "N/A", "n/a", "#N/A", "<NA>"))
# These may be a country, a name or a grade, so they are missing only among numbers, dates and booleans.
MISSING = MISSING_IN_TEXT | {"NA", "na", "n.a.", "NaN", "nan", "NAN", "NaT", "None", "none", "Null"}
MISSING |= {"nil", "-", "--", "\u2013", "\u2014", "?", ".", "..", "...", "\u2026", ":", "***"}

_NULL_TEXTS = b"null_texts"


def with_null_texts(field: pa.Field, texts: Iterable[str]) -> pa.Field:
    """Notes the texts that became nulls as the column was read."""
    return field.with_metadata({_NULL_TEXTS: json.dumps(sorted(texts))})


def null_texts(field: pa.Field) -> set[str]:
    return set(json.loads((field.metadata or {}).get(_NULL_TEXTS, "[]")))
