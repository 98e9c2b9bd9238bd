"""Detects how a file is written, from a bounded sample of its start."""

import codecs
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import islice

from airflow_torch.datasets.limits import MAX_COLUMNS
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited import headers, records
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.records import LONGEST_ROW, SPACES, LeftOut, Record, Syntax, excerpt
from airflow_torch.sources.delimited.shape import EVIDENCE_ROWS, is_value, regularity
from airflow_torch.sources.text import ENCODING_CURE, count_lines

_SEPARATORS = (",", ";", "\t", "|")
_SAMPLES = {1 << 16: 100, 1 << 20: 3, LONGEST_ROW: 0}  # bytes, and the lines that are enough
_SAMPLE_ROWS = 100  # besides the remarks above them
_REMARKS = re.compile(r'(?:"?#[^\r\n]*[\r\n]+)*')
_SEP_LINE = re.compile(r'"?sep=([^\r\n])"?[,;\t|]*(?:\r\n|\r|\n|\Z)', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    names: tuple[str, ...]
    header: tuple[str, ...]  # as written; empty where there is none
    above: tuple[LeftOut, ...]
    footer_rows: int | None  # None until the end of the file has been seen
    start: int  # the character at which the data begins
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
        def is_clean(cell: str) -> bool:
            """A cell that holds a separator may have been cut at the wrong one."""
            return not any(sep in cell for sep in _SEPARATORS) or is_value(cell)

        table = self.table
        cells = [cell for row in table[:EVIDENCE_ROWS] for cell in row.cells[:100]]
        return (
            regularity(table) >= 0.5,
            all(map(is_clean, table[0].cells)),
            self.is_certain,
            regularity(table[:2]),
            -self.first,
            regularity(table),
            sum(map(is_clean, cells)) / len(cells),
        )


def detect(
    read: Callable[[int], bytes], file: str, options: CsvOptions, partitions: Collection[str] = ()
) -> Dialect | None:
    """None for a file without rows. `read(n)` gives the next n bytes; `partitions` are in lower case."""
    text, is_whole = _sample(read, file, options)
    at, sep = _after_preamble(text, options)
    body = text[at:]
    wanted = [name for name, _ in options.declared or () if name.lower() not in partitions]
    given = replace(options, sep=sep) if sep and not options.sep else options
    if (reading := _best_reading(body, is_whole, file, given, wanted, partitions)) is None:
        return None
    table, first = reading.table, reading.table[0]
    has_header = _has_header(reading, body, file, options, wanted, partitions)
    heads = table[: options.header_rows or 1] if has_header else []
    is_open = options.header_rows is None and options.skip_rows is None and options.declared is None
    if has_header and is_open and (rival := headers.rival_header(table)):
        lines = count_lines(text[: at + rival.start])
        raise ConfigurationError(
            f"Line {lines + 1} of {file} may be units, the header or data: "
            f"{excerpt(body[rival.start : rival.end])}. Pass options={{'headerRows': {table.index(rival) + 1}}} "
            f"if it is units, {{'skipRows': {lines}}} if it is the header, or {{'headerRows': 1}} if it is data."
        )
    start = at + (heads[-1].end if heads else first.start)
    header = tuple(cell.strip() for cell in first.cells) if has_header else ()
    if options.declared is not None and (options.by_position or not has_header):
        names = tuple(wanted)
    else:
        names = _names(header or ("",) * len(first.cells))
    titles = (
        one for one in records.LINE.finditer(text, 0, at + first.start) if one[1].strip(',;|\t "\ufeff')
    )
    above = [("title", Record(*line.span(), [])) for line in titles]
    above += [("units", Record(at + row.start, at + row.end, [])) for row in heads[1:]]
    has_breaks = options.quote != '"' or '"' in body
    has_breaks = has_breaks and any(count_lines(body[row.start : row.end]) > 1 for row in table[1:])
    keeps_line_feeds = options.encoding.startswith(("utf-8", "ascii", "cp125", "iso8859")) and "\n" in text
    return Dialect(
        _with_padding(reading, body, options),
        names,
        header,
        above=tuple(records.left_out(above, text)),
        footer_rows=options.skip_footer if len(names) > 1 else options.skip_footer or 0,
        start=start,
        lines_before=count_lines(text[:start]),
        can_cut=keeps_line_feeds and not has_breaks,
    )


def _sample(read: Callable[[int], bytes], file: str, options: CsvOptions) -> tuple[str, bool]:
    head = b""
    for size, enough in _SAMPLES.items():
        head += read(size - len(head))
        is_whole, lines = len(head) < size, max(head.count(b"\n"), head.count(b"\r")) - head.count(b"\n#")
        if is_whole or lines >= enough + (options.skip_rows or 0):
            break
    text = codecs.getincrementaldecoder(options.encoding)().decode(head, is_whole)
    if (odd := re.match(r"[^\r\n]{0,4096}?([\0-\x08])", text)) and odd[1] not in (options.sep or ""):
        cause = f"a NUL: {head[:40]!r}. {ENCODING_CURE}" if odd[1] == "\0" else f"{odd[1]!r}."
        raise DataError(f"Line 1 of {file} holds {cause} If it separates cells, pass it as the option sep.")
    if not is_whole and not records.whole_lines(text):
        raise too_long(file, text)
    return text if is_whole else text[: records.whole_lines(text)], is_whole


def too_long(file: str, row: str) -> DataError:
    return DataError(
        f"A row may have {LONGEST_ROW:,} characters, and {file} has a longer one: {excerpt(row[:400])} "
        "Look for a quote that is never closed, or store such values as Parquet."
    )


def _after_preamble(text: str, options: CsvOptions) -> tuple[int, str | None]:
    """Where the rows begin, and the separator that a `sep=` line names."""
    mark = int(text.startswith("\ufeff"))
    line = _SEP_LINE.match(text, mark)
    at = line.end() if line else mark
    for skipped in islice(records.LINE.finditer(text), options.skip_rows or 0):
        at = skipped.end()
    return at, line[1] if line else None


def _best_reading(
    text: str, is_whole: bool, file: str, options: CsvOptions, wanted: list[str], partitions: Collection[str]
) -> _Reading | None:
    def reading(sep: str) -> _Reading:
        syntax, rows = _rows(text, is_whole, sep, options)
        return _Reading(syntax, rows, *_table_start(rows, text, options, wanted, partitions))

    seps = [options.sep] if options.sep else [s for s in _SEPARATORS if s in text or s == ","]
    readings = [reading(sep) for sep in seps]
    if not readings[0].rows and not is_whole:
        raise DataError(f"{file} has no whole row near its start. Look for a quote that is never closed.")
    if not readings[0].rows:
        return None
    tables = [one for one in readings if one.rows and len(one.table[0].cells) > 1]
    if len(tables) > 1:
        tables.sort(key=lambda one: one.rank, reverse=True)
        if tables[0].rank == tables[1].rank:
            raise _two_separators(file, tables[0].syntax.sep, tables[1].syntax.sep)
    if tables or options.sep:
        return _checked((tables or readings)[0], text, file)
    if " " in text and len(wanted) != 1 and _is_spaced(spaced := reading(SPACES), text):
        if not headers.is_data(spaced.table) and "  " not in text:
            raise _two_separators(file, SPACES, ",")  # a comma leaves it one column
        return _checked(spaced, text, file)
    # One column. Its numbers may have decimal commas.
    lines = [text[row.start : row.end] for row in readings[0].rows[1:] if len(row.cells) != 1]
    return _checked(reading(";") if lines and all(map(is_value, lines)) else readings[0], text, file)


def _two_separators(file: str, one: str, other: str) -> ConfigurationError:
    return ConfigurationError(
        f"{file} may be separated by {one!r} or by {other!r}. Pass options={{'sep': {one!r}}} or "
        f"{{'sep': {other!r}}}."
    )


def _is_spaced(reading: _Reading, text: str) -> bool:
    """Whether spaces cut the lines into columns of values. 1 234 and 31 Jan 2024 are one value."""
    table, rows = reading.table, reading.table[1:]
    cells = [cell for row in rows for cell in row.cells]
    is_table = reading.is_certain and len(table[0].cells) > 1 and regularity(table) > 0.9
    is_cut = not all(is_value(text[row.start : row.end]) for row in rows)
    return is_table and is_cut and 2 * sum(map(is_value, cells)) > len(cells)


def _rows(text: str, is_whole: bool, sep: str, options: CsvOptions) -> tuple[Syntax, list[Record]]:
    def rows_of(syntax: Syntax) -> list[Record]:
        rows = islice(syntax.records(text, is_whole=is_whole), _SAMPLE_ROWS + remarks)
        return [row for row in rows if row.end > row.start]

    remarks = count_lines(found[0]) if (found := _REMARKS.match(text)) else 0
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
    named = (i for i, row in enumerate(rows) if _agree(row, wanted, partitions))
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
    lines = [text[row.start : row.end].rstrip("\r\n") for row in reading.table[:EVIDENCE_ROWS]]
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
