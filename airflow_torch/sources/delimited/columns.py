"""Gives each column its type, and each file its spelling of it. Where two readings remain, it stops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat

import pyarrow as pa

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited.cells import Seen
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.spellings import COMMA, DAY_FIRST, POINT, Spelling, candidates
from airflow_torch.sources.delimited.survey import Surveyed, is_trailing, stored_names

_FAMILIES = ("time", "number", "boolean")
_CURES = {
    "number": (
        "whether its comma or point marks decimals or thousands",
        "Pass options={'decimal': '.'} or {'decimal': ','} to name the decimal mark.",
    ),
    "time": (
        "whether the day or the month comes first",
        "Pass options={'dateFormat': 'dd/MM/yyyy'} or {'dateFormat': 'MM/dd/yyyy'}, with the file's marks.",
    ),
}


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType
    places: list[int | None]  # in each file
    spellings: list[Spelling | None]  # in each file; None for text, and where it holds no value


@dataclass(frozen=True)
class _Part:
    """A column in one file."""

    file: Surveyed
    name: str
    seen: Seen
    fits: tuple[Spelling, ...]
    scopes: tuple[int, int]  # where to look for its convention: its file, then the files written like it


def choose_columns(files: Sequence[Surveyed], options: CsvOptions) -> list[Column]:
    places = [stored_names(file.piece, file.dialect) for file in files]
    alike: dict[object, int] = {}
    scopes = [
        (at, alike.setdefault((f.dialect.syntax.sep, f.dialect.header), ~at)) for at, f in enumerate(files)
    ]
    columns = []
    evidence: defaultdict[object, set[str]] = defaultdict(set)
    for name, declared in _wanted(files, places, options):
        at = [found.get(name.lower()) for found in places]
        seen = [
            Seen() if place is None else file.columns[place] for file, place in zip(files, at, strict=True)
        ]
        parts = list(
            map(_Part, files, repeat(name), seen, _fits(files, seen, name, declared, options), scopes)
        )
        for part in parts:
            if len(conventions := {one.convention for one in part.fits}) == 1 and "" not in conventions:
                for scope in part.scopes:
                    evidence[scope, part.fits[0].family] |= conventions
        columns.append((name, declared, at, parts))
    return [_column(*column, evidence) for column in columns]


def _wanted(
    files: Sequence[Surveyed], places: list[dict[str, int]], options: CsvOptions
) -> Iterator[tuple[str, pa.DataType | None]]:
    if options.declared is not None:
        yield from ((name, kind) for name, kind in options.declared if name.lower() in places[0])
        return
    names: dict[str, str] = {}
    for file, found in zip(files, places, strict=True):
        for key, at in found.items():
            seen = file.columns[at]
            if not (seen.fits is None and seen.missing <= {""} and is_trailing(file.dialect, at)):
                names.setdefault(key, file.dialect.names[at])
    yield from ((name, None) for name in names.values())


def _fits(
    files: Sequence[Surveyed], seen: list[Seen], name: str, declared: pa.DataType | None, options: CsvOptions
) -> list[tuple[Spelling, ...]]:
    """For each file, the spellings of the one family that fits every file, if there is one."""
    keys = [(file.dialect.syntax.sep, one.fits) for file, one in zip(files, seen, strict=True)]
    for family in _FAMILIES:
        fitting = {key: _fitting(options, declared, family, *key) for key in set(keys)}
        if all(found or fits is None for (_, fits), found in fitting.items()):
            return [fitting[key] for key in keys]
    if declared is not None and candidates(options, declared, ","):
        file, one = next((f, one) for f, one in zip(files, seen, strict=True) if one.fits == frozenset())
        raise DataError(
            f"The column {name!r} of {file.piece.file} spells its values in two ways, as "
            f"{one.witness!r} shows. Name the right one with the option decimal or dateFormat."
        )
    return [()] * len(files)


@lru_cache(1024)
def _fitting(
    options: CsvOptions, declared: pa.DataType | None, family: str, sep: str, fits: frozenset[str] | None
) -> tuple[Spelling, ...]:
    spellings = candidates(options, declared, sep).values()
    return tuple(one for one in spellings if one.family == family and one.name in (fits or ()))


def _column(
    name: str,
    declared: pa.DataType | None,
    places: list[int | None],
    parts: list[_Part],
    evidence: dict[object, set[str]],
) -> Column:
    choices = []
    for part in parts:
        convention = _convention(part, evidence) if part.fits else ""
        choices.append([one for one in part.fits if one.convention == convention])
    kinds = [[one.type for one in choice] for choice in choices if choice]
    common = (kind for kind in (kinds[0] if kinds else ()) if all(kind in others for others in kinds))
    kind = next(common, pa.string()) if declared is None else declared
    spellings = [next((one for one in choice if one.type == kind), None) for choice in choices]
    return Column(name, kind, places, spellings)


def _convention(part: _Part, evidence: dict[object, set[str]]) -> str:
    conventions, family = {one.convention for one in part.fits}, part.fits[0].family
    if "" in conventions or len(conventions) == 1:
        return min(conventions)
    shown = next(filter(None, (evidence.get((scope, family)) for scope in part.scopes)), set())
    usual = _usual(part)
    # Except between semicolons, 1,5 in another column is too weak to turn 1.234 into a thousand.
    is_overruled = usual == POINT and COMMA in shown
    if len(shown) == 1 and not is_overruled:
        return min(shown)
    if usual and not shown:
        return usual
    question, cure = _CURES[family]
    raise ConfigurationError(
        f"The column {part.name!r} of {part.file.piece.file} holds values such as {part.seen.witness!r}, and "
        f"none shows {question}. {cure}"
    )


def _usual(part: _Part) -> str | None:
    """1.234 is a fraction unless semicolons hint at decimal commas, and 01.02.2024 is in February."""
    if part.fits[0].family == "time":
        return DAY_FIRST if all(one.name.startswith(("d.", "M.")) for one in part.fits) else None
    has_points = "." in part.seen.witness
    return POINT if has_points and part.file.dialect.syntax.sep != ";" else None
