"""The first pass. It reads every row, so that the dialect and the types hold for whole files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.compression import unpacked
from airflow_torch.sources.delimited.blocks import BadRow, BlockReader, CutInQuotesError
from airflow_torch.sources.delimited.cells import Seen
from airflow_torch.sources.delimited.dialect import Dialect, Sample
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import LeftOut, excerpt
from airflow_torch.sources.delimited.value_formats import candidates
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.sources.text import strictly_decoded
from airflow_torch.storage.location import Location


@dataclass
class ScannedPiece:
    """What was found in a piece, or in a whole file."""

    piece: Piece
    dialect: Dialect
    columns: list[Seen]
    bad_rows: list[BadRow] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    lines: int = 0
    # Raised later: it counts only if the pieces before this one end between rows.
    error: Exception | None = None
    cuts: int = 1  # only these pieces are known to begin and end between rows


Mapper = Callable[
    [Callable[[list[Piece]], list[ScannedPiece]], list[list[Piece]]], Iterable[list[ScannedPiece]]
]


def scan_piece(files: Sequence[Piece], options: CsvOptions, mapper: Mapper = map) -> list[ScannedPiece]:
    """The files that have a header or a row, in their order."""

    def read(some: list[Piece], *, may_cut: bool) -> dict[Location, ScannedPiece]:
        parts, tasks = defaultdict(list), into_tasks(some, lambda _: may_cut)
        for part in chain.from_iterable(mapper(partial(_survey_task, options), tasks)):
            parts[part.piece.file].append(part)
        return {file: _joined(found, options) for file, found in parts.items()}

    done = read(list(files), may_cut=True)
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


def _survey_task(options: CsvOptions, task: list[Piece]) -> list[ScannedPiece]:
    return [found for piece in task if (found := _survey_piece(piece, options))]


def _survey_piece(piece: Piece, options: CsvOptions) -> ScannedPiece | None:
    """Each piece detects its file's dialect, so that the driver need not open the files."""
    with piece.open() as stream:
        with strictly_decoded(stream, piece.file, options.encoding), unpacked(stream, piece.file) as content:
            dialect = Sample(content, piece, options).dialect()
        if dialect is None:
            return None
        dialect = dialect if content is stream else replace(dialect, can_cut=False)
        declared, sep = {name.lower(): kind for name, kind in options.declared or ()}, dialect.syntax.sep
        spellings = [candidates(options, declared.get(name.lower()), sep) for name in dialect.names]
        found = ScannedPiece(piece, dialect, [Seen()] * len(dialect.names))
        try:
            for block in BlockReader(piece, stream, dialect, options):
                for index, column in enumerate(block.columns):
                    found.columns[index] = found.columns[index].after(column, spellings[index], options)
                found.lines += block.lines
                found.left_out += block.left_out
                found.bad_rows += block.bad_rows[: options.max_bad_rows + 1]
                if len(found.bad_rows) > options.max_bad_rows:
                    break
        except (ConfigurationError, DataError, CutInQuotesError) as error:
            found.error = error
    return found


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
