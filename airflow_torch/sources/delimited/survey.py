"""The first pass. It reads every row, so that the dialect and the types hold for whole files."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from airflow_torch.errors import DataError
from airflow_torch.sources.delimited.blocks import BadRow, BlockReader, CutInQuotesError
from airflow_torch.sources.delimited.cells import Seen
from airflow_torch.sources.delimited.decoding import NotUtf8Error
from airflow_torch.sources.delimited.dialect import Dialect, detect
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import excerpt
from airflow_torch.sources.delimited.spellings import candidates
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.sources.unpacking import unpacked

Task = list[tuple[Piece, Dialect]]


@dataclass
class Findings:
    """Of a piece, or of a whole file."""

    columns: list[Seen]
    bad_rows: list[BadRow] = field(default_factory=list)
    lines: int = 0
    # Raised later: it counts only if the pieces before this one end between rows.
    error: DataError | CutInQuotesError | None = None


@dataclass(frozen=True)
class Surveyed:
    piece: Piece
    dialect: Dialect
    findings: Findings
    cuts: int  # only these pieces are known to begin and end between rows


Mapper = Callable[[Callable[[Task], list[Findings]], list[Task]], list[list[Findings]]]


def in_this_process(function: Callable[[Task], list[Findings]], tasks: list[Task]) -> list[list[Findings]]:
    return list(map(function, tasks))


def survey(files: Sequence[Piece], options: CsvOptions, mapper: Mapper = in_this_process) -> list[Surveyed]:
    """The files that have a header or a row, in their order."""
    with ThreadPoolExecutor(1 if all(piece.file.is_local for piece in files) else 16) as pool:
        dialects = list(pool.map(partial(_dialect, options=options), files))
    pieces = {piece.file: piece for piece in files}
    waiting = {piece.file: found for piece, found in zip(files, dialects, strict=True) if found}
    _check_alike([(pieces[file], dialect) for file, dialect in waiting.items()])
    done = {}
    while waiting:  # at most three times: the sample may mislead about the encoding, and about line breaks
        turn, waiting = waiting, {}
        cuttable = {file for file, dialect in turn.items() if dialect.can_cut}
        cut = into_tasks([pieces[file] for file in turn], cuttable.__contains__)
        tasks = [[(piece, turn[piece.file]) for piece in task] for task in cut]
        parts: dict[object, list[Findings]] = {file: [] for file in turn}
        for task, results in zip(cut, mapper(partial(_survey_task, options), tasks), strict=True):
            for piece, result in zip(task, results, strict=True):
                parts[piece.file].append(result)
        for file, dialect in turn.items():
            findings = _joined(dialect, parts[file], options)
            if isinstance(findings.error, CutInQuotesError):
                waiting[file] = replace(dialect, can_cut=False)
            elif isinstance(findings.error, NotUtf8Error):
                waiting[file] = _dialect(pieces[file], options, is_western=True) or dialect
            elif findings.error:
                raise findings.error
            else:
                done[file] = Surveyed(pieces[file], dialect, findings, len(parts[file]))
        _check_bad_rows(list(done.values()), options)
    return [done[file] for file in pieces if file in done]


def _dialect(piece: Piece, options: CsvOptions, *, is_western: bool = False) -> Dialect | None:
    partitions = {name.lower() for name in piece.partition}
    with piece.open() as stream, unpacked(stream, piece.file) as content:
        dialect = detect(content.read, str(piece.file), options, partitions, is_western=is_western)
        return dialect if dialect is None or content is stream else replace(dialect, can_cut=False)


def stored_names(piece: Piece, dialect: Dialect) -> dict[str, int]:
    """The place of each column, by its name in lower case. A partition's value wins over a stored one."""
    partitions = {name.lower() for name in piece.partition}
    return {name.lower(): at for at, name in enumerate(dialect.names) if name.lower() not in partitions}


def _check_alike(files: Task) -> None:
    """A file with other columns is more often the wrong file, or lacks its header, than a new version."""
    for piece, dialect in files:
        if len(set(map(str.lower, dialect.names))) < len(dialect.names):
            raise DataError(f"{piece.file} repeats a name among {list(dialect.names)}. Rename the columns.")
        first, wanted = files[0]
        if _named(stored_names(piece, dialect), dialect) != _named(stored_names(first, wanted), wanted):
            raise DataError(
                f"CSV files must have the same columns, but {first.file} has {list(wanted.names)} and "
                f"{piece.file} has {list(dialect.names)}. Leave one out, or pass source_schema if they "
                "have no header."
            )


def _named(places: dict[str, int], dialect: Dialect) -> set[str]:
    return {name for name, at in places.items() if not is_trailing(dialect, at)}


def is_trailing(dialect: Dialect, place: int) -> bool:
    """Whether the column may stem from separators at the end of each line."""
    return (
        0 < place < len(dialect.header)
        and dialect.names[place] == f"_c{place}"
        and not any(dialect.header[place:])
    )


def _survey_task(options: CsvOptions, task: Task) -> list[Findings]:
    return [_survey_piece(piece, dialect, options) for piece, dialect in task]


def _survey_piece(piece: Piece, dialect: Dialect, options: CsvOptions) -> Findings:
    declared = {name.lower(): kind for name, kind in options.declared or ()}
    spellings = [
        candidates(options, declared.get(name.lower()), dialect.syntax.sep) for name in dialect.names
    ]
    found = Findings([Seen()] * len(dialect.names))
    try:
        for block in BlockReader(dialect, options).blocks(piece):
            for index, column in enumerate(block.columns):
                found.columns[index] = found.columns[index].after(column, spellings[index], options)
            found.lines += block.lines
            found.bad_rows += block.bad_rows[: options.max_bad_rows + 1]
            if len(found.bad_rows) > options.max_bad_rows:
                break
    except (DataError, CutInQuotesError) as error:
        found.error = error
    return found


def _joined(dialect: Dialect, parts: list[Findings], options: CsvOptions) -> Findings:
    whole = Findings([Seen()] * len(dialect.names), lines=dialect.lines_before)
    for part in parts:
        whole.columns = [one.merged(other) for one, other in zip(whole.columns, part.columns, strict=True)]
        whole.bad_rows += [row._replace(line=whole.lines + row.line) for row in part.bad_rows]
        whole.lines, whole.error = whole.lines + part.lines, part.error
        if whole.error or len(whole.bad_rows) > options.max_bad_rows:
            break
    return whole


def _check_bad_rows(files: list[Surveyed], options: CsvOptions) -> None:
    bad = [(file.piece.file, row) for file in files for row in file.findings.bad_rows]
    if len(bad) > options.max_bad_rows:
        file, row = bad[options.max_bad_rows]
        beyond = f", one more than the {options.max_bad_rows:,} allowed" if options.max_bad_rows else ""
        raise DataError(
            f"Line {row.line:,} of {file} is a bad row{beyond}: {row.reason}. "
            f"It reads {excerpt(row.content)}. Repair it; or say how to read it in options (sep, quote, "
            "escape, comment, skipRows, nullValue, dateFormat); or allow such rows with max_bad_rows."
        )
