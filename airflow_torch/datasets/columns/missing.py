"""How text files spell a missing value."""

MISSING_IN_TEXT = frozenset(("", "\\N", "NULL", "null", "N/A", "n/a", "#N/A", "<NA>"))
# These may be a country, a name or a grade, so they are missing only among numbers, dates and booleans.
MISSING = MISSING_IN_TEXT | {"NA", "na", "n.a.", "NaN", "nan", "NAN", "NaT", "None", "none", "Null"}
MISSING |= {"nil", "-", "--", "\u2013", "\u2014", "?", ".", "..", "...", "\u2026", ":", "***"}
