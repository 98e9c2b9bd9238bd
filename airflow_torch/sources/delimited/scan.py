"""The first pass. It reads every row, so that the dialect and the types hold for whole files."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import chain

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited.dialect import Dialect, DialectDetector
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.parser import BadRow, CsvBlockParser, CutInQuotesError
from airflow_torch.sources.delimited.records import LeftOutRows, excerpt
from airflow_torch.sources.delimited.value_formats import ColumnStats, candidate_formats
from airflow_torch.sources.file_reader import ReadRequest
from airflow_torch.sources.pieces import Piece, group_into_tasks
from airflow_torch.sources.text import open_content
from airflow_torch.storage.location import Location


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
    rows: int = 0  # without those that are bad or left out

    @cached_property
    def positions(self) -> dict[str, int]:
        """Of the columns, by their names in lower case. A partition's value wins over a stored one."""
        partitions, names = set(map(str.lower, self.piece.partition)), map(str.lower, self.dialect.names)
        return {name: at for at, name in enumerate(names) if name not in partitions}

    def is_trailing(self, position: int) -> bool:
        """Whether the column may stem from separators at the end of each line."""
        header, name = self.dialect.header, self.dialect.names[position]
        return 0 < position < len(header) and name == f"_c{position}" and not any(header[position:])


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


def _check_same_columns(files: list[CsvScan]) -> None:
    """A file with other columns is more often the wrong file, or lacks its header, than a new version."""
    named = [{key for key, at in f.positions.items() if not f.is_trailing(at)} for f in files]
    for file, found in zip(files, named, strict=True):
        if len(set(map(str.lower, names := list(file.dialect.names)))) < len(names):
            raise DataError(f"{file.piece.file} repeats a name among {names}. Rename the columns.")
        if found != named[0]:
            raise DataError(
                f"CSV files must have the same columns, but {files[0].piece.file} has "
                f"{list(files[0].dialect.names)} and {file.piece.file} has {names}. Leave one out, or pass "
                "source_schema if they have no header."
            )


def _scan_task(options: CsvOptions, task: list[Piece]) -> list[CsvScan]:
    return [found for piece in task if (found := _scan_piece(piece, options))]


def _scan_piece(piece: Piece, options: CsvOptions) -> CsvScan | None:
    """Each piece detects its file's dialect, so that the driver need not open the files."""
    with piece.open() as stream:
        with open_content(stream, piece.file, options.encoding) as content:
            dialect = DialectDetector(content, piece, options).detect()
        if dialect is None:
            return None
        dialect = dialect if content is stream else replace(dialect, can_cut=False)
        declared = map(options.declared_type, dialect.names)
        formats = [candidate_formats(options, kind, dialect.syntax.sep) for kind in declared]
        parser = CsvBlockParser(piece, stream, dialect, options)
        stats, failure, rows = [ColumnStats()] * len(formats), None, 0
        try:
            for columns in parser:
                rows += len(columns[0]) if columns else 0
                for at, column in enumerate(columns):
                    stats[at] = stats[at].update(column, formats[at], options)
                if len(parser.bad_rows) > options.max_bad_rows:
                    break
        except (ConfigurationError, DataError, CutInQuotesError) as error:
            failure = error
    bad_rows = parser.bad_rows[: options.max_bad_rows + 1]
    return CsvScan(piece, dialect, stats, bad_rows, parser.left_out, parser.lines, failure, rows=rows)


def _join_pieces(parts: list[CsvScan], options: CsvOptions) -> CsvScan:
    piece, dialect = replace(parts[0].piece, index=0, count=1), parts[0].dialect
    by_column = zip(*(one.columns for one in parts), strict=True)
    columns = [reduce(ColumnStats.merge, stats) for stats in by_column]
    whole = CsvScan(piece, dialect, columns, [], list(dialect.above))
    lines = dialect.lines_before
    for part in parts:
        whole.bad_rows += [row._replace(line=lines + row.line) for row in part.bad_rows]
        whole.left_out += [x._replace(first=lines + x.first, last=lines + x.last) for x in part.left_out]
        whole.rows += part.rows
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
