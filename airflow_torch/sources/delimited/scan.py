"""The first pass. It reads every row, so that the dialect and the types hold for whole files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.compression import open_unpacked
from airflow_torch.sources.delimited.dates import is_in_calendar
from airflow_torch.sources.delimited.dialect import Dialect, DialectDetector
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.parser import BadRow, CsvBlockParser, CutInQuotesError
from airflow_torch.sources.delimited.records import LeftOutRows, excerpt
from airflow_torch.sources.delimited.value_formats import (
    ValueFormat,
    candidate_formats,
    is_readable,
    missing_array,
    trim_values,
)
from airflow_torch.sources.file_reader import ReadRequest
from airflow_torch.sources.pieces import Piece, group_into_tasks
from airflow_torch.sources.text import explain_decode_errors
from airflow_torch.storage.location import Location

_FEW_VALUES = 200  # Python checks these in less time than Arrow takes to compile a pattern
_FIRST_VALUES = 20  # of more, these are checked first, which rules out most spellings at little cost
_LONGEST_WITNESS = 100
_LIKE_A_NUMBER = re.compile(r"\W{0,2}(?!0\d)\d+([., ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?\W{0,2}")


class ColumnStats(NamedTuple):
    """What is known of one column of one file."""

    fits: frozenset[str] | None = None  # None while it has shown no value
    example: str = ""  # the value that last ruled out a spelling
    missing: frozenset[str] = frozenset()
    excess_numbers: int = 0  # by how many the numbers outnumber the other values, among the first

    def merge(self, other: "ColumnStats") -> "ColumnStats":
        known = [one.fits for one in (self, other) if one.fits is not None]
        fits = frozenset.intersection(*known) if known else None
        example = self.example if fits == self.fits else other.example
        return ColumnStats(
            fits, example, self.missing | other.missing, self.excess_numbers + other.excess_numbers
        )

    def update(
        self, column: pa.Array, formats: Mapping[str, ValueFormat], options: CsvOptions
    ) -> "ColumnStats":
        is_text = not formats or self.fits == frozenset()
        values = column if is_text else trim_values(column.unique() if len(column) > _FEW_VALUES else column)
        is_missing = pc.is_in(values, missing_array(options.null_value, is_text=False))
        missing = self.missing
        if is_missing.true_count:
            missing |= set(values.filter(is_missing).unique().to_pylist())
        if (is_empty := is_missing.true_count == len(values)) or is_text:
            return self._replace(fits=self.fits if is_empty else frozenset(), missing=missing)
        values = values.filter(pc.invert(is_missing)) if is_missing.true_count else values
        if options.is_permissive and options.declared is not None:
            values = values.filter(is_readable(values, formats))
        first = (values if len(values) <= _FEW_VALUES else values[:_FIRST_VALUES]).to_pylist()
        excess_numbers = sum(
            1 if _LIKE_A_NUMBER.fullmatch(value[:64]) else -1 for value in first[:_FIRST_VALUES]
        )
        left, fits, last = formats.keys() if self.fits is None else self.fits, set[str](), -1
        for value_format in (one for name, one in formats.items() if name in left and name not in fits):
            last = max(last, misfit := _first_mismatch(values, first, value_format))
            if misfit < 0:
                fits.update((value_format.name, *value_format.implies))
        example = values[last].as_py()[:_LONGEST_WITNESS] if last >= 0 else self.example
        return ColumnStats(
            frozenset(fits.intersection(left)), example, missing, self.excess_numbers + excess_numbers
        )


def _first_mismatch(values: pa.Array, first: list[str], value_format: ValueFormat) -> int:
    """The place of the first value that is not spelt this way, or -1."""
    for position, value in enumerate(first):
        match = value_format.regex.fullmatch(value)
        if not match or (value_format.family == "time" and not is_in_calendar(match.groupdict())):
            return position
    if len(first) == len(values):
        return -1
    fitting = (
        value_format.read(values).is_valid()
        if value_format.family == "time"
        else value_format.matches(values)
    )
    return pc.index(fitting, False).as_py()


@dataclass
class CsvScan:
    """What was found in a piece, or in a whole file."""

    piece: Piece
    dialect: Dialect
    columns: list[ColumnStats]
    bad_rows: list[BadRow]
    left_out: list[LeftOutRows]
    lines: int = 0
    # Raised later: it counts only if the pieces before this one end between rows.
    error: Exception | None = None
    piece_count: int = 1  # only these pieces are known to begin and end between rows


def scan_files(request: ReadRequest, options: CsvOptions) -> list[CsvScan]:
    """The files that have a header or a row, in their order."""

    def read(some: list[Piece], *, may_cut: bool) -> dict[Location, CsvScan]:
        parts, tasks = defaultdict(list), group_into_tasks(some, lambda _: may_cut)
        for part in chain.from_iterable(request.map_tasks(partial(_scan_task, options), tasks)):
            parts[part.piece.file].append(part)
        return {file: _join_pieces(found, options) for file, found in parts.items()}

    done = read(request.files, may_cut=True)
    _check_same_columns(list(done.values()))
    # The sample may mislead about line breaks in quotes.
    if again := [file.piece for file in done.values() if isinstance(file.error, CutInQuotesError)]:
        done |= read(again, may_cut=False)
    if error := next((file.error for file in done.values() if file.error), None):
        raise error
    _check_bad_rows(list(done.values()), options)
    return list(done.values())


def column_positions(file: CsvScan) -> dict[str, int]:
    """The place of each column, by its name in lower case. A partition's value wins over a stored one."""
    partitions, names = set(map(str.lower, file.piece.partition)), map(str.lower, file.dialect.names)
    return {name: at for at, name in enumerate(names) if name not in partitions}


