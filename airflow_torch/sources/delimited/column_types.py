"""Chooses each column's type, and its format in each file. Where two readings remain, it fails."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.scan import CsvScan
from airflow_torch.sources.delimited.value_formats import (
    COMMA,
    DAY_FIRST,
    POINT,
    ColumnStats,
    ValueFormat,
    candidate_formats,
)

_Evidence = dict[object, set[str]]  # the conventions that a scope shows, in a family

_FAMILIES = ("time", "number", "boolean")
_ADVICE = {
    "number": "whether its comma or point marks decimals. Pass options={'decimal': '.'} or {'decimal': ','}.",
    "time": "whether the day or the month comes first. Pass options={'dateFormat': 'dd/MM/yyyy'} or "
    "{'dateFormat': 'MM/dd/yyyy'}, with the file's marks.",
}


class FileColumn(NamedTuple):
    """A column in one file."""

    file: CsvScan
    position: int | None
    stats: ColumnStats
    fits: tuple[ValueFormat, ...]
    scopes: tuple[int, int]  # where to look for its convention: its file, then the files written like it


class CsvColumn(NamedTuple):
    name: str
    type: pa.DataType
    in_files: list[FileColumn]
    formats: list[ValueFormat | None]  # in each file; None for text, and where it holds no value


def choose_columns(files: Sequence[CsvScan], options: CsvOptions) -> list[CsvColumn]:
    forms: dict[object, int] = {}  # numbered, since a wide header takes long to hash
    scopes = [
        (n, forms.setdefault((f.dialect.syntax.sep, f.dialect.header), ~n)) for n, f in enumerate(files)
    ]
    columns, evidence = {}, defaultdict[object, set[str]](set)
    for name in _column_names(files, options):
        at = [file.positions.get(name.lower()) for file in files]
        stats = [ColumnStats() if i is None else file.columns[i] for file, i in zip(files, at, strict=True)]
        fits = _fitting_formats(files, stats, name, options)
        columns[name] = list(map(FileColumn, files, at, stats, fits, scopes))
        for column in columns[name]:
            if len(conventions := {one.convention for one in column.fits}) == 1 and "" not in conventions:
                for scope in column.scopes:
                    evidence[scope, column.fits[0].family] |= conventions
    return [_choose_type(name, options.declared_type(name), one, evidence) for name, one in columns.items()]


def _column_names(files: Sequence[CsvScan], options: CsvOptions) -> list[str]:
    if options.declared is not None:
        return [one.name for key, one in options.declared.items() if key in files[0].positions]
    names: dict[str, str] = {}
    for file in files:
        for key, at in file.positions.items():
            is_empty = file.columns[at].fits is None and file.columns[at].missing <= {""}
            if not (is_empty and file.is_trailing(at)):
                names.setdefault(key, file.dialect.names[at])
    return list(names.values())


def _fitting_formats(
    files: Sequence[CsvScan], stats: list[ColumnStats], name: str, options: CsvOptions
) -> list[tuple[ValueFormat, ...]]:
    """For each file, the formats of the one family that fits every file, if there is one."""
    declared = options.declared_type(name)
    keys = [(file.dialect.syntax.sep, one.fits) for file, one in zip(files, stats, strict=True)]
    formats = {key: candidate_formats(options, declared, key[0]).values() for key in set(keys)}
    for family in _FAMILIES:
        fitting = {
            key: tuple(one for one in some if one.family == family and one.name in (key[1] or ()))
            for key, some in formats.items()
        }
        if all(found or fits is None for (_, fits), found in fitting.items()):
            return [fitting[key] for key in keys]
    if declared is not None and candidate_formats(options, declared, ","):
        file, one = next((f, one) for f, one in zip(files, stats, strict=True) if one.fits == frozenset())
        raise DataError(
            f"The column {name!r} of {file.piece.file} writes its values in two ways, as "
            f"{one.example!r} shows. Name the right one with the option decimal or dateFormat."
        )
    return [()] * len(files)


def _choose_type(
    name: str, declared: pa.DataType | None, in_files: list[FileColumn], evidence: _Evidence
) -> CsvColumn:
    conventions = ((one, _choose_convention(name, one, evidence) if one.fits else "") for one in in_files)
    choices = [[fmt for fmt in one.fits if fmt.convention == chosen] for one, chosen in conventions]
    kinds = [[one.type for one in choice] for choice in choices if choice]
    common = (kind for kind in (kinds[0] if kinds else ()) if all(kind in others for others in kinds))
    kind = next(common, pa.string()) if declared is None else declared
    formats = [next((one for one in choice if one.type == kind), None) for choice in choices]
    return CsvColumn(name, kind, in_files, formats)


def _choose_convention(name: str, column: FileColumn, evidence: _Evidence) -> str:
    conventions, family = {one.convention for one in column.fits}, column.fits[0].family
    if "" in conventions or len(conventions) == 1:
        return min(conventions)
    shown = next(filter(None, (evidence.get((scope, family)) for scope in column.scopes)), set())
    # 01.02.2024 is in February, and 1.234 is a fraction unless semicolons hint at decimal commas.
    if family == "time":
        usual = DAY_FIRST if all(one.name.startswith(("d.", "M.")) for one in column.fits) else None
    else:
        usual = POINT if "." in column.stats.example and column.file.dialect.syntax.sep != ";" else None
    # Except between semicolons, 1,5 in another column is too weak to turn 1.234 into a thousand.
    if len(shown) == 1 and not (usual == POINT and COMMA in shown):
        return min(shown)
    if usual and not shown:
        return usual
    raise ConfigurationError(
        f"The column {name!r} of {column.file.piece.file} holds values such as {column.stats.example!r}, and "
        f"none shows {_ADVICE[family]}"
    )
