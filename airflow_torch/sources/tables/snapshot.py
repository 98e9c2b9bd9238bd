"""One version of a table, as plain data that needs the table's library no more."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

from airflow_torch.datasets.manifest import schema_as_text
from airflow_torch.datasets.schema_alignment import ColumnMapping
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.file_reader import check_option_names
from airflow_torch.sources.partitions import common_folder
from airflow_torch.sources.pieces import Piece
from airflow_torch.storage.credentials import uri_names_host
from airflow_torch.storage.hashing import checksum, digest
from airflow_torch.storage.location import ListedFile, Location, protocol_of

USE_SPARK_CATALOG = (
    "Read it through Spark's catalog, with that format's Spark package, as RepartitionOperator(table=...)."
)


@dataclass(frozen=True, eq=False)
class Snapshot:
    described: dict[str, Any]  # for the manifest and the log
    table_version: dict[str, str]  # the options with which it is opened again
    schema: pa.Schema = field(repr=False)
    stored: dict[str, ColumnMapping] = field(repr=False)  # empty where files have the columns' own names
    partitions: list[str]  # the columns that have one value in each file
    files: list[Piece] = field(repr=False)

    @property
    def entries(self) -> list[ListedFile]:
        return [ListedFile(piece.file, piece.size, "") for piece in self.files]  # they never change

    @property
    def folder(self) -> Location | None:
        """The folder that all its files lie under, if it has any."""
        return common_folder(self.files[0].file.parent, self.entries) if self.files else None

    @property
    def fingerprint(self) -> str:
        files = [[piece.file.uri, piece.size, checksum(piece.deleted)] for piece in self.files]
        return digest([self.described, schema_as_text(self.schema), self.stored, files])


def locate_table_file(table: Location, uri: str) -> Location:
    """A table's log may name any place, and gets neither this host's disk nor another server that way."""
    file = Location.parse(uri, table.options)
    is_same_server = not uri_names_host(file.uri) or urlsplit(file.uri).netloc == urlsplit(table.uri).netloc
    if protocol_of(file.uri) != protocol_of(table.uri) or not is_same_server:
        raise DataError(f"The table at {table} has a file on another store, {file}. {USE_SPARK_CATALOG}")
    return file


def check_options(options: Mapping[str, str], known: Collection[str], kind: str) -> None:
    """Each option of a table chooses a snapshot. The names of `options` are in lower case."""
    check_option_names(kind, options, known)
    if len(options) > 1:
        raise ConfigurationError(f"The options {' and '.join(options)} each choose a snapshot. Pass one.")


def parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigurationError(
            f"timestampAsOf must be like '2026-01-31' or '2026-01-31 08:00:00+01:00', not {text!r}."
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


@contextmanager
def requires_extra(extra: str, table: object) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(
            f"{table} is a table of {extra.title()}, and {error}. Install airflow-torch[{extra}]."
        ) from None
