"""Finds the header among a file's first rows, by the rule in `shape`."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from airflow_torch.contracts.missing import MISSING
from airflow_torch.sources.delimited import shape
from airflow_torch.sources.delimited.records import Record
from airflow_torch.sources.delimited.shape import filled, has_value, is_value, is_word

_YEAR = re.compile(r" *(1[89]|20)\d\d *")
_MOST_HEADER_ROWS = 8


def _heads(rows: Sequence[Record]) -> list[str]:
    """The cells of the first row whose columns hold values below it."""
    return [rows[0].cells[place] for place in shape.value_columns(rows[1:], len(rows[0].cells))]


def _has_years(rows: Sequence[Record]) -> bool:
    """Whether the first row's values are years in order, above cells that are not like them."""
    cells = {place: cell for place, cell in enumerate(rows[0].cells) if is_value(cell)}
    if len(cells) < 2 or not all(map(_YEAR.fullmatch, cells.values())):
        return False
    steps = {int(other) - int(one) for one, other in pairwise(cells.values())}
    body = (row.cells for row in rows[1 : shape.EVIDENCE_ROWS] if len(row.cells) == len(rows[0].cells))
    alike = [bool(_YEAR.fullmatch(row[at])) for row in body for at in cells if row[at].strip() not in MISSING]
    if steps in ({1}, {-1}):
        return 2 * sum(alike) < max(len(alike), 1)
    return len(cells) > 2 and (min(steps) > 0 or max(steps) < 0) and not any(alike)


def has_names(rows: Sequence[Record]) -> bool:
    """Whether the first row has words, or years, where the rows below it have values."""
    return _has_years(rows) or (not has_value(rows[0]) and any(map(is_word, _heads(rows))))


def is_data(rows: Sequence[Record]) -> bool:
    """Whether the first row is like the others where they have values."""
    if all(map(is_word, rows[0].cells)) or _has_years(rows):
        return False
    heads = [cell for cell in _heads(rows) if cell.strip()]
    return bool(heads) and not any(map(is_word, heads))


def recurs_below(rows: Sequence[Record]) -> bool:
    """Whether, in a table of text, a cell of the first row is also in its column, as a label would be."""
    head, *body = ([cell.strip(" \t\ufeff") for cell in row.cells] for row in rows)
    others = (row for row in body if len(row) == len(head) and row != head)
    pairs = (pair for row in others for pair in zip(head, row, strict=True))
    return any(name == cell and name not in MISSING for name, cell in pairs) and not _heads(rows)


def header_index(rows: Sequence[Record], text: str) -> tuple[int, bool]:
    """Which row is the header, and whether the lines above it are titles for certain."""
    lines, apart = [text[row.start : row.end].strip() for row in rows], shape.set_apart(rows)
    remarks = next((index for index, line in enumerate(lines) if not line.startswith(("#", '"#'))), 0)
    widths: Counter[int] = Counter()
    for row in rows[remarks:]:
        widths[len(row.cells)] += max(len(row.cells) - 1, 0)
    width = max(widths, key=widths.__getitem__)
    places = {index: filled(row) or [0] for index, row in enumerate(rows) if len(row.cells) == width}
    last = max(found[-1] for found in places.values())
    # A spreadsheet pads its titles to the width of the table.
    full = [
        i for i, at in places.items() if at[-1] == last or (2 * len(at) > last + 1 and i + 1 not in apart)
    ]
    first = full[0]
    for index in full[1:]:  # a remark, or a sentence, may happen to have as many cells as the table
        is_sentence = ", " in lines[first] and ", " not in lines[index] and has_names(rows[index:])
        if not is_sentence and (first >= remarks or (index >= remarks and is_data(rows[index:]))):
            break
        first = index
    table = rows[first:]
    if 0 < first < remarks:  # the last remarks may be rows
        first, table = full[0], rows[full[0] :]
    if not first or len(table) < 2 or is_data(table) or (width > 1 and _is_one_column(table, width)):
        return 0, True
    titles, is_named, is_apart = range(remarks, first), has_names(table), first in apart
    if any(_are_rows(*pair) for pair in pairwise(rows[remarks:first])):
        return first, False
    if first - 1 in full:
        return first, ", " in lines[first - 1] and (is_named or is_apart)
    is_plain = all(
        len(filled(rows[i])) == 1 and (i in places or (width > 2 and " " in lines[i])) for i in titles
    )
    is_marked = is_apart or (is_plain and (not titles or ", " not in lines[first] or first - 1 in places))
    return first, is_named or (is_marked and not has_value(table[0]))


def _is_one_column(table: Sequence[Record], width: int) -> bool:
    """Rows of many widths are more likely one column of text that holds separators."""
    return shape.regularity(table) < (0.5 if has_names(table) else 0.9 if width == 2 else 0.6)


def _are_rows(one: Record, other: Record) -> bool:
    """Two lines with values at the same place may be a table of their own."""
    return any(is_value(a) and is_value(b) for a, b in zip(one.cells, other.cells, strict=False))


def rival_header(table: Sequence[Record]) -> Record | None:
    """A row near the top with words where the others have values. It may be units, or the real header."""
    head, apart = table[0], shape.set_apart(table)
    is_leading = True
    for index, row in enumerate(table[1 : min(_MOST_HEADER_ROWS, len(table) - 1)], 1):
        is_leading = is_leading and not has_value(row)
        if not (is_leading or index in apart) or len(row.cells) != len(head.cells) or row.cells == head.cells:
            continue
        columns = [] if has_value(row) else shape.value_columns(table[index + 1 :], len(head.cells))
        if index in apart and (
            len(head.cells) == 1 == index or any(is_word(row.cells[at]) for at in columns)
        ):
            return row
        above = (one.cells for one in table[1 : index + 1] if len(one.cells) == len(head.cells))
        words = {(at, cells[at]) for cells in above for at in columns if is_word(cells[at])}
        # One word in a row that is otherwise filled is more often a note on a missing value.
        is_odd = len(words) > 1 or set(filled(row)) <= set(columns) or head.cells[0].startswith("#")
        if is_leading and words and (is_odd or has_value(head)) and len(table) > 2 * index:
            return row
    return None