def _check_same_columns(files: list[CsvScan]) -> None:
    """A file with other columns is more often the wrong file, or lacks its header, than a new version."""
    named = [
        {name for name, at in column_positions(f).items() if not is_trailing(f.dialect, at)} for f in files
    ]
    for file, found in zip(files, named, strict=True):
        if len(set(map(str.lower, names := list(file.dialect.names)))) < len(names):
            raise DataError(f"{file.piece.file} repeats a name among {names}. Rename the columns.")
        if found != named[0]:
            raise DataError(
                f"CSV files must have the same columns, but {files[0].piece.file} has "
                f"{list(files[0].dialect.names)} and {file.piece.file} has {names}. Leave one out, or pass "
                "source_schema if they have no header."
            )


def is_trailing(dialect: Dialect, position: int) -> bool:
    """Whether the column may stem from separators at the end of each line."""
    is_unnamed = 0 < position < len(dialect.header) and dialect.names[position] == f"_c{position}"
    return is_unnamed and not any(dialect.header[position:])


def _scan_task(options: CsvOptions, task: list[Piece]) -> list[CsvScan]:
    return [found for piece in task if (found := _scan_piece(piece, options))]


def _scan_piece(piece: Piece, options: CsvOptions) -> CsvScan | None:
    """Each piece detects its file's dialect, so that the driver need not open the files."""
    with piece.open() as stream:
        with (
            explain_decode_errors(stream, piece.file, options.encoding),
            open_unpacked(stream, piece.file) as content,
        ):
            dialect = DialectDetector(content, piece, options).detect()
        if dialect is None:
            return None
        dialect = dialect if content is stream else replace(dialect, can_cut=False)
        formats = [
            candidate_formats(options, options.declared_type(name), dialect.syntax.sep)
            for name in dialect.names
        ]
        parser, stats, failure = (
            CsvBlockParser(piece, stream, dialect, options),
            [ColumnStats()] * len(formats),
            None,
        )
        try:
            for columns in parser:
                for at, column in enumerate(columns):
                    stats[at] = stats[at].update(column, formats[at], options)
                if len(parser.bad_rows) > options.max_bad_rows:
                    break
        except (ConfigurationError, DataError, CutInQuotesError) as error:
            failure = error
    bad_rows = parser.bad_rows[: options.max_bad_rows + 1]
    return CsvScan(piece, dialect, stats, bad_rows, parser.left_out, parser.lines, failure)


def _join_pieces(parts: list[CsvScan], options: CsvOptions) -> CsvScan:
    piece, dialect = replace(parts[0].piece, index=0, count=1), parts[0].dialect
    columns = [
        reduce(ColumnStats.merge, stats) for stats in zip(*(part.columns for part in parts), strict=True)
    ]
    whole = CsvScan(piece, dialect, columns, [], list(dialect.above))
    lines = dialect.lines_before
    for part in parts:
        whole.bad_rows += [row._replace(line=lines + row.line) for row in part.bad_rows]
        whole.left_out += [x._replace(first=lines + x.first, last=lines + x.last) for x in part.left_out]
        lines, whole.error = lines + part.lines, part.error
        if whole.error or len(whole.bad_rows) > options.max_bad_rows:
            break
    footer_rows = sum(one.rows for one in whole.left_out if one.reason in ("total", "footer"))
    whole.dialect = replace(dialect, footer_rows=footer_rows)
    whole.piece_count = len(parts) if dialect.can_cut else 1
    return whole


def _check_bad_rows(files: list[CsvScan], options: CsvOptions) -> None:
    bad = [(file.piece.file, row) for file in files for row in file.bad_rows]
    if len(bad) > options.max_bad_rows:
        file, row = bad[options.max_bad_rows]
        beyond = f", one more than the {options.max_bad_rows:,} allowed" if options.max_bad_rows else ""
        raise DataError(
            f"Line {row.line:,} of {file} is a bad row{beyond}: {row.reason}. "
            f"It reads {excerpt(row.content)}. Repair it, allow it with max_bad_rows, or pass the option "
            "sep, quote, escape, comment, skipRows, headerRows, skipFooter, nullValue or dateFormat."
        )
