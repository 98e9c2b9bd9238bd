"""Tells a table from the lines above and below it: titles, units, totals and notes.

One rule holds for all. A line is left out only if it is unlike the table's rows, and something shows that
it is none of them: a blank row, a mark, names above values, or sums. In doubt, an option must decide.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from airflow_torch.datasets.columns.missing import MISSING
from airflow_torch.sources.delimited.records import Record

Records = Sequence[Record]

EVIDENCE_ROWS = 20

_MOST_HEADER_ROWS = 8
_MOST_DETAILS = 10  # titles of several cells, such as Updated,2016-07-22
_YEAR = re.compile(r" *(1[89]|20)\d\d *")
_TOTAL = re.compile(r"(?i)\W*(grand |overall )?(totals?|totale|totalt|totaal|sum|summe|(ins)?gesamt)\b\W*")
_NOTE = re.compile(r"(?i)[#*] |©|(\w+ ){0,3}(source|note|database|updated|generated|exported)s?(:|$)")
_VALUE = re.compile(
    r"(?i)[-+\u2212]?([\d.,]*\d(e[-+]?\d+)?|\d{1,3}([ '\xa0\u202f\u2019]\d{3})+([.,]\d+)?)|true|false"
    r"|(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][a-z]{3,9}[- ]\d{4}|[a-z]{3,9} \d\d?,? \d{4})([ T]\d.*)?"
)


def is_value(cell: str) -> bool:
    """Whether it looks like a number, a date or a boolean, and so not like a name."""
    return len(cell) < 64 and _VALUE.fullmatch(cell.strip()) is not None


def regular_share(rows: Records) -> float:
    return sum(len(row.cells) == len(rows[0].cells) for row in rows) / len(rows)


def _is_word(cell: str) -> bool:
    return cell.strip() not in MISSING and not is_value(cell)


def _has_value(row: Record) -> bool:
    return any(map(is_value, row.cells))


def _non_empty(row: Record) -> list[int]:
    return [at for at, cell in enumerate(row.cells) if cell.strip(" \t")]


def _value_columns(rows: Records, width: int, share: float = 0.85) -> list[int]:
    """The positions of the columns in which more than this share of the cells are values."""
    columns = zip(*(row.cells for row in rows[:EVIDENCE_ROWS] if len(row.cells) == width), strict=True)
    stated = ([cell for cell in column if cell.strip() not in MISSING] for column in columns)
    return [at for at, cells in enumerate(stated) if sum(map(is_value, cells)) > share * len(cells)]


def _rows_after_blanks(rows: Records) -> set[int]:
    """The rows that have a blank row above them, unless the whole file is spaced out."""
    found = {index for index, (above, row) in enumerate(pairwise(rows), 1) if above.end < row.start}
    return set() if 4 < len(rows) == len(found) + 1 else found


def _column_heads(rows: Records) -> list[str]:
    """The filled cells of the first row whose columns hold values below it."""
    return [
        cell for at in _value_columns(rows[1:], len(rows[0].cells)) if (cell := rows[0].cells[at].strip())
    ]


def _has_years(rows: Records) -> bool:
    """Whether the first row's values are years in order, above cells that are not like them."""
    cells = {at: cell for at, cell in enumerate(rows[0].cells) if is_value(cell)}
    if len(cells) < 2 or not all(map(_YEAR.fullmatch, cells.values())):
        return False
    steps = {int(other) - int(one) for one, other in pairwise(cells.values())}
    body = (row.cells for row in rows[1:EVIDENCE_ROWS] if len(row.cells) == len(rows[0].cells))
    alike = [bool(_YEAR.fullmatch(row[at])) for row in body for at in cells if row[at].strip() not in MISSING]
    is_in_order = len(cells) > 2 and (min(steps) > 0 or max(steps) < 0)
    return 2 * sum(alike) < max(len(alike), 1) if steps in ({1}, {-1}) else is_in_order and not any(alike)


