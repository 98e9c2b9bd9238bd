"""Finds the totals and the notes among a file's last rows, by the rule in `shape`."""

import re
from collections.abc import Callable, Sequence

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.delimited import shape
from airflow_torch.sources.delimited.records import Record, excerpt
from airflow_torch.sources.delimited.shape import filled, has_value, is_value, is_word

_TOTAL = re.compile(r"(?i)\W*(grand |overall )?(totals?|totale|totalt|totaal|sum|summe|(ins)?gesamt)\b\W*")
_NOTE = re.compile(r"(?i)[#*] |©|(\w+ ){0,3}(source|note|database|updated|generated|exported)s?(:|$)")


def footer_of(
    rows: Sequence[Record], text: str, width: int, file: str, holds_sums: Callable[[int], bool]
) -> list[str]:
    """Why each of the last rows is no data. `holds_sums(index)` compares a row with all those above it."""
    start, is_certain = _notes(rows, width)
    reasons = ["footer"] * (len(rows) - start)
    if start > 1 and (label := _total_label(rows[:start], width)):
        is_sum = start > 2 and holds_sums(start - 1)
        if is_sum or _TOTAL.fullmatch(label):  # without the sums, Total Recall is a film
            start, is_certain, reasons = start - 1, is_certain and is_sum, ["total", *reasons]
    if not is_certain:
        raise ConfigurationError(
            f"{file} may end in totals or notes, from {excerpt(text[rows[start].start : rows[start].end])} "
            f"on. Pass options={{'skipFooter': {len(reasons)}}} to leave out that many rows of each file, or "
            "{'skipFooter': 0} if they are data."
        )
    return reasons


def _label(row: Record) -> tuple[int, str]:
    """Its first filled cell."""
    return next(((place, cell.strip()) for place, cell in enumerate(row.cells) if cell.strip()), (0, ""))


def _notes(rows: Sequence[Record], width: int) -> tuple[int, bool]:
    """Where the notes begin, and whether they are notes for certain."""
    if len(rows) < 2 or (is_value(_label(rows[-1])[1]) and len(rows[-1].cells) == width):
        return len(rows), True

    def is_sparse(row: Record) -> bool:
        return len(row.cells) != width or 2 * len(filled(row)) <= width

    def fits(row: Record) -> bool:
        return any(is_value(row.cells[at]) for at in columns if at < len(row.cells))

    def is_unlike(row: Record) -> bool:
        is_loose = not fits(row) and (bool(columns) or is_sparse(row))
        return bool(row.cells) and (is_loose or bool(_NOTE.match(_label(row)[1])))

    columns = shape.value_columns([r for r in rows[:-100:-1] if not is_sparse(r) or has_value(r)], width, 0.5)
    end, apart = len(rows), shape.set_apart(rows)
    while end > 1 and is_unlike(rows[end - 1]):
        end -= 1
    for index, row in enumerate(rows[end:], end):
        (place, label), is_ragged = _label(row), len(row.cells) != width
        is_note, is_misplaced = bool(_NOTE.match(label)), place in columns and is_word(label)
        if index in apart and is_sparse(row) and (is_note or (" " in label and (is_ragged or is_misplaced))):
            return index, not any(len(one.cells) == width and fits(one) for one in rows[index:])
        is_odd = is_note or is_misplaced or (index in apart and " " in label and len(filled(row)) == 1)
        if is_odd and not is_ragged and (is_sparse(row) or index in apart) and not _recurs(rows[: index + 1]):
            return index, False
    return len(rows), True


def _total_label(rows: Sequence[Record], width: int) -> str | None:
    """That of the last row, if it also has figures."""
    place, label = _label(rows[-1])
    if len(rows[-1].cells) != width or not _TOTAL.match(label) or _recurs(rows):
        return None
    return label if re.search(r"\d", "".join(rows[-1].cells[place + 1 :])) else None


def _recurs(rows: Sequence[Record]) -> bool:
    """A label that other rows have too is a category, as in Male, Female and Total for each year."""
    return _label(rows[-1]) in map(_label, rows[:-1])
