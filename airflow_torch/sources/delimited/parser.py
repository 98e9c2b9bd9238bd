"""Parses a piece of a file into columns of text, some megabytes at a time, and sets bad rows apart."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited import header_footer, records
from airflow_torch.sources.delimited.dialect import Dialect
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import (
    LONGEST_ROW,
    LeftOutRows,
    Record,
    SkippedRecords,
    Syntax,
    excerpt,
)
from airflow_torch.sources.delimited.value_formats import candidate_formats, find_unreadable, mark_missing
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.text import count_lines, line_start, text_chunks

CHUNK_BYTES = 4 << 20

_COLUMN_BYTES = 8 << 10  # each column of a block has a fixed cost, so a wide table gets larger blocks
_LARGEST_CHUNK_BYTES = 64 << 20
_FOOTER_CHARACTERS = 32 << 10
_ARROW_CHARACTERS = 4 << 10  # below this, starting Arrow's parser takes longer than ours does
_KEPT_CHARACTERS = 10_000


class CutInQuotesError(Exception):
    """The piece ends inside a quoted value, so its file must be read from start to end."""


class BadRow(NamedTuple):
    line: int
    reason: str
    content: str


class CsvBlockParser:
    """Iterate over it once, for blocks of columns. On the way it collects the rows that it leaves out."""

    def __init__(self, piece: Piece, stream: BinaryIO, dialect: Dialect, options: CsvOptions) -> None:
        self.piece, self.stream, self.dialect, self.options = piece, stream, dialect, options
        self.bad_rows: list[BadRow] = []
        self.left_out: list[LeftOutRows] = []
        self.lines = 0  # read so far. Those of bad and left-out rows count from the start of the piece too
        self._file, self._width = str(piece.file), len(dialect.names)
        self._footer_size = _FOOTER_CHARACTERS + 100 * self._width
        self._least_bytes = min(_COLUMN_BYTES * self._width, _LARGEST_CHUNK_BYTES)
        # Many programs write tab-separated text without quoting, so a quote may be part of a value.
        self._doubts_quotes = dialect.syntax.sep == "\t" and self._width > 1 and not options.trusts_quotes

    def __iter__(self) -> Iterator[list[pa.Array]]:
        start, stop = self._piece_start(self.piece.index), self._piece_start(self.piece.index + 1)
        is_last = start < stop == self.piece.size
        rest, skip = "", 0 if start else self.dialect.start
        kept = self._footer_size if is_last and self.dialect.footer_rows != 0 else 0
        extent = range(start, stop) if self.dialect.can_cut or not is_last else None
        size = max(CHUNK_BYTES, self._least_bytes)
        for more in text_chunks(self.stream, self.piece.file, self.options.encoding, size, extent):
            text, skip = rest + more[skip:], max(skip - len(more), 0)
            # A spreadsheet may put many blank rows below its footer.
            end = max(len(text.rstrip(f"\r\n{self.dialect.syntax.sep}")), len(text) - CHUNK_BYTES) - kept
            columns, used = self._parse(text[: records.whole_lines(text[: max(end, 0)] if kept else text)])
            yield columns
            if len(rest := text[used:]) > LONGEST_ROW + kept:
                raise records.row_too_long_error(self._file, rest)
        footer = self._find_footer(rest, is_all=not start and not self.lines) if kept else []
        end = footer[0][1].start if footer else len(rest)
        below = records.summarize_left_out(footer, rest, self.lines)
        columns, used = self._parse(rest[:end], is_whole=is_last)
        self.left_out += below
        yield columns
        if used < end:
            raise CutInQuotesError

    def _piece_start(self, index: int) -> int:
        """Where that piece of the file starts: at a line, and neither in the header nor in the footer."""
        if index == self.piece.count:
            return self.piece.size
        at = min(self.piece.size * index // self.piece.count, self.piece.size - self._footer_size)
        at -= at % self._least_bytes
        return line_start(self.stream, at) if self.dialect.can_cut and at > 4 * self.dialect.start else 0

    def _find_footer(self, text: str, *, is_all: bool) -> SkippedRecords:
        skipped: SkippedRecords = []
        rows = list(self.dialect.syntax.records(text, is_whole=True, skipped=skipped))
        if (count := self.dialect.footer_rows) is None:
            reasons, is_certain = header_footer.find_footer(rows, self._width, self._holds_sums)
        elif count > len(rows) and not is_all:
            raise ConfigurationError(f"For {self._file}, the option skipFooter may be at most {len(rows):,}.")
        else:
            reasons, is_certain = ["footer"] * min(count, len(rows)), True
        footer = rows[len(rows) - len(reasons) :]
        if not is_certain:
            raise ConfigurationError(
                f"{self._file} may end in totals or notes, from {excerpt(text[footer[0].start :])} on. Pass "
                f"options={{'skipFooter': {len(footer)}}} to leave out that many rows of each file, or "
                "{'skipFooter': 0} if they are data."
            )
        among = [
            (why, row) for why, row in skipped if footer and row.start > footer[0].start and why != "blank"
        ]
        return [*zip(reasons, footer, strict=True), *among]

    def _holds_sums(self, footer: Sequence[Record]) -> bool:
        """Whether each number in its first row is its column's sum, with either decimal mark."""
        formats = candidate_formats(self.options, pa.float64(), self.dialect.syntax.sep).values()
        positions = [at for at, cell in enumerate(footer[0].cells) if header_footer.is_value(cell)]

        def sums(columns: list[pa.Array]) -> np.ndarray:  # (format, column), and NaN where it reads nothing
            values = [mark_missing(columns[at], self.options) for at in positions]
            return np.array([[pc.sum(one.read(v)).as_py() for v in values] for one in formats], float)

        whole, dialect = replace(self.piece, index=0, count=1), replace(self.dialect, footer_rows=len(footer))
        blocks = CsvBlockParser(whole, self.stream, dialect, self.options)
        found = sum(np.nan_to_num(sums(columns)) for columns in blocks if columns)
        stated = sums([pa.array([cell]) for cell in footer[0].cells])
        return bool((np.isclose(found, stated, rtol=1e-9).all(axis=1) & stated.any(axis=1)).any())

    def _parse(self, text: str, *, is_whole: bool = False) -> tuple[list[pa.Array], int]:
        """The columns, and how much of the text they have used."""
        columns = self._parse_with_arrow(text) if len(text) > _ARROW_CHARACTERS else None if text else []
        if columns is not None and not self._find_type_errors(columns):
            self.lines += count_lines(text)
            return columns, len(text)
        skipped: SkippedRecords = []
        rows = list(self.dialect.syntax.records(text, is_whole=is_whole, skipped=skipped))
        used = rows.pop().start if rows and rows[-1].start == rows[-1].end else len(text)
        if self._doubts_quotes and '"' in text:
            self._check_joined_rows(rows, text)
        if self.options.is_permissive:
            padding = [""] * self._width
            rows = [r._replace(cells=(r.cells + padding)[: self._width]) if r.cells else r for r in rows]
        faults = {index: fault for index, row in enumerate(rows) if (fault := self._find_fault(row))}
        kept = [index for index in range(len(rows)) if index not in faults]
        columns = [pa.array(cells, pa.string()) for cells in zip(*(rows[i].cells for i in kept), strict=True)]
        if wrong := self._find_type_errors(columns):
            faults |= {kept[row]: fault for row, fault in wrong.items()}
            is_good = pa.array([row not in wrong for row in range(len(kept))])
            columns = [column.filter(is_good) for column in columns]
        line, at = self.lines + 1, 0
        for index in sorted(faults):
            start, end, _ = rows[index]
            line, at = line + count_lines(text[at:start]), start
            content = text[start:end].rstrip("\r\n")[:_KEPT_CHARACTERS]
            self.bad_rows.append(BadRow(line, faults[index], content))
        # A blank line is a row only in a table of one column.
        skipped = [
            (w.replace("blank", "empty"), row) for w, row in skipped if self._width == 1 or w != "blank"
        ]
        self.left_out += records.summarize_left_out(skipped, text, self.lines)
        self.lines += count_lines(text[:used])
        return columns, used

    def _check_joined_rows(self, rows: Sequence[Record], text: str) -> None:
        for start, end, _ in (row for row in rows if text.count("\t", row.start, row.end) >= self._width):
            lines = re.findall(r"[^\r\n]+", text[start:end])
            if len(lines) > 1 and all(line.count("\t") == self._width - 1 for line in lines):
                raise DataError(
                    f"In {self._file}, quotes join {len(lines):,} lines that each look like a whole row: "
                    f"{excerpt(text[start:end])}. Pass options={{'quote': ''}} if quotes are plain text, or "
                    "{'multiLine': True} if this is one row."
                )

    def _find_fault(self, record: Record) -> str | None:
        cells, header, width = record.cells, self.dialect.header, self._width
        if not cells:
            return "a quote does not enclose its value"
        if not self.options.is_permissive and "\0" in "".join(cells):
            return "it holds a NUL"
        if len(cells) != width:
            return f"it has {len(cells)} cells, not {width}, when cut at {self.dialect.syntax.sep!r}"
        is_suspect = len(header) > 1 and cells[-1].strip() == header[-1]
        is_header = is_suspect and tuple(cell.strip(" \t\ufeff") for cell in cells) == header
        return "it repeats the header" if is_header else None

    def _find_type_errors(self, columns: Sequence[pa.Array]) -> dict[int, str]:
        """The rows with a value that source_schema's type cannot hold."""
        if self.options.declared is None or self.options.is_permissive:
            return {}
        found = {}
        for name, column in zip(self.dialect.names, columns, strict=False):
            kind = self.options.declared_type(name)
            formats = {} if kind is None else candidate_formats(self.options, kind, self.dialect.syntax.sep)
            for row in find_unreadable(column, formats, self.options) if formats else ():
                found[row] = f"{excerpt(column[row].as_py())} in the column {name!r} is no {kind}"
        return found

    def _parse_with_arrow(self, text: str) -> list[pa.Array] | None:
        """Arrow's parser is ten times as fast, and lenient. So it gets only text on which both must agree."""
        syntax, header = self.dialect.syntax, self.dialect.header
        names, content = list(map(str, range(self._width))), text.encode()
        if len(names) < 2 or not _is_regular(text, content, syntax):
            return None
        try:
            table = pyarrow.csv.read_csv(
                io.BytesIO(content),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=syntax.sep, quote_char=syntax.quote or False, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.combine_chunks() for column in table.columns]
        if _has_row(columns, [""] * len(names)) or (header and _has_row(columns, header)):
            return None
        may_join_rows = self._doubts_quotes and '"' in text
        if may_join_rows and any(pc.match_substring(column, "\t").true_count for column in columns):
            return None
        if syntax.trim_left:
            columns = [pc.utf8_ltrim(column, syntax.padding) for column in columns]
        return [pc.utf8_rtrim(column, syntax.padding) for column in columns] if syntax.trim_right else columns


def _is_regular(text: str, content: bytes, syntax: Syntax) -> bool:
    marks = syntax.sep + syntax.quote
    is_odd = any(mark and mark in text for mark in (syntax.escape, syntax.comment, "\ufeff", "\0"))
    if is_odd or len(syntax.sep) > 1 or not marks.isascii() or "\0" in marks:
        return False
    if not syntax.quote or syntax.quote not in text:
        return True
    if syntax.trim_left or syntax.trim_right:
        return False
    sep, quote, breaks = re.escape(syntax.sep), re.escape(syntax.quote), "" if syntax.multiline else r"\r\n"
    cell = rf"(?:{quote}(?:[^{quote}{breaks}]|{quote}{quote})*{quote}|[^{quote}{sep}\r\n]*)"
    return pc.match_substring_regex(pa.array([content]), rf"^{cell}(?:[{sep}\r\n]{cell})*$")[0].as_py()


def _has_row(columns: Sequence[pa.Array], cells: Sequence[str]) -> bool:
    matches = (pc.equal(pc.utf8_trim(one, " \t"), cell) for one, cell in zip(columns, cells, strict=False))
    return all(found.true_count for found in accumulate(matches, pc.and_))
