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
from airflow_torch.sources.compression import unpacked
from airflow_torch.sources.delimited.blocks import BadRow, BlockReader, CutInQuotesError
from airflow_torch.sources.delimited.dates import is_in_calendar
from airflow_torch.sources.delimited.dialect import Dialect, Sample
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import LeftOut, excerpt
from airflow_torch.sources.delimited.value_formats import (
    Spelling,
    _is_readable,
    _missing,
    _trimmed,
    candidates,
)
from airflow_torch.sources.file_reader import ReadRequest
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.sources.text import strictly_decoded
from airflow_torch.storage.location import Location

_FEW_VALUES = 200  # Python checks these in less time than Arrow takes to compile a pattern
_FIRST_VALUES = 20  # of more, these are checked first, which rules out most spellings at little cost
_LONGEST_WITNESS = 100
_LIKE_A_NUMBER = re.compile(r"\W{0,2}(?!0\d)\d+([., ]\d{3})*([.,]\d+)?([eE][-+]?\d+)?\W{0,2}")


class Seen(NamedTuple):
    """What is known of one column of one file."""

    fits: frozenset[str] | None = None  # None while it has shown no value
    witness: str = ""  # the value that last ruled out a spelling
    missing: frozenset[str] = frozenset()
    lead: int = 0  # by how many the numbers outnumber the other values, among the first

    def merged(self, other: "Seen") -> "Seen":
        known = [one.fits for one in (self, other) if one.fits is not None]
        fits = frozenset.intersection(*known) if known else None
        witness = self.witness if fits == self.fits else other.witness
        return Seen(fits, witness, self.missing | other.missing, self.lead + other.lead)

    def after(self, column: pa.Array, spellings: Mapping[str, Spelling], options: CsvOptions) -> "Seen":
        is_text = not spellings or self.fits == frozenset()
        values = column if is_text else _trimmed(column.unique() if len(column) > _FEW_VALUES else column)
        is_missing = pc.is_in(values, _missing(options.null_value, is_text=False))
        missing = self.missing
        if is_missing.true_count:
            missing |= set(values.filter(is_missing).unique().to_pylist())
        if (is_empty := is_missing.true_count == len(values)) or is_text:
            return self._replace(fits=self.fits if is_empty else frozenset(), missing=missing)
        values = values.filter(pc.invert(is_missing)) if is_missing.true_count else values
        if options.is_permissive and options.declared is not None:
            values = values.filter(_is_readable(values, spellings))
        first = (values if len(values) <= _FEW_VALUES else values[:_FIRST_VALUES]).to_pylist()
        lead = sum(1 if _LIKE_A_NUMBER.fullmatch(value[:64]) else -1 for value in first[:_FIRST_VALUES])
        left, fits, last = spellings.keys() if self.fits is None else self.fits, set[str](), -1
        for spelling in (one for name, one in spellings.items() if name in left and name not in fits):
            last = max(last, misfit := _misfit(values, first, spelling))
            if misfit < 0:
                fits.update((spelling.name, *spelling.implies))
        witness = values[last].as_py()[:_LONGEST_WITNESS] if last >= 0 else self.witness
        return Seen(frozenset(fits.intersection(left)), witness, missing, self.lead + lead)


def _misfit(values: pa.Array, first: list[str], spelling: Spelling) -> int:
    """The place of the first value that is not spelt this way, or -1."""
    for place, value in enumerate(first):
        match = spelling.regex.fullmatch(value)
        if not match or (spelling.family == "time" and not is_in_calendar(match.groupdict())):
            return place
    if len(first) == len(values):
        return -1
    fitting = spelling.read(values).is_valid() if spelling.family == "time" else spelling.matches(values)
    return pc.index(fitting, False).as_py()


@dataclass
class ScannedPiece:
    """What was found in a piece, or in a whole file."""

    piece: Piece
    dialect: Dialect
    columns: list[Seen]
    bad_rows: list[BadRow]
    left_out: list[LeftOut]
    lines: int = 0
    # Raised later: it counts only if the pieces before this one end between rows.
    error: Exception | None = None
    cuts: int = 1  # only these pieces are known to begin and end between rows


def scan_files(request: ReadRequest, options: CsvOptions) -> list[ScannedPiece]:
    """The files that have a header or a row, in their order."""

    def read(some: list[Piece], *, may_cut: bool) -> dict[Location, ScannedPiece]:
        parts, tasks = defaultdict(list), into_tasks(some, lambda _: may_cut)
        for part in chain.from_iterable(request.map_tasks(partial(_scan_task, options), tasks)):
            parts[part.piece.file].append(part)
        return {file: _joined(found, options) for file, found in parts.items()}

    done = read(request.files, may_cut=True)
    _check_alike(list(done.values()))
    # The sample may mislead about line breaks in quotes.
    if again := [file.piece for file in done.values() if isinstance(file.error, CutInQuotesError)]:
        done |= read(again, may_cut=False)
    if error := next((file.error for file in done.values() if file.error), None):
        raise error
    _check_bad_rows(list(done.values()), options)
    return list(done.values())


