"""Lists and deletes directory entries one at a time, following no link. Times are by the store's clock."""

import stat
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.storage.stores.base import DRAFT_NAME, FileInfo, base_name

_TIME_KEYS = ("LastModified", "last_modified", "modification_time", "mtime", "created")


class DirEntry(NamedTuple):
    location: Location
    kind: Literal["file", "folder", "link"]
    size: int
    modified: float  # by the store's clock; 0 for a remote folder

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def is_draft(self) -> bool:
        return self.kind == "file" and bool(DRAFT_NAME.fullmatch(self.name))


def list_entries(folder: Location) -> list[DirEntry]:
    """All that lies directly in a folder, by name. A missing folder is empty."""
    found = []
    if folder.is_local:
        with suppress(FileNotFoundError, NotADirectoryError):
            for child in Path(folder.uri).iterdir():
                with suppress(FileNotFoundError):
                    found.append(_local_entry(folder / child.name))
    else:
        infos = folder.call_store(lambda store: store.list_folder(store.path))
        found = [_remote_entry(folder / base_name(info), info) for info in infos]
    return sorted(found, key=lambda entry: entry.name)


def subfolders(folder: Location) -> list[Location]:
    return [entry.location for entry in list_entries(folder) if entry.kind == "folder"]


def walk(folder: Location) -> Iterator[DirEntry]:
    """All that lies below a folder. Each folder comes before what is in it."""
    waiting = [folder]
    while waiting:
        for entry in list_entries(waiting.pop()):
            yield entry
            if entry.kind == "folder":
                waiting.append(entry.location)


def modified_time(file: Location) -> float:
    if file.is_local:
        return _local_entry(file).modified
    return _remote_entry(file, file.call_store(lambda store: store.info(store.path))).modified


def store_time(folder: Location) -> float:
    """The present, by the clock that dates this folder's files."""
    probe = folder.write_probe()
    try:
        return modified_time(probe)
    finally:
        probe.remove()


def remove_file(file: Location) -> None:
    """Of a link, only the link goes."""
    if file.is_local:
        Path(file.uri).unlink(missing_ok=True)
    else:
        file.remove()


def remove_if_empty(folder: Location) -> None:
    """The store decides, in one step, so a file that has just arrived is safe."""
    with suppress(OSError), stop_retrying_when(lambda: True):
        if folder.is_local:
            Path(folder.uri).rmdir()
        else:
            folder.call_store(lambda store: store.remove_if_empty(store.path))


def _local_entry(location: Location) -> DirEntry:
    status = Path(location.uri).lstat()
    if stat.S_ISDIR(status.st_mode):
        return DirEntry(location, "folder", 0, status.st_mtime)
    return DirEntry(
        location, "link" if stat.S_ISLNK(status.st_mode) else "file", status.st_size, status.st_mtime
    )


def _remote_entry(location: Location, info: FileInfo) -> DirEntry:
    is_link = info["type"] == "link" or info.get("islink")
    if info["type"] == "directory" and not is_link:
        return DirEntry(location, "folder", 0, 0)
    time = next((info[key] for key in _TIME_KEYS if info.get(key) is not None), None)
    if isinstance(time, datetime):
        time = time.timestamp()
    if not isinstance(time, int | float):
        raise ConfigurationError(f"The store does not tell when {location} was written, so it has no age.")
    # HDFS counts milliseconds.
    return DirEntry(
        location, "link" if is_link else "file", info["size"], time / 1000 if time > 1e11 else time
    )
