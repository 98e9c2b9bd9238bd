"""A folder on the node that stands in for one in the workspace, for scripts that only know paths."""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location
from airflow_torch.storage.stores.base import DRAFT_NAME
from airflow_torch.workspace.layout import (
    CHECKPOINT_PATTERN,
    FIT_PATTERN,
    FROZEN_PREFIX,
    MIRROR_INDEX_NAME,
    PARENT_DIR,
)

_VERSION = 1
_SCAN_SECONDS = 3.0
_LOCAL_SCAN_SECONDS = 0.5
# The training library reads and writes these on the store itself.
_LIBRARY_CHECKPOINT = re.compile(rf"({FIT_PATTERN}/)?({FROZEN_PREFIX})?{CHECKPOINT_PATTERN}/")

_Stamps = dict[str, tuple[int, int]]  # by relative path: the time of the last change, and the size


class MirrorFilter(NamedTuple):
    """Which files a mirror carries in each direction, by their local paths."""

    uploads: Callable[[str], bool] = lambda _: True
    downloads: Callable[[str], bool] = lambda _: True
    around: Path | None = None  # a folder above the local one, whose other files count too


class _Mirror:
    def __init__(
        self, remote: Location, local: Path, check_owner: Callable[[], None], selection: MirrorFilter
    ) -> None:
        self._check_owner = check_owner
        self._remote = remote
        self._local = local
        self._selection = selection
        self._stored: set[str] = set()
        local.mkdir(exist_ok=True)
        self._pull()
        self._seen, self._links = self._scan()
        self._uploaded = dict(self._seen)
        self._indexed = self._index()

    def push(self, *, is_final: bool) -> None:
        """Upload what has been closed or has stopped changing, in the order of writing. Then delete what
        the script has."""
        self._seen, self._links = self._scan()
        changed = sorted(
            (stamp, name) for name, stamp in self._seen.items() if self._uploaded.get(name) != stamp
        )
        # In order, so that a marker never arrives before what it points to, nor an old checkpoint goes first.
        writing = _being_written() if changed and not is_final else set()
        for stamp, name in changed:
            is_fresh = time.time() - stamp[0] / 1e9 < _SCAN_SECONDS
            if (is_fresh and os.path.realpath(self._path(name)) in writing) or not self._upload(name, stamp):
                return
        if (index := self._index()) != self._indexed:
            self._check_owner()
            (self._remote / MIRROR_INDEX_NAME).write_json(index, durable=False)
            self._indexed = index
        for name in self._uploaded.keys() - self._seen.keys():
            self._check_owner()
            (self._remote / name).remove()
            del self._uploaded[name]

    def _index(self) -> dict[str, Any]:
        """What a store does not keep, and scripts find their newest checkpoint by."""
        if self._selection.around is None:  # the output is handed on, and must hold no file of ours
            return {}
        times = {name: stamp[0] for name, stamp in self._seen.items() if name in self._stored}
        return {"version": _VERSION, "times": times, "links": self._links}

    def _pull(self) -> None:
        file = self._remote / MIRROR_INDEX_NAME
        index = check_format_version(file.read_json(), _VERSION, file.uri) if file.exists() else {}
        for entry in self._remote.files():
            path = self._path(name := entry.location.relative_to(self._remote))
            is_ours = (
                entry.location == file or _LIBRARY_CHECKPOINT.match(name) or DRAFT_NAME.fullmatch(path.name)
            )
            if not is_ours and self._selection.downloads(str(path)):
                entry.location.download(path)
                self._stored.add(name)
                if when := index.get("times", {}).get(name):  # without one, it is the newest
                    os.utime(path, ns=(when, when))
        for name, target in index.get("links", {}).items():
            path = self._path(name)
            if all(self._selection.downloads(str(one)) for one in (path, path.parent / target)):
                with suppress(FileExistsError, FileNotFoundError):
                    path.symlink_to(target)

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._local / re.sub(rf"(?<![^/]){PARENT_DIR}(?=/)", "..", name)))

    def _upload(self, name: str, stamp: tuple[int, int]) -> bool:
        """A file that changes as it is copied never replaces the whole one on the store."""
        try:
            with (self._remote / name).atomic_write() as draft:
                shutil.copy(self._path(name), draft)
                if _stamp(self._path(name)) != stamp:
                    raise _Changed
                self._check_owner()
        except (_Changed, FileNotFoundError):
            return False
        self._uploaded[name] = stamp
        self._stored.add(name)
        return True

    def _scan(self) -> tuple[_Stamps, dict[str, str]]:
        """The files, and the links to folders."""
        stamps, links = {}, {}
        for folder, folders, files in os.walk(self._selection.around or self._local):
            inside = re.sub(r"(?<![^/])\.\.(?![^/])", PARENT_DIR, os.path.relpath(folder, self._local))
            for child in (one for one in (*files, *folders) if self._selection.uploads(f"{folder}/{one}")):
                path, name = Path(folder, child), f"{inside}/{child}".removeprefix("./")
                with suppress(FileNotFoundError):
                    if path.is_file():
                        stamps[name] = _stamp(path)
                    elif path.is_symlink():
                        links[name] = str(path.readlink())
        return stamps, links


class _Changed(Exception):
    pass


def _being_written() -> set[str]:
    paths = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            paths |= {file.path for file in process.open_files() if file.mode != "r"}
    return paths


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_mtime_ns, status.st_size


@contextmanager
def mirror_folder(
    remote: Location,
    local: Path,
    check_owner: Callable[[], None],
    on_error: Callable[[str], None],
    selection: MirrorFilter | None = None,
) -> Iterator[Path]:
    """Filled from the store, pushed back every few seconds, and once more at the end."""
    mirror, ended = _Mirror(remote, local, check_owner, selection or MirrorFilter()), threading.Event()

    def keep_pushing() -> None:
        shortest = pause = _LOCAL_SCAN_SECONDS if remote.is_local else _SCAN_SECONDS
        while not ended.wait(pause):
            began = time.thread_time()
            try:
                mirror.push(is_final=False)
            except Exception as error:
                on_error(f"Cannot upload to {remote} just now: {error}")
            pause = max(shortest, min(50 * (time.thread_time() - began), 60))  # leave the cores to the ranks

    pusher = threading.Thread(target=keep_pushing, daemon=True)
    pusher.start()
    try:
        yield local
    finally:
        ended.set()
        pusher.join()
        mirror.push(is_final=True)
