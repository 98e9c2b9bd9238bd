"""What was detected, for the log and the manifest."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from airflow_torch.sources.delimited.cells import missing_spellings
from airflow_torch.sources.delimited.columns import Column
from airflow_torch.sources.delimited.decoding import WESTERN
from airflow_torch.sources.delimited.dialect import Dialect
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.survey import Surveyed

log = logging.getLogger(__name__)

_MOST_DIALECTS_SHOWN = 20
_MOST_COLUMNS_LOGGED = 100


@dataclass
class CsvReport:
    """Reading fills it in."""

    max_bad_rows: int = 0
    detected: dict[str, Any] = field(default_factory=dict)
    bad_rows: list[dict[str, Any]] = field(default_factory=list)

    def record(self, files: Sequence[Surveyed], columns: Sequence[Column], options: CsvOptions) -> None:
        dialects: dict[str, dict[str, Any]] = {}
        for file in files:
            described, name = _describe(file.dialect), str(file.piece.file)
            first = {"files": 0, "first_file": name, "title_rows": list(file.dialect.titles)}
            dialects.setdefault(repr((described, len(file.dialect.titles))), first | described)["files"] += 1
            self.bad_rows += [{"file": name, **row._asdict()} for row in file.findings.bad_rows]
        self.detected = {
            "dialects": list(dialects.values())[:_MOST_DIALECTS_SHOWN],
            "columns": {column.name: _describe_column(column, files, options) for column in columns},
        }
        for dialect in self.detected["dialects"]:
            log.info("CSV dialect: %s", dialect)
        for name, column in list(self.detected["columns"].items())[:_MOST_COLUMNS_LOGGED]:
            log.info("CSV column %r: %s", name, _in_words(column))
        if guessed := next((file.piece.file for file in files if file.dialect.encoding == WESTERN), None):
            log.warning(
                "%s is not UTF-8, and is read as cp1252. If it is not, pass the option encoding.", guessed
            )


def _in_words(column: dict[str, Any]) -> str:
    words = [column["type"]]
    if "spellings" in column:
        words.append(f"written as {' or '.join(column['spellings'])}")
    if "missing" in column:
        words.append(f"null for {' or '.join(map(repr, column['missing']))}")
    return ", ".join(words)


def _describe(dialect: Dialect) -> dict[str, Any]:
    syntax = dialect.syntax
    return {
        "encoding": dialect.encoding.name,
        "sep": syntax.sep,
        "escape": syntax.escape or syntax.quote,
        "header": bool(dialect.header),
        "padded": syntax.trim_left or syntax.trim_right,
    }


def _describe_column(column: Column, files: Sequence[Surveyed], options: CsvOptions) -> dict[str, Any]:
    seen = [f.findings.columns[at] for f, at in zip(files, column.places, strict=True) if at is not None]
    is_text = column.type in (pa.string(), pa.binary())
    missing = {spelt for one in seen for spelt in one.missing}
    names = {one.name for one in column.spellings if one and (one.convention or one.family == "time")}
    described = {
        "type": str(column.type),
        "spellings": sorted(names),
        "missing": sorted(missing & missing_spellings(options.null_value, is_text=is_text)),
    }
    return {key: value for key, value in described.items() if value}
