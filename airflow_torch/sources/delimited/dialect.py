"""Detects how a file is written, from a bounded sample of its start."""

import codecs
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import islice
from typing import BinaryIO, NamedTuple

from airflow_torch.datasets.limits import MAX_COLUMNS
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited import header_footer, records
from airflow_torch.sources.delimited.header_footer import EVIDENCE_ROWS, is_value, regular_share
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import LINE, SPACES, LeftOutRows, Record, Syntax, excerpt
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.text import ENCODING_ADVICE, count_lines

_SEPARATORS = (",", ";", "\t", "|")
_SAMPLES = {1 << 16: 100, 1 << 20: 3, records.LONGEST_ROW: 0}  # bytes, and the lines that are enough
_SAMPLE_ROWS = 100  # besides the lines that start with #
_SEP_LINE = re.compile(r'"?sep=([^\r\n])"?[,;\t|]*(?:\r\n|\r|\n|\Z)', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    names: tuple[str, ...]
    header: tuple[str, ...]  # as written; empty where there is none
    above: tuple[LeftOutRows, ...]
    footer_rows: int | None  # None until the end of the file has been seen
    start: int  # the character at which the data begins
    lines_before: int
    can_cut: bool  # as far as the sample shows, each line is a record


class _Candidate(NamedTuple):
    """The sample as one separator gives it."""

    syntax: Syntax
    titles: list[Record]
    table: list[Record]
    is_certain: bool

    def rank(self) -> tuple[float, ...]:
        def is_clean(cell: str) -> bool:  # one that holds a separator may have been cut at the wrong one
            return not any(sep in cell for sep in _SEPARATORS) or is_value(cell)

        table, share = self.table, regular_share(self.table)
        clean = [is_clean(cell) for row in table[:EVIDENCE_ROWS] for cell in row.cells[:100]]
        of_header = (all(map(is_clean, table[0].cells)), self.is_certain, regular_share(table[:2]))
        return share >= 0.5, *of_header, -len(self.titles), share, sum(clean) / len(clean)


class DialectDetector:
    """Reads a sample from the start of a file's decompressed content."""

    def __init__(self, content: BinaryIO, piece: Piece, options: CsvOptions) -> None:
        file, head = str(piece.file), b""
        for size, enough in _SAMPLES.items():
            head += content.read(size - len(head))
            is_whole, lines = len(head) < size, max(head.count(b"\n"), head.count(b"\r")) - head.count(b"\n#")
            if is_whole or lines >= enough + (options.skip_rows or 0):
                break
        text = codecs.getincrementaldecoder(options.encoding)().decode(head, is_whole)
        if (odd := re.match(r"[^\r\n]{0,4096}?([\0-\x08])", text)) and odd[1] not in (options.sep or ""):
            cause = f"a NUL: {head[:40]!r}. {ENCODING_ADVICE}" if odd[1] == "\0" else f"{odd[1]!r}."
            raise DataError(
                f"Line 1 of {file} holds {cause} If it separates cells, pass it as the option sep."
            )
        if not is_whole and not (text := text[: records.whole_lines(text)]):
            raise records.row_too_long_error(file, head[:400].decode(errors="replace"))
        self._file, self._options, self._text, self._is_whole = file, options, text, is_whole
        self._partitions = set(map(str.lower, piece.partition))
        self._declared = [
            one.name for key, one in (options.declared or {}).items() if key not in self._partitions
        ]
        sep_line = _SEP_LINE.match(text, mark := int(text.startswith("\ufeff")))
        self._sep = options.sep or (sep_line[1] if sep_line else None)
        skipped = (line.end() for line in islice(LINE.finditer(text), options.skip_rows or 0))
        self._start = max(skipped, default=sep_line.end() if sep_line else mark)

    def detect(self) -> Dialect | None:
        """None for a file without rows."""
        if (candidate := self._best_candidate()) is None:
            return None
        text, options, table = self._text, self._options, self._check_table(candidate)
        heads = table[: options.header_rows or 1] if self._has_header(table) else []
        header = tuple(cell.strip() for cell in table[0].cells) if heads else ()
        by_position = options.declared is not None and (options.by_position or not heads)
        names = tuple(self._declared) if by_position else _column_names(header or ("",) * len(table[0].cells))
        lines = (line for line in LINE.finditer(text, 0, table[0].start) if line[1].strip(',;|\t "\ufeff'))
        above = [*(("title", Record(*x.span(), [])) for x in lines), *(("units", row) for row in heads[1:])]
        start = heads[-1].end if heads else table[0].start
        is_plain = options.encoding.startswith(("utf-8", "ascii", "cp125", "iso8859")) and "\n" in text
        return Dialect(
            self._detect_padding(candidate),
            names,
            header,
            above=tuple(records.summarize_left_out(above, text)),
            footer_rows=options.skip_footer if len(names) > 1 else options.skip_footer or 0,
            start=start,
            lines_before=count_lines(text[:start]),
            can_cut=is_plain and not any("\n" in self._line(row) for row in table[1:]),
        )

    def _line(self, row: Record) -> str:
        return self._text[row.start : row.end].rstrip("\r\n")

    def _best_candidate(self) -> _Candidate | None:
        seps = [self._sep] if self._sep else [sep for sep in _SEPARATORS if sep in self._text or sep == ","]
        first, *_ = candidates = list(map(self._read_with, seps))
        if not first.table and not self._is_whole:
            raise DataError(f"{self._file} has no whole row near its start. Look for an unclosed quote.")
        if not first.table:
            return None
        tables = [one for one in candidates if one.table and len(one.table[0].cells) > 1]
        if len(tables) > 1:
            tables.sort(key=_Candidate.rank, reverse=True)
            if tables[0].rank() == tables[1].rank():
                raise self._ambiguous_separator_error(tables[0].syntax.sep, tables[1].syntax.sep)
        if tables or self._sep:
            return (tables or candidates)[0]
        if len(self._declared) != 1 and self._is_spaced(spaced := self._read_with(SPACES)):
            if not header_footer.is_data(spaced.table) and "  " not in self._text:
                raise self._ambiguous_separator_error(SPACES, ",")  # a comma leaves it one column
            return spaced
        # One column. Its numbers may have decimal commas.
        lines = [self._line(row) for row in first.table[1:] if len(row.cells) != 1]
        return self._read_with(";") if lines and all(map(is_value, lines)) else first

    def _ambiguous_separator_error(self, one: str, other: str) -> ConfigurationError:
        advice = f"Pass options={{'sep': {one!r}}} or {{'sep': {other!r}}}."
        return ConfigurationError(f"{self._file} may be separated by {one!r} or by {other!r}. {advice}")

    def _is_spaced(self, candidate: _Candidate) -> bool:
        """Whether spaces cut the lines into columns of values. 1 234 and 31 Jan 2024 are one value."""
        head, *rows = candidate.table
        values = [is_value(cell) for row in rows for cell in row.cells]
        is_table = candidate.is_certain and len(head.cells) > 1 and regular_share(candidate.table) > 0.9
        return is_table and 2 * sum(values) > len(values) and not all(is_value(self._line(r)) for r in rows)

    def _read_with(self, sep: str) -> _Candidate:
        def rows_of(syntax: Syntax) -> list[Record]:
            rows = syntax.records(text, is_whole=self._is_whole, at=self._start)
            return [row for row in islice(rows, _SAMPLE_ROWS + text.count("\n#")) if row.end > row.start]

        text, options, quote = self._text, self._options, self._options.quote
        escape = "" if options.escape == quote else options.escape or ""
        syntax = Syntax(
            sep, quote, escape, options.comment, options.multiline, options.trim_left is not False
        )
        rows = rows_of(syntax)
        if options.escape is None and f"\\{quote}" in text and not all(row.cells for row in rows):
            others = rows_of(escaped := replace(syntax, escape="\\"))  # as Spark writes
            syntax, rows = (escaped, others) if all(row.cells for row in others) else (syntax, rows)
        if not rows or options.skip_rows is not None or options.header is False:
            first, is_certain = 0, True
        elif options.declared is None or options.by_position:
            first, is_certain = header_footer.find_header(rows, text)
        else:
            first, is_certain = next((i for i, row in enumerate(rows) if self._is_declared(row)), 0), True
        return _Candidate(syntax, rows[:first], rows[first:], is_certain)

    def _check_table(self, candidate: _Candidate) -> list[Record]:
        file, head = self._file, candidate.table[0]
        if not candidate.is_certain:
            raise ConfigurationError(
                f"The header of {file} may be {excerpt(self._line(candidate.titles[0]))} or "
                f"{excerpt(self._line(head))}. {self._skip_advice(head)}, or the number of lines above it."
            )
        if not head.cells:
            raise DataError(
                f"The first row of {file} has a quote that does not enclose a value: "
                f"{excerpt(self._line(head))}. Repair it, or pass the option quote, escape or skipRows."
            )
        if len(head.cells) > MAX_COLUMNS:
            raise DataError(f"{file} has more than {MAX_COLUMNS:,} columns. Store a vector in Parquet.")
        return candidate.table

    def _skip_advice(self, header: Record) -> str:
        return f"Pass options={{'skipRows': {count_lines(self._text[: header.start])}}} if that is the header"

    def _detect_padding(self, candidate: _Candidate) -> Syntax:
        """Spaces at a separator are padding if the first row has them throughout, or all the others do."""
        syntax, quote, options = candidate.syntax, re.escape(candidate.syntax.quote), self._options
        lines = map(self._line, candidate.table[:EVIDENCE_ROWS])
        rows = [
            (re.sub(f"{quote}[^{quote}]*{quote}", "x", x) if quote else x).split(syntax.sep) for x in lines
        ]

        def is_padded(cells_of: slice, has_space: Callable[[str, str], bool]) -> bool:
            head = [has_space(cell, " ") for cell in rows[0][cells_of] if cell]
            body = [has_space(cell, " ") for row in rows[1:] for cell in row[cells_of] if cell]
            return bool(head) and (all(head) or (len(body) > 1 and all(body)))

        left = is_padded(slice(1, None), str.startswith) if options.trim_left is None else options.trim_left
        right = is_padded(slice(-1), str.endswith) if options.trim_right is None else options.trim_right
        return replace(syntax, trim_left=left, trim_right=right)

    def _is_declared(self, row: Record) -> bool:
        """Whether it has the names of source_schema."""
        found = (name.lower() for name in _column_names([cell.strip() for cell in row.cells]))
        return sorted(n for n in found if n not in self._partitions) == sorted(map(str.lower, self._declared))

    def _has_header(self, table: list[Record]) -> bool:
        file, options, declared, head = self._file, self._options, self._declared, table[0]
        if options.header is False or (options.by_position and options.declared is not None):
            return options.header is not False
        if options.declared is None:
            if options.header is None and header_footer.lacks_header(table):
                raise ConfigurationError(
                    f"{file} seems to have no header: it starts with {excerpt(self._line(head))}. Name its "
                    "columns in source_schema, or pass options={'header': True} if these are names."
                )
            is_unstated = options.header_rows is None and options.skip_rows is None
            if is_unstated and (row := header_footer.find_second_header(table)):
                units = "{'headerRows': 2} if it is units, " * (row is table[1])
                raise ConfigurationError(
                    f"Line {count_lines(self._text[: row.start]) + 1} of {file} is unlike the rows below it: "
                    f"{excerpt(self._line(row))}. {self._skip_advice(row)}, {units}or "
                    "{'headerRows': 1} if it is data."
                )
        elif not self._is_declared(head):
            # A declared name counts, whatever its punctuation. Among data, only in its own position.
            cells, names = (
                [re.sub(r"[\W_]", "", one.lower()) for one in row] for row in (head.cells, declared)
            )
            is_data, in_place = header_footer.is_data(table), set(enumerate(cells)) & set(enumerate(names))
            is_named = any(name for _, name in in_place) if is_data else any(set(cells) & set(names))
            if not (options.header or is_named or header_footer.has_names(table)):
                return False
            raise DataError(
                f"source_schema has the columns {declared}, and {file} has {head.cells[:50]}. Make them "
                "agree, or pass options={'enforceSchema': True} to go by position, or {'header': False}."
            )
        return True


def _column_names(header: Collection[str]) -> tuple[str, ...]:
    """As Spark names them: by position where a name is missing or repeated."""
    counts = Counter(map(str.lower, header))
    is_unique = {name: counts[name.lower()] == 1 for name in header if name}
    return tuple(name if is_unique.get(name) else f"{name or '_c'}{at}" for at, name in enumerate(header))
