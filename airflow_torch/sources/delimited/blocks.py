"""Reads a piece of a file as columns of text, some megabytes at a time, and sets its bad rows apart."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from airflow_torch.errors import DataError
from airflow_torch.sources.delimited.cells import misfits
from airflow_torch.sources.delimited.decoding import decoded
from airflow_torch.sources.delimited.dialect import Dialect, too_long
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import (
    LONGEST_ROW,
    Record,
    Syntax,
    count_lines,
    excerpt,
    whole_lines,
)
from airflow_torch.sources.delimited.spellings import candidates
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.unpacking import unpacked

CHUNK_BYTES = 4 << 20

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


@dataclass(frozen=True)
class BlockReader:
    dialect: Dialect
    options: CsvOptions

    def blocks(self, piece: Piece) -> Iterator[Block]:
        file, rest, lines = str(piece.file), "", 0
        with piece.open() as stream:
            for text in decoded(self._chunks(piece, stream), self.dialect.encoding, file):
                text = rest + text
                block, used = self._block(text[: whole_lines(text)], file, lines, is_whole=False)
                rest, lines = text[used:], lines + block.lines
                yield block
                if len(rest) > LONGEST_ROW:
                    raise too_long(file, rest)
        block, used = self._block(rest, file, lines, is_whole=piece.index + 1 == piece.count)
        yield block
        if used < len(rest):
            raise CutInQuotesError

    def _chunks(self, piece: Piece, stream: BinaryIO) -> Iterator[bytes]:
        if piece.count == 1:
            with unpacked(stream, piece.file) as content:
                content.read(self.dialect.start)
                yield from iter(lambda: content.read(CHUNK_BYTES), b"")
            return
        share = piece.share(piece.size)
        stop, start = (self._line_start(piece, stream, at) for at in (share.stop, share.start))
        stream.seek(start)
        for at in range(start, stop, CHUNK_BYTES):
            yield stream.read(min(CHUNK_BYTES, stop - at))

    def _line_start(self, piece: Piece, stream: BinaryIO, at: int) -> int:
        if at <= self.dialect.start:
            return self.dialect.start
        stream.seek(at - 1)
        if len(line := stream.readline(4 * LONGEST_ROW)) == 4 * LONGEST_ROW:
            raise too_long(str(piece.file), line[:400].decode(errors="replace"))
        return stream.tell()

    def _block(self, text: str, file: str, lines_before: int, *, is_whole: bool) -> tuple[Block, int]:
        """The block, and how much of the text it has used."""
        if not text:
            return Block([], [], 0), 0
        columns = self._regular_columns(text)
        if columns is not None and not self._misfits(columns):
            return Block(columns, [], count_lines(text)), len(text)
        records = list(self.dialect.syntax.records(text, is_whole=is_whole))
        used = records.pop().start if records and records[-1].start == records[-1].end else len(text)
        if self._doubts_quotes(text):
            self._check_joined_rows(records, text, file)
        if self.options.is_permissive:
            width = len(self.dialect.names)
            records = [r._replace(cells=(r.cells + [""] * width)[:width]) if r.cells else r for r in records]
        faults = {index: fault for index, record in enumerate(records) if (fault := self._fault(record))}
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
        return Block(columns, bad_rows, count_lines(text[:used])), used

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
