"""Detects how a file is written, from a bounded sample of its start."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import islice

from airflow_torch.datasets.limits import MAX_COLUMNS
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited import headers
from airflow_torch.sources.delimited.decoding import (
    WESTERN,
    Encoding,
    NotUtf8Error,
    decoded,
    encoding_of,
)
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import (
    LINE,
    LONGEST_ROW,
    Record,
    Syntax,
    count_lines,
    excerpt,
    whole_lines,
)

_SAMPLES = {1 << 16: 100, 1 << 20: 3, LONGEST_ROW: 0}  # bytes, and the lines that are enough
_SAMPLE_ROWS = 100
_SEP_LINE = re.compile(r'"?sep=([^\r\n])"?[,;\t|]*(?:\r\n|\r|\n|\Z)', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    encoding: Encoding
    syntax: Syntax
    names: tuple[str, ...]
    header: tuple[str, ...]  # as written; empty where there is none
    titles: tuple[str, ...]
    start: int  # the byte at which the data begins
    lines_before: int
    can_cut: bool  # as far as the sample shows, each line is a record


@dataclass(frozen=True)
class _Reading:
    """The sample as one separator gives it."""

    syntax: Syntax
    rows: list[Record]
    first: int
    is_certain: bool

    @property
    def table(self) -> list[Record]:
        return self.rows[self.first :]

    @property
    def rank(self) -> tuple[float, ...]:
        table, regularity = self.table, headers.regularity(self.table)
        cells = [cell for row in table[:20] for cell in row.cells[:100]]
        return (
            self.is_certain,
            regularity >= 0.5,
            all(map(headers.is_clean, table[0].cells)),
            headers.regularity(table[:2]),
            -self.first,
            regularity,
            sum(map(headers.is_clean, cells)) / len(cells),
        )


def detect(
    read: Callable[[int], bytes],
    file: str,
    options: CsvOptions,
    partitions: Collection[str] = (),
    *,
    is_western: bool = False,
) -> Dialect | None:
    """None for a file without rows. `read(n)` gives the next n bytes; `partitions` are in lower case."""
    text, encoding, mark, is_whole = _sample(read, file, options, is_western)
    at, sep = _after_preamble(text, options)
    body = text[at:]
    wanted = [name for name, _ in options.declared or () if name.lower() not in partitions]
    reading = _best_reading(
        body, is_whole, file, replace(options, sep=options.sep or sep), wanted, partitions
    )
    if reading is None:
        return None
    syntax = _with_padding(reading, body, options)
    first = reading.table[0]
    has_header = _has_header(reading, body, file, options, wanted, partitions)
    before = text[: at + (first.end if has_header else first.start)]
    header = tuple(cell.strip() for cell in first.cells) if has_header else ()
    if options.declared is not None and (options.by_position or not has_header):
        names = tuple(wanted)
    else:
        names = _names(header or ("",) * len(first.cells))
    has_breaks = any(count_lines(body[row.start : row.end]) > 1 for row in reading.table[1:])
    return Dialect(
        encoding,
        syntax,
        names,
        header,
        titles=tuple(body[row.start : row.end].strip()[:200] for row in reading.rows[: reading.first]),
        start=mark + len(before.encode(encoding.name)),
        lines_before=count_lines(before),
        can_cut=encoding.keeps_line_feeds and "\n" in text and not has_breaks,
    )


def _sample(
    read: Callable[[int], bytes], file: str, options: CsvOptions, is_western: bool
) -> tuple[str, Encoding, int, bool]:
    head = b""
    for size, enough in _SAMPLES.items():
        head += read(size - len(head))
        is_whole = len(head) < size
        if is_whole or max(head.count(b"\n"), head.count(b"\r")) >= enough + (options.skip_rows or 0):
            break
    encoding, mark = (WESTERN, 0) if is_western else encoding_of(head, options.encoding)
    try:
        text = "".join(decoded([head[mark:]], encoding, file, is_whole=is_whole))
    except NotUtf8Error:
        encoding = WESTERN
        text = "".join(decoded([head], encoding, file))
    if encoding.is_guess and options.sep is None and re.search(r"[\x00-\x08]", text[:4096]):
        raise DataError(
            f"{file} does not look like text: it starts with {head[:40]!r}. Leave it out, pass its format, "
            "or name its sep and encoding in options."
        )
    if not is_whole and not whole_lines(text):
        raise too_long(file, text)
    return text if is_whole else text[: whole_lines(text)], encoding, mark, is_whole


def too_long(file: str, row: str) -> DataError:
    return DataError(
        f"A row may have {LONGEST_ROW:,} characters, and {file} has a longer one: {excerpt(row[:400])} "
        "Look for a quote that is never closed, or store such values as Parquet."
    )


def _after_preamble(text: str, options: CsvOptions) -> tuple[int, str | None]:
    """Where the rows begin, and the separator that a `sep=` line names."""
    line = _SEP_LINE.match(text)
    at = line.end() if line else 0
    for skipped in islice(LINE.finditer(text), options.skip_rows or 0):
        at = skipped.end()
    return at, line[1] if line else None


def _best_reading(
    text: str, is_whole: bool, file: str, options: CsvOptions, wanted: list[str], partitions: Collection[str]
) -> _Reading | None:
    def reading(sep: str) -> _Reading:
        syntax, rows = _rows(text, is_whole, sep, options)
        return _Reading(syntax, rows, *_table_start(rows, text, options, wanted, partitions))

    seps = [options.sep] if options.sep else [s for s in headers.SEPARATORS if s in text or s == ","]
    readings = [reading(sep) for sep in seps]
    if not readings[0].rows and not is_whole:
        raise DataError(f"{file} has no whole row near its start. Look for a quote that is never closed.")
    if not readings[0].rows:
        return None
    tables = [one for one in readings if one.rows and len(one.table[0].cells) > 1]
    if len(tables) > 1:
        tables.sort(key=lambda one: one.rank, reverse=True)
        if tables[0].rank == tables[1].rank:
            one, other = (table.syntax.sep for table in tables[:2])
            raise ConfigurationError(
                f"{file} may be separated by {one!r} or by {other!r}. Pass options={{'sep': {one!r}}} or "
                f"{{'sep': {other!r}}}."
            )
    if tables or options.sep:
        return _checked((tables or readings)[0], text, file)
    # One column. Its numbers may have decimal commas.
    lines = [text[row.start : row.end] for row in readings[0].rows[1:] if len(row.cells) != 1]
    return _checked(reading(";") if lines and all(map(headers.is_value, lines)) else readings[0], text, file)


def _rows(text: str, is_whole: bool, sep: str, options: CsvOptions) -> tuple[Syntax, list[Record]]:
    def rows_of(syntax: Syntax) -> list[Record]:
        rows = islice(syntax.records(text, is_whole=is_whole), _SAMPLE_ROWS)
        return [row for row in rows if row.end > row.start]

    escape = "" if options.escape in (None, options.quote) else options.escape or ""
    syntax = Syntax(
        sep, options.quote, escape, options.comment, options.multiline, options.trim_left is not False
    )
    rows = rows_of(syntax)
    if options.escape is None and f"\\{options.quote}" in text and not all(row.cells for row in rows):
        escaped = replace(syntax, escape="\\")  # as Spark writes
        if all(row.cells for row in rows_of(escaped)):
            return escaped, rows_of(escaped)
    return syntax, rows


def _table_start(
    rows: list[Record], text: str, options: CsvOptions, wanted: list[str], partitions: Collection[str]
) -> tuple[int, bool]:
    if not rows or options.skip_rows is not None or options.header is False:
        return 0, True
    if options.declared is None or options.by_position:
        return headers.header_index(rows, text)
    named = (i for i, row in enumerate(rows[: headers.MOST_TITLE_ROWS]) if _agree(row, wanted, partitions))
    return next(named, 0), True


def _checked(reading: _Reading, text: str, file: str) -> _Reading:
    first, row = (text[row.start : row.end] for row in (reading.rows[0], reading.table[0]))
    if not reading.is_certain:
        raise ConfigurationError(
            f"The header of {file} may be {excerpt(first)} or {excerpt(row)}. Pass options={{'skipRows': n}} "
            "with the number of lines above it, which may be 0."
        )
    if not reading.table[0].cells:
        raise DataError(
            f"The first row of {file} has a quote that does not enclose a value: {excerpt(row)}. Repair it, "
            "or pass the option quote, escape or skipRows."
        )
    if len(reading.table[0].cells) > MAX_COLUMNS:
        raise DataError(
            f"{file} has more than {MAX_COLUMNS:,} columns. Store a vector as a list, in Parquet."
        )
    return reading


def _with_padding(reading: _Reading, text: str, options: CsvOptions) -> Syntax:
    """Spaces around a separator are padding if the first row has them throughout, or all the others do."""
    syntax, quote = reading.syntax, re.escape(reading.syntax.quote)
    lines = [text[row.start : row.end].rstrip("\r\n") for row in reading.table[:20]]
    rows = [(re.sub(f"{quote}[^{quote}]*{quote}", "x", x) if quote else x).split(syntax.sep) for x in lines]

    def is_padded(cells_of: slice, has_space: Callable[[str, str], bool]) -> bool:
        head = [has_space(cell, " ") for cell in rows[0][cells_of] if cell]
        body = [has_space(cell, " ") for row in rows[1:] for cell in row[cells_of] if cell]
        return all(head) if head and all(head) else bool(head) and len(body) > 1 and all(body)

    left = is_padded(slice(1, None), str.startswith) if options.trim_left is None else options.trim_left
    right = is_padded(slice(-1), str.endswith) if options.trim_right is None else options.trim_right
    return replace(syntax, trim_left=left, trim_right=right)


def _agree(row: Record, wanted: list[str], partitions: Collection[str]) -> bool:
    if len(row.cells) > len(wanted) + len(partitions):
        return False
    found = (name.lower() for name in _names([cell.strip() for cell in row.cells]))
    return sorted(name for name in found if name not in partitions) == sorted(map(str.lower, wanted))


def _has_header(
    reading: _Reading,
    text: str,
    file: str,
    options: CsvOptions,
    wanted: list[str],
    partitions: Collection[str],
) -> bool:
    first = reading.table[0]
    if options.header is False or (options.by_position and options.declared is not None):
        return options.header is not False
    if options.declared is None:
        if options.header is None and (headers.is_data(reading.table) or headers.recurs_below(reading.table)):
            raise ConfigurationError(
                f"{file} seems to have no header: it starts with {excerpt(text[first.start : first.end])}. "
                "Name its columns in source_schema, or pass options={'header': True} if these are names."
            )
        return True
    if _agree(first, wanted, partitions):
        return True
    if options.header or _is_named(reading.table, wanted) or headers.has_names(reading.table):
        raise DataError(
            f"source_schema has the columns {wanted}, and {file} has {first.cells[:50]}. Make them "
            "agree, or pass options={'enforceSchema': True} to go by position, or {'header': False}."
        )
    return False


def _is_named(table: list[Record], wanted: list[str]) -> bool:
    """Whether the first row has a wanted name, give or take marks. Among data, only in the name's place."""
    cells, names = ([re.sub(r"[\W_]", "", one.lower()) for one in row] for row in (table[0].cells, wanted))
    if headers.is_data(table):
        return any(name and name == cell for name, cell in zip(names, cells, strict=False))
    return any(set(cells) & set(names))


def _names(header: Collection[str]) -> tuple[str, ...]:
    """As Spark names them: by position where a name is missing or repeated."""
    counts = Counter(map(str.lower, header))
    return tuple(
        f"_c{index}" if not name else f"{name}{index}" if counts[name.lower()] > 1 else name
        for index, name in enumerate(header)
    )
