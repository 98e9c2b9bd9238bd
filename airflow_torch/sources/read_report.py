"""What was detected and what was left out, for the log and the manifest."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa

from airflow_torch.sources.delimited.cells import missing_spellings
from airflow_torch.sources.delimited.columns import Column
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.scan import ScannedPiece
from airflow_torch.sources.pieces import Piece

log = logging.getLogger(__name__)

_MOST_SHOWN = 20  # of dialects, and of each kind of note
_MOST_COLUMNS_LOGGED = 100
_DESCRIBED_FILES = 10


@dataclass
class ReadReport:
    """Reading fills it in."""

    max_bad_rows: int = 0
    layouts: dict[str, str] = field(default_factory=dict)  # of the first files of JSON and CoNLL
    detected: dict[str, Any] = field(default_factory=dict)  # of CSV
    bad_rows: list[dict[str, Any]] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # rows, by reason
    notes: list[str] = field(default_factory=list)

    def record_layouts(self, files: Sequence[Piece], layout_of: Callable[[Piece], str]) -> None:
        for piece in files[:_DESCRIBED_FILES]:
            layout = self.layouts[str(piece.file)] = layout_of(piece)
            log.info("%s is %s.", piece.file, layout)

    def record_csv(
        self, files: Sequence[ScannedPiece], columns: Sequence[Column], options: CsvOptions
    ) -> None:
        dialects: dict[str, dict[str, Any]] = {}
        for file in files:
            syntax, name, has_header = file.dialect.syntax, str(file.piece.file), bool(file.dialect.header)
            form = {"sep": syntax.sep, "escape": syntax.escape or syntax.quote, "header": has_header}
            form |= {"encoding": options.encoding, "padded": syntax.trim_left or syntax.trim_right}
            dialects.setdefault(repr(form), {"files": 0, "first_file": name, **form})["files"] += 1
            self.bad_rows += [{"file": name, **row._asdict()} for row in file.bad_rows]
            for rows in file.left_out:
                self.left_out[rows.reason] += rows.rows
        self.left_out += Counter(bad=len(self.bad_rows))
        described = {column.name: _describe(column, options) for column in columns}
        self.detected = {"dialects": list(dialects.values())[:_MOST_SHOWN], "columns": described}
        for dialect in self.detected["dialects"]:
            log.info("CSV dialect: %s", dialect)
        for name, column in islice(described.items(), _MOST_COLUMNS_LOGGED):
            log.info("CSV column %r: %s", name, column)
        if self.left_out:
            log.warning("Rows left out: %s.", ", ".join(f"{n:,} {why}" for why, n in self.left_out.items()))
        lines = (rows.in_words(str(file.piece.file)) for file in files for rows in file.left_out)
        self.notes = [*islice(lines, _MOST_SHOWN), *islice(_numbers_kept_as_text(columns), _MOST_SHOWN)]
        for note in self.notes:
            log.warning("%s", note)


def _numbers_kept_as_text(columns: Sequence[Column]) -> Iterator[str]:
    for column in (column for column in columns if column.type == pa.string()):
        odd = next((part for part in column.parts if part.seen.fits == frozenset()), None)
        if odd and sum(part.seen.lead for part in column.parts) > 0:
            yield (
                f"The column {column.name!r} looks like numbers, and is text because of {odd.seen.witness!r} "
                f"in {odd.file.piece.file}. If that means no value, pass it as the option nullValue."
            )


def _describe(column: Column, options: CsvOptions) -> dict[str, Any]:
    nulls = missing_spellings(options.null_value, is_text=column.type in (pa.string(), pa.binary()))
    missing = {spelt for part in column.parts for spelt in part.seen.missing} & nulls
    names = {one.name for one in column.spellings if one and (one.convention or one.family == "time")}
    described = {"type": str(column.type), "spellings": sorted(names), "missing": sorted(missing)}
    return {key: value for key, value in described.items() if value}