def has_names(rows: Records) -> bool:
    """Whether the first row has words, or years, where the rows below it have values."""
    return _has_years(rows) or (not _has_value(rows[0]) and any(map(_is_word, _column_heads(rows))))


def is_data(rows: Records) -> bool:
    """Whether the first row is like the others where they have values."""
    heads = [] if all(map(_is_word, rows[0].cells)) or _has_years(rows) else _column_heads(rows)
    return bool(heads) and not any(map(_is_word, heads))


def lacks_header(rows: Records) -> bool:
    """Whether the first row is data. In a table of text, a cell that recurs in its column shows that."""
    head, *body = ([cell.strip(" \t\ufeff") for cell in row.cells] for row in rows)
    pairs = (p for row in body if len(row) == len(head) and row != head for p in zip(head, row, strict=True))
    recurs = any(name == cell and name not in MISSING for name, cell in pairs)
    return is_data(rows) or (recurs and not _column_heads(rows))


def find_header(rows: Records, text: str) -> tuple[int, bool]:
    """Which row is the header, and whether the lines above it are titles for certain."""
    lines, apart = [text[row.start : row.end].strip() for row in rows], _rows_after_blanks(rows)
    remarks = next((index for index, line in enumerate(lines) if not line.startswith(("#", '"#'))), 0)
    widths = Counter(len(row.cells) for row in rows[remarks:])
    width = max(widths, key=lambda width: widths[width] * max(width - 1, 0.01))
    positions = {index: _non_empty(row) or [0] for index, row in enumerate(rows) if len(row.cells) == width}
    # A spreadsheet pads its titles to the width of the table.
    used = max(at[-1] for at in positions.values()) + 1
    full = [
        i for i, at in positions.items() if at[-1] + 1 == used or (2 * len(at) > used and i + 1 not in apart)
    ]
    first = full[0]
    for index in full[1:]:  # a remark, or a sentence, may happen to have as many cells as the table
        is_sentence = ", " in lines[first] and ", " not in lines[index] and has_names(rows[index:])
        if not is_sentence and (first >= remarks or (index >= remarks and is_data(rows[index:]))):
            break
        first = index
    first = full[0] if first < remarks else first  # then the last remarks are the header and rows
    table = rows[first:]
    if not first or len(table) < 2 or is_data(table):
        return 0, True
    is_named, is_apart, titles = has_names(table), first in apart, range(remarks, first)
    if regular_share(table) < 0.5 or (not is_named and len(full) < 0.6 * len(table)):
        return 0, True  # one column of text that holds separators, or a few rows with more cells
    details = [rows[index].cells for index in titles if len(_non_empty(rows[index])) > 1]
    pairs = (pair for one, other in pairwise(details) for pair in zip(one, other, strict=False))
    if len(details) > _MOST_DETAILS or any(all(map(is_value, pair)) for pair in pairs):
        return first, False  # they may be a table of their own
    if first - 1 in full:
        return first, ", " in lines[first - 1] and (is_named or is_apart)
    is_wide = width > 2 and ", " not in lines[first]  # or they may name one column of text
    are_phrases = not details and all(" " in lines[i] and (is_wide or i in positions) for i in titles)
    return first, is_named or (not _has_value(table[0]) and (are_phrases or (is_apart and len(details) < 2)))