def stored_names(file: ScannedPiece) -> dict[str, int]:
    """The place of each column, by its name in lower case. A partition's value wins over a stored one."""
    partitions, names = set(map(str.lower, file.piece.partition)), map(str.lower, file.dialect.names)
    return {name: at for at, name in enumerate(names) if name not in partitions}


def _check_alike(files: list[ScannedPiece]) -> None:
    """A file with other columns is more often the wrong file, or lacks its header, than a new version."""
    named = [{name for name, at in stored_names(f).items() if not is_trailing(f.dialect, at)} for f in files]
    for file, found in zip(files, named, strict=True):
        if len(set(map(str.lower, names := list(file.dialect.names)))) < len(names):
            raise DataError(f"{file.piece.file} repeats a name among {names}. Rename the columns.")
        if found != named[0]:
            raise DataError(
                f"CSV files must have the same columns, but {files[0].piece.file} has "
                f"{list(files[0].dialect.names)} and {file.piece.file} has {names}. Leave one out, or pass "
                "source_schema if they have no header."
            )


def is_trailing(dialect: Dialect, place: int) -> bool:
    """Whether the column may stem from separators at the end of each line."""
    is_unnamed = 0 < place < len(dialect.header) and dialect.names[place] == f"_c{place}"
    return is_unnamed and not any(dialect.header[place:])


def _scan_task(options: CsvOptions, task: list[Piece]) -> list[ScannedPiece]:
    return [found for piece in task if (found := _survey_piece(piece, options))]


def _survey_piece(piece: Piece, options: CsvOptions) -> ScannedPiece | None:
    """Each piece detects its file's dialect, so that the driver need not open the files."""
    with piece.open() as stream:
        with strictly_decoded(stream, piece.file, options.encoding), unpacked(stream, piece.file) as content:
            dialect = Sample(content, piece, options).dialect()
        if dialect is None:
            return None
        dialect = dialect if content is stream else replace(dialect, can_cut=False)
        spellings = [
            candidates(options, options.declared_type(name), dialect.syntax.sep) for name in dialect.names
        ]
        parser, seen, failure = BlockReader(piece, stream, dialect, options), [Seen()] * len(spellings), None
        try:
            for columns in parser:
                for at, column in enumerate(columns):
                    seen[at] = seen[at].after(column, spellings[at], options)
                if len(parser.bad_rows) > options.max_bad_rows:
                    break
        except (ConfigurationError, DataError, CutInQuotesError) as error:
            failure = error
    bad_rows = parser.bad_rows[: options.max_bad_rows + 1]
    return ScannedPiece(piece, dialect, seen, bad_rows, parser.left_out, parser.lines, failure)


def _joined(parts: list[ScannedPiece], options: CsvOptions) -> ScannedPiece:
    piece, dialect = replace(parts[0].piece, index=0, count=1), parts[0].dialect
    columns = [reduce(Seen.merged, seen) for seen in zip(*(part.columns for part in parts), strict=True)]
    whole = ScannedPiece(piece, dialect, columns, [], list(dialect.above))
    lines = dialect.lines_before
    for part in parts:
        whole.bad_rows += [row._replace(line=lines + row.line) for row in part.bad_rows]
        whole.left_out += [x._replace(first=lines + x.first, last=lines + x.last) for x in part.left_out]
        lines, whole.error = lines + part.lines, part.error
        if whole.error or len(whole.bad_rows) > options.max_bad_rows:
            break
    footer_rows = sum(one.rows for one in whole.left_out if one.reason in ("total", "footer"))
    whole.dialect = replace(dialect, footer_rows=footer_rows)
    whole.cuts = len(parts) if dialect.can_cut else 1
    return whole


def _check_bad_rows(files: list[ScannedPiece], options: CsvOptions) -> None:
    bad = [(file.piece.file, row) for file in files for row in file.bad_rows]
    if len(bad) > options.max_bad_rows:
        file, row = bad[options.max_bad_rows]
        beyond = f", one more than the {options.max_bad_rows:,} allowed" if options.max_bad_rows else ""
        raise DataError(
            f"Line {row.line:,} of {file} is a bad row{beyond}: {row.reason}. "
            f"It reads {excerpt(row.content)}. Repair it, allow it with max_bad_rows, or pass the option "
            "sep, quote, escape, comment, skipRows, headerRows, skipFooter, nullValue or dateFormat."
        )
