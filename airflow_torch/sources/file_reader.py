"""What the reader of a file format is given, what it returns, and what it reports. It needs no Spark."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import suggest
from airflow_torch.sources.pieces import Piece
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_DESCRIBED_FILES = 10
_MOST_NOTES = 20

ReadPiece = Callable[[Piece], Iterator[list[pa.Array]]]  # a piece's columns, some rows at a time


@dataclass
class ReadReport:
    """What was detected and what was left out. Readers fill it in."""

    details: dict[str, Any] = field(default_factory=dict)  # for the manifest
    bad_rows: list[dict[str, Any]] = field(default_factory=list)
    # How each file's text is read, where the other files have a say in that.
    readings: dict[Location, str] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)  # that each format gives, if a first pass tells

    def note(self, text: str) -> None:
        """For the log and the tab."""
        log.warning("%s", text)
        if len(notes := self.details.setdefault("notes", [])) < _MOST_NOTES:
            notes.append(text)

    def record_layouts(self, files: Sequence[Piece], describe: Callable[[Piece], str]) -> None:
        for piece in files[:_DESCRIBED_FILES]:
            layout = self.details.setdefault("layouts", {})[str(piece.file)] = describe(piece)
            log.info("%s is %s.", piece.file, layout)


class ReadRequest(NamedTuple):
    files: list[Piece]
    options: Mapping[str, str]  # names in lower case
    report: ReadReport
    schema: pa.Schema | None = None  # source_schema
    max_bad_rows: int = 0
    time_zone: str = "UTC"  # for times that name none
    map_tasks: Callable[..., Iterable[Any]] = map  # runs a first pass over the files, in parallel


class FileReader(NamedTuple):
    schema: pa.Schema
    read: ReadPiece  # it is pickled, and called in Spark's tasks
    piece_counts: Mapping[Location, int]  # how many pieces each file is read in; one that is absent is not
    has_partitions: bool = True  # whether name=value folders add columns


def check_option_names(format_name: str, options: Mapping[str, str], known: Collection[str]) -> None:
    for name in sorted(options.keys() - {name.lower() for name in known}):
        raise ConfigurationError(f"{format_name} has no option {name!r}. {suggest(name, known)}")
