"""Reads CSV in two passes: one checks each row and finds the types, and the other converts."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_torch.errors import DataError
from airflow_torch.sources.delimited.column_types import CsvColumn, choose_columns
from airflow_torch.sources.delimited.dialect import Dialect
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.parser import CsvBlockParser, CutInQuotesError
from airflow_torch.sources.delimited.scan import CsvScan, scan_files
from airflow_torch.sources.delimited.value_formats import ValueFormat, mark_missing, missing_markers
from airflow_torch.sources.file_reader import FileReader, ReadReport, ReadRequest
from airflow_torch.sources.pieces import Piece
from airflow_torch.storage.hashing import digest

log = logging.getLogger(__name__)

_MOST_SHOWN = 20  # of dialects, and of each kind of note
_MOST_COLUMNS_LOGGED = 100


_PositionAndFormat = tuple[int | None, ValueFormat | None]  # of a column, in one file


class _FileLayout(NamedTuple):
    dialect: Dialect
    columns: tuple[_PositionAndFormat, ...]
    bad_rows: int


def open_csv_reader(request: ReadRequest) -> FileReader:
    options = CsvOptions(request)
    if not (files := scan_files(request, options)):
        raise DataError(f"The source is empty: {request.files[0].file} has no rows. Check what fills it.")
    columns = choose_columns(files, options)
    _fill_report(request.report, files, columns, options)
    # The layouts travel to the executors, so files that are written alike share one.
    layouts, shared = {}, dict[_FileLayout, _FileLayout]()
    for index, file in enumerate(files):
        chosen = tuple((column.in_files[index].position, column.formats[index]) for column in columns)
        layout = _FileLayout(file.dialect, chosen, len(file.bad_rows))
        layouts[file.piece.file.uri] = shared.setdefault(layout, layout)
        formats = [(one.name, one.convention) for _, one in chosen if one]
        request.report.readings[file.piece.file] = digest(formats)
    schema = pa.schema([(column.name, column.type) for column in columns])
    counts = {one.file: 0 for one in request.files} | {one.piece.file: one.piece_count for one in files}
    return FileReader(schema, partial(_read_piece, layouts, schema.types, options), counts)


def _read_piece(
    layouts: dict[str, _FileLayout], types: list[pa.DataType], options: CsvOptions, piece: Piece
) -> Iterator[list[pa.Array]]:
    def convert(texts: list[pa.Array], chosen: _PositionAndFormat, kind: pa.DataType) -> pa.Array:
        position, fmt = chosen
        if position is None:
            return pa.nulls(len(texts[0]), kind)
        if kind in (pa.string(), pa.binary()):
            return mark_missing(texts[position], options, is_text=True).cast(kind)
        values, is_checked = mark_missing(texts[position], options), not options.is_permissive
        typed = fmt.read(values, is_checked=is_checked) if fmt else pa.nulls(len(values), kind)
        if typed.null_count > values.null_count and is_checked:
            raise piece.changed_error()
        return typed

    layout = layouts[piece.file.uri]
    try:
        with piece.open() as stream:
            for texts in (parser := CsvBlockParser(piece, stream, layout.dialect, options)):
                if len(parser.bad_rows) > layout.bad_rows:
                    raise piece.changed_error()
                if texts:
                    yield list(map(partial(convert, texts), layout.columns, types))
    except CutInQuotesError:
        raise piece.changed_error() from None


def _fill_report(
    report: ReadReport, files: Sequence[CsvScan], columns: Sequence[CsvColumn], options: CsvOptions
) -> None:
    dialects: dict[str, dict[str, Any]] = {}
    left_out = Counter[str]()
    for file in files:
        syntax, name = file.dialect.syntax, str(file.piece.file)
        report.bad_rows += [{"file": name, **row._asdict()} for row in file.bad_rows]
        form = {
            "sep": syntax.sep,
            "escape": syntax.escape or syntax.quote,
            "header": bool(file.dialect.header),
            "encoding": options.encoding,
            "padded": syntax.trim_left or syntax.trim_right,
        }
        dialects.setdefault(repr(form), {"files": 0, "first_file": name, **form})["files"] += 1
        for rows in file.left_out:
            left_out[rows.reason] += rows.rows
    left_out += Counter(bad=len(report.bad_rows))
    report.details.setdefault("left_out", {}).update(left_out)
    shown = list(dialects.values())[:_MOST_SHOWN]
    described = {column.name: _describe(column, options) for column in columns}
    places = (rows.describe(str(file.piece.file)) for file in files for rows in file.left_out)
    notes = [*islice(places, _MOST_SHOWN), *islice(_numbers_kept_as_text(columns), _MOST_SHOWN)]
    report.rows["csv"] = sum(file.rows for file in files)
    report.details |= {
        "csv": {"dialects": shown, "columns": described, "rows": report.rows["csv"]},
        "bad_rows": len(report.bad_rows),
        "notes": notes,
    }
    for dialect in shown:
        log.info("CSV dialect: %s", dialect)
    for name, column in islice(described.items(), _MOST_COLUMNS_LOGGED):
        log.info("CSV column %r: %s", name, column)
    if left_out:
        log.warning("Rows left out: %s.", ", ".join(f"{count:,} {why}" for why, count in left_out.items()))
    for note in notes:
        log.warning("%s", note)


def _numbers_kept_as_text(columns: Sequence[CsvColumn]) -> Iterator[str]:
    for column in (column for column in columns if column.type == pa.string()):
        odd = next((one for one in column.in_files if one.stats.fits == frozenset()), None)
        if odd and sum(one.stats.surplus for one in column.in_files) > 0:
            yield (
                f"The column {column.name!r} looks like numbers, and is text because of "
                f"{odd.stats.example!r} in {odd.file.piece.file}. If that means no value, pass it as the "
                "option nullValue."
            )


def _describe(column: CsvColumn, options: CsvOptions) -> dict[str, Any]:
    nulls = missing_markers(options.null_value, is_text=column.type in (pa.string(), pa.binary()))
    missing = {marker for one in column.in_files for marker in one.stats.missing} & nulls
    names = {one.name for one in column.formats if one and (one.convention or one.family == "time")}
    described = {"type": str(column.type), "spellings": sorted(names), "missing": sorted(missing)}
    return {key: value for key, value in described.items() if value}
