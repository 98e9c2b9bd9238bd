"""Finds the table that a path lies in. Its folder also holds deleted rows and unfinished writes."""

import logging
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.formats import BINARY, BY_EXTENSION, IMAGES, TEXT, extension
from airflow_torch.sources.partitions import NULL, matches_glob
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.tables.snapshot import USE_SPARK_CATALOG, Snapshot, requires_extra
from airflow_torch.storage.credentials import HTTP_PROTOCOLS
from airflow_torch.storage.location import ListedFile, Location, protocol_of
from airflow_torch.storage.stores.base import has_wildcard

log = logging.getLogger(__name__)

DELTA, ICEBERG, HUDI, SINK = "delta", "iceberg", "hudi", "sink"
LOGS = {"_delta_log": DELTA, "metadata": ICEBERG, ".hoodie": HUDI, "_spark_metadata": SINK}

_METADATA_FILE = re.compile(r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")
_PROBED_FOLDERS = 32


class TableRoot(NamedTuple):
    kind: str
    root: Location

    def __str__(self) -> str:
        return f"the {'streaming sink' if self.kind == SINK else f'{self.kind.title()} table'} {self.root}"


def is_metadata_file(location: Location) -> bool:
    return bool(_METADATA_FILE.fullmatch(location.name))


class TableFinder:
    """Use one for a whole source, so that a folder is probed once, and a table has one snapshot."""

    def __init__(self) -> None:
        self._is_log = cache(_is_log)
        self._snapshots: dict[Location, Snapshot] = {}

    def find(self, location: Location, format_name: str | None) -> TableRoot | None:
        """The table whose log decides which files of `location` count."""
        table, named = self._find_enclosing(location), (format_name or "").lower()
        if named in (DELTA, ICEBERG, HUDI) and named != (table and table.kind):
            otherwise = f"no {named.title()} table" if location.exists() else "not there"
            found = f"part of {table}" if table else otherwise
            raise ConfigurationError(f"format is {format_name!r}, and {location} is {found}. Check both.")
        # A table holds only Parquet, so other files that lie in its folder are not its own.
        is_other = (format_name or BY_EXTENSION.get(extension(location))) in (*TEXT, BINARY, IMAGES)
        return None if table and table.kind != SINK and is_other and not is_metadata_file(location) else table

    def _find_enclosing(self, location: Location) -> TableRoot | None:
        """The nearest table whose folder is this one, or holds all that this path or glob may name."""
        if is_metadata_file(location):
            return TableRoot(ICEBERG, location.parent.parent)
        parts = location.uri.split("/")
        fixed = (
            parts if location.is_folder() else list(takewhile(lambda one: not has_wildcard(one), parts[:-1]))
        )
        ends = range(len(fixed), 1 if location.is_local else 2, -1)
        return self._first_table(Location("/".join(fixed[:end]), location.options) for end in ends)

    def check_no_table_inside(self, location: Location, folder: Location, entries: list[ListedFile]) -> None:
        """A listing shows the logs below a folder. A glob may pass them by, so its folders are probed."""
        paths = [entry.location.relative_to(folder).split("/") for entry in entries]
        found = {tuple(parts[:at]) for parts in paths for at in range(1, len(parts) - 1) if parts[at] in LOGS}
        if location != folder:
            passed = {tuple(parts[:end]) for parts in paths for end in range(1, len(parts))}
            found |= set(sorted(passed, key=lambda parts: (len(parts), parts))[:_PROBED_FOLDERS])
        if table := self._first_table(folder / "/".join(parts) for parts in sorted(found)):
            raise ConfigurationError(
                f"{location} reaches into {table}, whose files include rows that do not count. Name each "
                "table by itself, in a list if there are several."
            )

    def read(self, table: TableRoot, location: Location, options: Mapping[str, str]) -> Snapshot:
        """The snapshot of the table, with only the files that `location` names."""
        whole = location if is_metadata_file(location) else table.root
        if whole not in self._snapshots:
            self._snapshots[whole] = _read_snapshot(table, location, options)
        snapshot = self._snapshots[whole]
        if location != whole:
            snapshot = _narrow_to_glob(snapshot, table, location)
        log.info("Reading this snapshot, with %s files: %s", f"{len(snapshot.files):,}", snapshot.described)
        return snapshot

    def _first_table(self, folders: Iterable[Location]) -> TableRoot | None:
        logs = [
            folder / name
            for folder in folders
            if protocol_of(folder.uri) not in HTTP_PROTOCOLS
            for name in LOGS
        ]
        with ThreadPoolExecutor(1 if all(one.is_local for one in logs) else 16) as pool:
            found = [one for one, is_log in zip(logs, pool.map(self._is_log, logs), strict=True) if is_log]
        return TableRoot(LOGS[found[0].name], found[0].parent) if found else None


def _read_snapshot(table: TableRoot, location: Location, options: Mapping[str, str]) -> Snapshot:
    if table.kind == HUDI:
        raise ConfigurationError(
            f"{location} is part of {table}, which cannot be read as files. {USE_SPARK_CATALOG}"
        )
    with requires_extra(table.kind, table.root):
        reader = import_module(f"{__package__}.{table.kind}")
    if table.kind == DELTA:
        return reader.read_snapshot(table.root, options)
    rest = dict(options)
    pinned = rest.pop("metadata", None)
    return reader.read_snapshot(
        replace(location, uri=pinned) if pinned else _metadata_file(table.root, location), rest
    )


def _narrow_to_glob(snapshot: Snapshot, table: TableRoot, location: Location) -> Snapshot:
    glob = unquote(location.relative_to(table.root)).split("/")
    paths = [_paths(table, snapshot, piece) for piece in snapshot.files]
    for name in (
        part.partition("=")[0] for part in glob if "=" in part and not has_wildcard(part.partition("=")[0])
    ):
        if not all(any(part.startswith(f"{name}=") for path in own for part in path) for own in paths):
            raise ConfigurationError(
                f"Not every file of {table} is partitioned by {name!r}, so {location} would miss rows. Name "
                "the whole table, and filter it in refine."
            )
    files = [
        piece
        for piece, own in zip(snapshot.files, paths, strict=True)
        if any(matches_glob(path, glob) for path in own)
    ]
    if not files:
        raise DataError(
            f"The source is empty: no file that {table} counts lies in {location}. Check the path."
        )
    return replace(snapshot, files=files)


def _paths(table: TableRoot, snapshot: Snapshot, piece: Piece) -> list[list[str]]:
    """Where a file lies, and where its partition says that it would: a table may put it anywhere."""
    values = ((name, piece.partition[name]) for name in snapshot.partitions)
    usual = [*(f"{name}={NULL if value is None else value}" for name, value in values), piece.file.name]
    real = piece.file.uri.partition(f"{table.root.uri.rpartition('://')[2]}/")[2]
    return [unquote(real).split("/"), usual, ["data", *usual]]


def _metadata_file(root: Location, location: Location) -> Location:
    if is_metadata_file(location):
        return location
    with suppress(FileNotFoundError):  # a table without a catalog has this
        version = (root / "metadata/version-hint.text").read_bytes().decode().strip()
        files = (file for file in (root / "metadata").children() if is_metadata_file(file))
        if found := next(
            (one for one in files if one.name.startswith((f"v{version}.", f"{version}."))), None
        ):
            return found
    raise ConfigurationError(
        f"{location} is part of the Iceberg table {root}, and only its catalog knows which files count. Name "
        f"it as iceberg://<connection>/<namespace>.<table>, or by one of the files "
        f"{root}/metadata/*.metadata.json."
    )


def _is_log(folder: Location) -> bool:
    try:
        return folder.is_folder() and (
            LOGS[folder.name] != ICEBERG or any(map(is_metadata_file, folder.children()))
        )
    except PermissionError:  # above the part of a bucket that the task may read
        return False
