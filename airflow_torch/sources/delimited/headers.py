"""Finds the header among a file's first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from airflow_torch.contracts.missing import MISSING
from airflow_torch.sources.delimited.records import Record

SEPARATORS = (",", ";", "\t", "|")
MOST_TITLE_ROWS = 50

_EVIDENCE_ROWS = 20
_VALUE = re.compile(
    r"[-+]?[\d.,]*\d([eE][-+]?\d+)?|[-+]?\d{1,3}([ '\xa0\u202f\u2019]\d{3})+([.,]\d+)?|true|false"
    r"|(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][a-z]{3,9}[- ]\d{4}|[a-z]{3,9} \d\d?,? \d{4})([ T]\d.*)?",
    re.IGNORECASE,
)


def is_value(cell: str) -> bool:
    """Whether it looks like a number, a date or a boolean, and so not like a name."""
    return len(cell) < 64 and _VALUE.fullmatch(cell.strip()) is not None


def is_clean(cell: str) -> bool:
    """A cell that holds a separator may have been cut at the wrong one."""
    return is_value(cell) or not any(sep in cell for sep in SEPARATORS)


def regularity(rows: Sequence[Record]) -> float:
    return sum(len(row.cells) == len(rows[0].cells) for row in rows) / len(rows)


def is_data(rows: Sequence[Record]) -> bool:
    """Whether the first row has a value wherever the rows below it have values."""
    heads = [cell for cell in _above_values(rows) if cell.strip() not in MISSING]
    if len(heads) > 1 and all(re.fullmatch(r"(19|20)\d\d", cell) for cell in heads):
        return not all(abs(int(one) - int(other)) == 1 for one, other in pairwise(heads))
    return bool(heads) and all(map(is_value, heads))


def recurs_below(rows: Sequence[Record]) -> bool:
    """Whether, in a table of text, a cell of the first row is also in its column, as a label would be."""
    head, *body = ([cell.strip(" \t\ufeff") for cell in row.cells] for row in rows)
    others = (row for row in body if len(row) == len(head) and row != head)
    pairs = (pair for row in others for pair in zip(head, row, strict=True))
    return not _above_values(rows) and any(name == cell and name not in MISSING for name, cell in pairs)


def has_names(rows: Sequence[Record]) -> bool:
    """Whether the first row has words, and no value, where the rows below it have values."""
    return bool(_names_of(rows)) and not any(map(is_value, rows[0].cells))


def header_index(rows: Sequence[Record], text: str) -> tuple[int, bool]:
    """Which row is the header, and whether that is certain."""
    first = _first_of_table(rows)
    if first and not (_may_be_header(rows[first:]) and _may_be_titles(rows, first)):
        return 0, True
    if first and not _is_set_apart(rows, first, text):
        return (first, False) if regularity(rows[first:]) > 0.9 and len(rows) > first + 1 else (0, True)
    # A title may happen to have as many cells as the table.
    while first < MOST_TITLE_ROWS and (heads := _names_above_values(rows[first + 1 :])):
        row = rows[first]
        is_prose = ", " in text[row.start : row.end] and ", " not in text[row.end : rows[first + 1].end]
        if not is_prose:
            is_marked = _has_gap(rows, first + 1) or text.startswith("#", row.start)
            if not (is_marked or any(map(is_value, row.cells))):
                return (first, True) if heads < 2 else (first + 1, False)
            if 1 < len(row.cells) == len(rows[first + 1].cells) and all(map(str.strip, row.cells)):
                return first + 1, False
        first += 1
    is_one_text_column = len(rows) > 2 and all(len(row.cells) == 1 for row in rows) and not first
    if is_one_text_column and _has_gap(rows, 1) and not is_value(rows[1].cells[0]):
        return 1, False
    return first, True


def _first_of_table(rows: Sequence[Record]) -> int:
    """The first row of the usual width that is not a title which a spreadsheet has padded."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    if not widths:
        return 0
    width = widths.most_common(1)[0][0]
    filled = {
        index: [place for place, cell in enumerate(row.cells) if cell.strip(" \t")]
        for index, row in enumerate(rows[: MOST_TITLE_ROWS + _EVIDENCE_ROWS])
        if len(row.cells) == width
    }
    used = max((places[-1] + 1 for places in filled.values()), default=0)
    full = (index for index, places in filled.items() if places[-1] + 1 == used or 2 * len(places) > used)
    return first if (first := next(full, 0)) <= MOST_TITLE_ROWS else 0


def _may_be_header(rows: Sequence[Record]) -> bool:
    return not is_data(rows) and not all(map(is_value, rows[0].cells))


def _may_be_titles(rows: Sequence[Record], count: int) -> bool:
    """Several rows of several cells are more likely the start of a ragged table."""
    tabular = sum(sum(bool(cell.strip()) for cell in row.cells) > 1 for row in rows[:count])
    return tabular < 2 or (_has_gap(rows, count) and len(_names_of(rows[count:])) > 0)


def _is_set_apart(rows: Sequence[Record], first: int, text: str) -> bool:
    """Otherwise the title may be the header of one column, whose values hold separators."""
    table = rows[first:]
    if regularity(table) < 0.6 or len(table) < 2:
        return False
    if _names_of(table):
        return True
    titles = [text[row.start : row.end].strip() for row in rows[:first]]
    is_phrase = len(table[0].cells) > 2 and all(" " in title for title in titles)
    is_padded = all(len(row.cells) == len(table[0].cells) for row in rows[:first])
    is_marked = _has_gap(rows, first) or is_padded or all(title.startswith("#") for title in titles)
    is_prose = ", " in text[table[0].start : table[0].end]
    return all(map(is_clean, table[0].cells)) and (is_marked or (is_phrase and not is_prose))


def _has_gap(rows: Sequence[Record], index: int) -> bool:
    """Whether blank rows stand above this row, and not above every row."""
    gaps = [one.end < other.start for one, other in pairwise(rows[index - 1 : index + 2])]
    return gaps[0] and not any(gaps[1:])


def _above_values(rows: Sequence[Record]) -> list[str]:
    """The cells of the first row whose columns hold values below it."""
    head = rows[0].cells
    body = [row.cells for row in rows[1 : _EVIDENCE_ROWS + 1] if len(row.cells) == len(head)]
    found = []
    for cell, column in zip(head, zip(*body, strict=True), strict=False):
        present = [value for value in column if value.strip() not in MISSING]
        if present and sum(map(is_value, present)) >= 0.9 * len(present):
            found.append(cell)
    return found


def _names_of(rows: Sequence[Record]) -> list[str]:
    return [cell for cell in _above_values(rows) if cell.strip() not in MISSING and not is_value(cell)]


def _names_above_values(rows: Sequence[Record]) -> int:
    """How many columns of values the first row names, if it holds nothing but names."""
    if len(rows) < 2 or any(cell.strip() in MISSING or is_value(cell) for cell in rows[0].cells):
        return 0
    return len(_names_of(rows))
