"""What was detected, for the log and the manifest."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from airflow_torch.sources.delimited.cells import missing_spellings
from airflow_torch.sources.delimited.columns import Column
from airflow_torch.sources.delimited.dialect import Dialect
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.survey import Surveyed

log = logging.getLogger(__name__)

_MOST_DIALECTS_SHOWN = 20
_MOST_COLUMNS_LOGGED = 100
_MOST_NOTES = 20  # of each kind


@dataclass
class CsvReport:
    """Reading fills it in."""

    max_bad_rows: int = 0
    detected: dict[str, Any] = field(default_factory=dict)
    bad_rows: list[dict[str, Any]] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # rows, by reason
    notes: list[str] = field(default_factory=list)

    def record(self, files: Sequence[Surveyed], columns: Sequence[Column], options: CsvOptions) -> None:
        dialects: dict[str, dict[str, Any]] = {}
        for file in files:
            described, name = _describe(file.dialect, options), str(file.piece.file)
            dialects.setdefault(repr(described), {"files": 0, "first_file": name} | described)["files"] += 1
            self.bad_rows += [{"file": name, **row._asdict()} for row in file.bad_rows]
            for rows in file.left_out:
                self.left_out[rows.reason] += rows.rows
        self.left_out += Counter(bad=len(self.bad_rows))
        kinds = (_lines_left_out(files), _numbers_kept_as_text(files, columns))
        self.notes = list(chain.from_iterable(islice(notes, _MOST_NOTES) for notes in kinds))
        self.detected = {
            "dialects": list(dialects.values())[:_MOST_DIALECTS_SHOWN],
            "columns": {column.name: _describe_column(column, files, options) for column in columns},
        }
        for dialect in self.detected["dialects"]:
            log.info("CSV dialect: %s", dialect)
        for name, column in list(self.detected["columns"].items())[:_MOST_COLUMNS_LOGGED]:
            log.info("CSV column %r: %s", name, _in_words(column))
        if self.left_out:
            log.warning("Rows left out: %s.", ", ".join(f"{n:,} {why}" for why, n in self.left_out.items()))
        for note in self.notes:
            log.warning("%s", note)


def _lines_left_out(files: Sequence[Surveyed]) -> Iterator[str]:
    for file in files:
        for reason, rows, first, last, content in file.left_out:
            which = f"line {first:,}" if rows == 1 else f"{rows:,} rows in lines {first:,} to {last:,}"
            yield f"Left out ({reason}): {which} of {file.piece.file}, starting {content}."


def _numbers_kept_as_text(files: Sequence[Surveyed], columns: Sequence[Column]) -> Iterator[str]:
    for column in (column for column in columns if column.type == pa.string()):
        seen = [(f, f.columns[at]) for f, at in zip(files, column.places, strict=True) if at is not None]
        odd = [(file.piece.file, one.witness) for file, one in seen if one.fits == frozenset()]
        if odd and sum(one.lead for _, one in seen) > 0:
            yield (
                f"The column {column.name!r} looks like numbers, and is text because of {odd[0][1]!r} in "
                f"{odd[0][0]}. If that means no value, pass it as the option nullValue."
            )


def _in_words(column: dict[str, Any]) -> str:
    words = [column["type"]]
    if "spellings" in column:
        words.append(f"written as {' or '.join(column['spellings'])}")
    if "missing" in column:
        words.append(f"null for {' or '.join(map(repr, column['missing']))}")
    return ", ".join(words)


def _describe(dialect: Dialect, options: CsvOptions) -> dict[str, Any]:
    syntax = dialect.syntax
    return {
        "encoding": options.encoding,
        "sep": syntax.sep,
        "escape": syntax.escape or syntax.quote,
        "header": bool(dialect.header),
        "padded": syntax.trim_left or syntax.trim_right,
    }


def _describe_column(column: Column, files: Sequence[Surveyed], options: CsvOptions) -> dict[str, Any]:
    seen = [f.columns[at] for f, at in zip(files, column.places, strict=True) if at is not None]
    is_text = column.type in (pa.string(), pa.binary())
    missing = {spelt for one in seen for spelt in one.missing}
    names = {one.name for one in column.spellings if one and (one.convention or one.family == "time")}
    described = {
        "type": str(column.type),
        "spellings": sorted(names),
        "missing": sorted(missing & missing_spellings(options.null_value, is_text=is_text)),
    }
    return {key: value for key, value in described.items() if value}