def find_second_header(table: Records) -> Record | None:
    """A row near the top with words where the others have values. It may be units, or the real header."""
    head, apart, width = table[0], _rows_after_blanks(table), len(table[0].cells)
    for index, row in enumerate(table[1 : min(_MOST_HEADER_ROWS, len(table) - 1)], 1):
        if _has_value(row) or len(row.cells) != width or row.cells == head.cells:
            continue
        columns = _value_columns(table[index + 1 :], width)
        if index in apart and (width == 1 == index or any(_is_word(row.cells[at]) for at in columns)):
            return row
        dashes = [any(cell.strip() == "-" for cell in one.cells) for one in table[1:]]
        if index == sum(dashes) == 1 < width and columns and set(map(str.strip, row.cells)) <= {"", "-"}:
            return row  # units, where no column has one
        above = [one for one in table[1 : index + 1] if len(one.cells) == width]
        words = {(at, one.cells[at]) for one in above for at in columns if _is_word(one.cells[at])}
        words = {(at, word) for at, word in words if not re.match(r"\W*\d", word)}  # such as <5 and 1.5 p
        # One word in a row that is otherwise filled is more often a note on a missing value.
        is_odd = len(words) > 1 or set(_non_empty(row)) <= set(columns) or head.cells[0].startswith("#")
        is_odd = is_odd or _has_value(head) or len(_non_empty(row)) == width > len(_non_empty(head))
        if words and is_odd and len(table) > 2 * index and not any(map(_has_value, above)):
            return row
    return None


def find_footer(rows: Records, width: int, holds_sums: Callable[[Records], bool]) -> tuple[list[str], bool]:
    """Why each of the last rows is left out, and whether that is certain."""
    start, is_certain = _find_notes(rows, width)
    notes = ["footer"] * (len(rows) - start)
    if start < 2 or len(rows[start - 1].cells) != width:
        return notes, is_certain
    at, label = _label(rows[start - 1])
    has_figures = re.search(r"\d", "".join(rows[start - 1].cells[at + 1 :]))
    if _TOTAL.match(label) and has_figures and not _last_label_recurs(rows[:start]):
        is_sum = start > 2 and holds_sums(rows[start - 1 :])
        if is_sum or _TOTAL.fullmatch(label):  # without the sums, Total Recall is a film
            return ["total", *notes], is_certain and is_sum
    return notes, is_certain


def _find_notes(rows: Records, width: int) -> tuple[int, bool]:
    """Where the notes below a table begin, and whether they are notes for certain."""
    if len(rows) < 2 or (is_value(_label(rows[-1])[1]) and len(rows[-1].cells) == width):
        return len(rows), True

    def is_sparse(row: Record) -> bool:
        return len(row.cells) != width or 2 * len(_non_empty(row)) <= width

    def fits(row: Record) -> bool:
        return any(is_value(row.cells[at]) for at in columns if at < len(row.cells))

    columns = _value_columns([r for r in rows[:-100:-1] if not is_sparse(r) or _has_value(r)], width, 0.5)
    end, apart = len(rows), _rows_after_blanks(rows)
    while end > 1 and (row := rows[end - 1]).cells:
        if (fits(row) or not (columns or is_sparse(row))) and not _NOTE.match(_label(row)[1]):
            break
        end -= 1
    for index, row in enumerate(rows[end:], end):
        (at, label), is_ragged = _label(row), len(row.cells) != width
        is_note, is_misplaced = bool(_NOTE.match(label)), at in columns and _is_word(label)
        if index in apart and is_sparse(row) and (is_note or (is_misplaced and label.count(" ") > 1)):
            may_be_rows = (one for one in rows[index:] if len(one.cells) == width)
            return index, all(
                (columns or width > 2) and not fits(one) and " " in _label(one)[1] for one in may_be_rows
            )
        is_odd = is_note or is_misplaced or (index in apart and " " in label and len(_non_empty(row)) == 1)
        stands_out = is_odd and not is_ragged and (is_sparse(row) or index in apart)
        if stands_out and not _last_label_recurs(rows[: index + 1]):
            return index, False
    return len(rows), True


def _label(row: Record) -> tuple[int, str]:
    """The position and the text of its first filled cell."""
    return next(((at, cell.strip()) for at, cell in enumerate(row.cells) if cell.strip()), (0, ""))


def _last_label_recurs(rows: Records) -> bool:
    """A last label that other rows have too is a category, as in Male, Female and Total for each year."""
    return _label(rows[-1]) in map(_label, rows[:-1])
