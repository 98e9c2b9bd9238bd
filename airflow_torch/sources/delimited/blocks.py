"""Reads a piece of a file as columns of text, some megabytes at a time, and sets its bad rows apart."""

import codecs
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited.cells import misfits, present
from airflow_torch.sources.delimited.dialect import Dialect, too_long
from airflow_torch.sources.delimited.footers import footer_of
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import (
    LONGEST_ROW,
    LeftOut,
    Record,
    Syntax,
    excerpt,
    left_out,
    whole_lines,
)
from airflow_torch.sources.delimited.shape import is_value
from airflow_torch.sources.delimited.spellings import Spelling, candidates
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.text import count_lines, strictly_decoded
from airflow_torch.sources.unpacking import unpacked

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


class Block(NamedTuple):
    columns: list[pa.Array]
    bad_rows: list[BadRow]  # their lines count from the start of the piece, from 1
    lines: int
    left_out: list[LeftOut]


@dataclass(frozen=True)
class BlockReader:
    dialect: Dialect
    options: CsvOptions

    def blocks(self, piece: Piece, stream: BinaryIO) -> Iterator[Block]:
        file, rest, lines = str(piece.file), "", 0
        start, stop = (self._cut(piece, stream, index) for index in (piece.index, piece.index + 1))
        if start == stop:
            return
        skip = 0 if start else self.dialect.start
        kept = self._footer_size if stop == piece.size and self.dialect.footer_rows != 0 else 0
        with strictly_decoded(piece.file, self.options.encoding, stream):
            for more in codecs.iterdecode(self._chunks(piece, stream, start, stop), self.options.encoding):
                text, skip = rest + more[skip:], max(skip - len(more), 0)
                # A spreadsheet may put many blank rows below its footer.
                end = max(len(text.rstrip(f"\r\n{self.dialect.syntax.sep}")), len(text) - CHUNK_BYTES) - kept
                block, used = self._block(
                    text[: whole_lines(text[: max(end, 0)] if kept else text)], file, lines
                )
                rest, lines = text[used:], lines + block.lines
                yield block
                if len(rest) > LONGEST_ROW + kept:
                    raise too_long(file, rest)
        footer = self._footer(piece, rest, is_all=not start and not lines) if kept else []
        end = footer[0][1].start if footer else len(rest)
        block, used = self._block(rest[:end], file, lines, is_whole=stop == piece.size)
        yield block._replace(left_out=block.left_out + left_out(footer, rest, lines))
        if used < end:
            raise CutInQuotesError

    @property
    def _footer_size(self) -> int:
        return _FOOTER_CHARACTERS + 100 * len(self.dialect.names)

    @property
    def _least_bytes(self) -> int:
        return min(_COLUMN_BYTES * len(self.dialect.names), _LARGEST_CHUNK_BYTES)

    def _cut(self, piece: Piece, stream: BinaryIO, index: int) -> int:
        """Where that piece of the file starts: at a line, and neither in the header nor in the footer."""
        if index == piece.count:
            return piece.size
        at = min(piece.size * index // piece.count, piece.size - self._footer_size)
        at -= at % self._least_bytes
        if not self.dialect.can_cut or at <= 4 * self.dialect.start:
            return 0
        stream.seek(at - 1)
        if len(line := stream.readline(4 * LONGEST_ROW)) == 4 * LONGEST_ROW:
            raise too_long(str(piece.file), line[:400].decode(errors="replace"))
        return stream.tell()

    def _chunks(self, piece: Piece, stream: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
        size = max(CHUNK_BYTES, self._least_bytes)
        if self.dialect.can_cut:
            stream.seek(start)
            yield from (stream.read(min(size, stop - at)) for at in range(start, stop, size))
        else:
            with unpacked(stream, piece.file) as content:
                yield from iter(lambda: content.read(size), b"")

    def _footer(self, piece: Piece, text: str, *, is_all: bool) -> list[tuple[str, Record]]:
        """The rows at the end of the text that are no data, with their reason."""
        rows, count = list(self.dialect.syntax.records(text, is_whole=True)), self.dialect.footer_rows

        def holds_sums(index: int) -> bool:
            above = replace(self, dialect=replace(self.dialect, footer_rows=len(rows) - index))
            return above.adds_up_to(rows[index].cells, replace(piece, index=0, count=1))

        if count is None:
            reasons = footer_of(rows, text, len(self.dialect.names), str(piece.file), holds_sums)
        elif count > len(rows) and not is_all:
            raise ConfigurationError(f"For {piece.file}, the option skipFooter may be at most {len(rows):,}.")
        else:
            reasons = ["footer"] * min(count, len(rows))
        return list(zip(reasons, rows[len(rows) - len(reasons) :], strict=True))

    def adds_up_to(self, cells: Sequence[str], piece: Piece) -> bool:
        """Whether each number among the cells is its column's sum, with either decimal mark."""
        spellings = candidates(self.options, pa.float64(), self.dialect.syntax.sep).values()
        sums = {one: {at: 0.0 for at, cell in enumerate(cells) if is_value(cell)} for one in spellings}

        def total(spelling: Spelling, column: pa.Array) -> float:
            return pc.sum(spelling.read(present(column, self.options))).as_py() or 0.0

        with piece.open() as stream:
            for block in filter(lambda block: block.columns, self.blocks(piece, stream)):
                for spelling, found in sums.items():
                    found |= {at: found[at] + total(spelling, block.columns[at]) for at in found}
        return any(
            any(found.values())
            and all(math.isclose(found[at], total(one, pa.array([cells[at]]))) for at in found)
            for one, found in sums.items()
            if all(one.regex.fullmatch(cells[at].strip().replace("\u2212", "-")) for at in found)
        )

    def _block(self, text: str, file: str, lines_before: int, *, is_whole: bool = False) -> tuple[Block, int]:
        """The block, and how much of the text it has used."""
        if not text:
            return Block([], [], 0, []), 0
        columns = self._regular_columns(text) if len(text) > _ARROW_CHARACTERS else None
        if columns is not None and not self._misfits(columns):
            return Block(columns, [], count_lines(text), []), len(text)
        skipped: list[tuple[str, Record]] = []
        records = list(self.dialect.syntax.records(text, is_whole=is_whole, skipped=skipped))
        used = records.pop().start if records and records[-1].start == records[-1].end else len(text)
        # A blank line is a row only in a table of one column.
        is_row = len(self.dialect.names) == 1
        skipped = [(why.replace("blank", "empty"), row) for why, row in skipped if is_row or why != "blank"]
        if self._doubts_quotes(text):
            self._check_joined_rows(records, text, file)
        if self.options.is_permissive:
            width = len(self.dialect.names)
            records = [r._replace(cells=(r.cells + [""] * width)[:width]) if r.cells else r for r in records]
        faults = {index: fault for index, record in enumerate(records) if (fault := self._fault(record))}
        if "\0" in text and not self.options.is_permissive:
            faults |= {at: "it holds a NUL" for at, row in enumerate(records) if "\0" in "".join(row.cells)}
        kept = [index for index in range(len(records)) if index not in faults]
        columns = [
            pa.array(cells, pa.string()) for cells in zip(*(records[i].cells for i in kept), strict=True)
        ]
        if wrong := self._misfits(columns):
            faults |= {kept[row]: fault for row, fault in wrong.items()}
            is_good = pa.array([row not in wrong for row in range(len(kept))])
            columns = [column.filter(is_good) for column in columns]
        bad_rows, line, at = [], lines_before + 1, 0
        for index in sorted(faults):
            start, end, _ = records[index]
            line, at = line + count_lines(text[at:start]), start
            bad_rows.append(BadRow(line, faults[index], text[start:end].rstrip("\r\n")[:_KEPT_CHARACTERS]))
        return Block(columns, bad_rows, count_lines(text[:used]), left_out(skipped, text, lines_before)), used

    def _doubts_quotes(self, text: str) -> bool:
        """Many programs write tab-separated text without quoting, so a quote may be part of a value."""
        is_table = self.dialect.syntax.sep == "\t" and len(self.dialect.names) > 1
        return is_table and not self.options.trusts_quotes and '"' in text

    def _check_joined_rows(self, records: Sequence[Record], text: str, file: str) -> None:
        tabs = len(self.dialect.names) - 1
        for start, end, _ in records:
            if text.count("\t", start, end) <= tabs:
                continue
            lines = re.findall(r"[^\r\n]+", text[start:end])
            if len(lines) > 1 and all(line.count("\t") == tabs for line in lines):
                raise DataError(
                    f"In {file}, quotes join {len(lines):,} lines that each look like a whole row: "
                    f"{excerpt(text[start:end])}. Pass options={{'quote': ''}} if quotes are plain text, or "
                    "{'multiLine': True} if this is one row."
                )

    def _fault(self, record: Record) -> str | None:
        cells, header, width = record.cells, self.dialect.header, len(self.dialect.names)
        if not cells:
            return "a quote does not enclose its value"
        if len(cells) != width:
            return f"it has {len(cells)} cells, not {width}, when cut at {self.dialect.syntax.sep!r}"
        is_suspect = len(header) > 1 and cells[-1].strip() == header[-1]
        if is_suspect and tuple(cell.strip(" \t\ufeff") for cell in cells) == header:
            return "it repeats the header"
        return None

    def _misfits(self, columns: Sequence[pa.Array]) -> dict[int, str]:
        """The rows with a value that source_schema's type cannot hold."""
        if self.options.declared is None or self.options.is_permissive:
            return {}
        declared, found = {name.lower(): kind for name, kind in self.options.declared}, {}
        for name, column in zip(self.dialect.names, columns, strict=False):
            kind = declared.get(name.lower(), pa.string())
            for row in misfits(column, candidates(self.options, kind, self.dialect.syntax.sep), self.options):
                found[row] = f"{excerpt(column[row].as_py())} in the column {name!r} is no {kind}"
        return found

    def _regular_columns(self, text: str) -> list[pa.Array] | None:
        """Arrow's parser is ten times as fast, and lenient. So it gets only text that needs no judgement."""
        syntax, header = self.dialect.syntax, self.dialect.header
        names = [str(index) for index in range(len(self.dialect.names))]
        content = text.encode()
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
        if self._doubts_quotes(text) and any(pc.match_substring(one, "\t").true_count for one in columns):
            return None
        if syntax.trim_left:
            columns = [pc.utf8_ltrim(column, syntax.padding) for column in columns]
        return [pc.utf8_rtrim(column, syntax.padding) for column in columns] if syntax.trim_right else columns


def _is_regular(text: str, content: bytes, syntax: Syntax) -> bool:
    marks = syntax.sep + syntax.quote
    if len(syntax.sep) > 1 or not marks.isascii() or "\0" in marks:
        return False
    if any(mark and mark in text for mark in (syntax.escape, syntax.comment, "\ufeff", "\0")):
        return False
    if not syntax.quote or syntax.quote not in text:
        return True
    if syntax.trim_left or syntax.trim_right:
        return False
    sep, quote, breaks = re.escape(syntax.sep), re.escape(syntax.quote), "" if syntax.multiline else r"\r\n"
    cell = rf"(?:{quote}(?:[^{quote}{breaks}]|{quote}{quote})*{quote}|[^{quote}{sep}\r\n]*)"
    return pc.match_substring_regex(pa.array([content]), rf"^{cell}(?:[{sep}\r\n]{cell})*$")[0].as_py()


def _has_row(columns: Sequence[pa.Array], cells: Sequence[str]) -> bool:
    found = None
    for column, cell in zip(columns, cells, strict=False):
        equal = pc.equal(pc.utf8_trim(column, " \t"), cell)
        found = equal if found is None else pc.and_(found, equal)
        if not found.true_count:
            return False
    return True
