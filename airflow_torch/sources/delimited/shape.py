"""What a table's rows look like, so that the lines around it can be told from them.

The rule, above and below: a line is left out only if it is unlike the rows, and set apart from them.
Where it may yet be a row, an option must settle it.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from airflow_torch.contracts.missing import MISSING
from airflow_torch.sources.delimited.records import Record

EVIDENCE_ROWS = 20

_VALUE = re.compile(
    r"[-+\u2212]?([\d.,]*\d([eE][-+]?\d+)?|\d{1,3}([ '\xa0\u202f\u2019]\d{3})+([.,]\d+)?)|true|false"
    r"|(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][a-z]{3,9}[- ]\d{4}|[a-z]{3,9} \d\d?,? \d{4})([ T]\d.*)?",
    re.IGNORECASE,
)


def is_value(cell: str) -> bool:
    """Whether it looks like a number, a date or a boolean, and so not like a name."""
    return len(cell) < 64 and _VALUE.fullmatch(cell.strip()) is not None


def is_word(cell: str) -> bool:
    return cell.strip() not in MISSING and not is_value(cell)


def has_value(row: Record) -> bool:
    return any(map(is_value, row.cells))


def filled(row: Record) -> list[int]:
    return [place for place, cell in enumerate(row.cells) if cell.strip(" \t")]


def value_columns(rows: Sequence[Record], width: int, share: float = 0.85) -> list[int]:
    """The places of the columns in which more than this share of the cells are values."""
    columns = zip(*(row.cells for row in rows[:EVIDENCE_ROWS] if len(row.cells) == width), strict=True)
    stated = ([cell for cell in column if cell.strip() not in MISSING] for column in columns)
    return [place for place, cells in enumerate(stated) if sum(map(is_value, cells)) > share * len(cells)]


def set_apart(rows: Sequence[Record]) -> set[int]:
    """The rows that have a blank row above them, unless every row has."""
    found = {index for index, (above, row) in enumerate(pairwise(rows), 1) if above.end < row.start}
    return set() if 2 < len(rows) == len(found) + 1 else found


def regularity(rows: Sequence[Record]) -> float:
    return sum(len(row.cells) == len(rows[0].cells) for row in rows) / len(rows)
