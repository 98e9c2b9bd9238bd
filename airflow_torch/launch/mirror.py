"""A folder on the node that stands in for one in the workspace, for scripts that only know paths."""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from airflow_torch.contracts.layout import FIT_PATTERN
from airflow_torch.storage.location import Location
from airflow_torch.storage.stores.generic import DRAFT_NAME

_SCAN_SECONDS = 3.0
_LOCAL_SCAN_SECONDS = 0.5
# The training library reads and writes these on the store itself.
_LIBRARY_CHECKPOINT = re.compile(rf"({FIT_PATTERN}/)?try-\d+-\d+-step-\d+/")

_Stamps = dict[str, tuple[int, int]]  # by relative path: the time of the last change, and the size


class Selection(NamedTuple):
    """Which files a mirror carries in each direction, by their relative paths."""

    uploads: Callable[[str], bool] = lambda _: True
    downloads: Callable[[str], bool] = lambda name: not _LIBRARY_CHECKPOINT.match(name)


class _Mirror:
    def __init__(
        self, remote: Location, local: Path, check_owner: Callable[[], None], selection: Selection
    ) -> None:
        self._check_owner = check_owner
        self._remote = remote
        self._local = local
        self._uploads = selection.uploads
        local.mkdir(exist_ok=True)
        for entry in remote.files():
            name = entry.location.relative_to(remote)
            if selection.downloads(name) and not DRAFT_NAME.fullmatch(entry.location.name):
                entry.location.download(local / name)
        self._seen = self._scan()
        self._uploaded = dict(self._seen)

    def push(self, *, is_final: bool) -> None:
        """Upload what has been closed or has stopped changing, in the order of writing. Then delete what
        the script has."""
        self._seen = self._scan()
        changed = sorted(
            (stamp, name) for name, stamp in self._seen.items() if self._uploaded.get(name) != stamp
        )
        # In order, so that a marker never arrives before what it points to, nor an old checkpoint goes first.
        writing = _being_written() if changed and not is_final else set()
        for stamp, name in changed:
            is_fresh = time.time() - stamp[0] / 1e9 < _SCAN_SECONDS
            if (is_fresh and os.path.realpath(self._local / name) in writing) or not self._upload(
                name, stamp
            ):
                return
        for name in self._uploaded.keys() - self._seen.keys():
            self._check_owner()
            (self._remote / name).remove()
            del self._uploaded[name]

    def _upload(self, name: str, stamp: tuple[int, int]) -> bool:
        """A file that changes as it is copied never replaces the whole one on the store."""
        try:
            with (self._remote / name).staged() as draft:
                shutil.copyfile(self._local / name, draft)
                if _stamp(self._local / name) != stamp:
                    raise _Changed
                self._check_owner()
        except (_Changed, FileNotFoundError):
            return False
        self._uploaded[name] = stamp
        return True

    def _scan(self) -> _Stamps:
        stamps = {}
        for folder, _, files in os.walk(self._local):
            inside = os.path.relpath(folder, self._local)
            for name in (f"{inside}/{file}".removeprefix("./") for file in files):
                with suppress(FileNotFoundError):
                    if self._uploads(name) and (self._local / name).is_file():
                        stamps[name] = _stamp(self._local / name)
        return stamps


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
def mirrored(
    remote: Location,
    local: Path,
    check_owner: Callable[[], None],
    on_error: Callable[[str], None],
    selection: Selection | None = None,
) -> Iterator[Path]:
    """Filled from the store, pushed back every few seconds, and once more at the end."""
    mirror, ended = _Mirror(remote, local, check_owner, selection or Selection()), threading.Event()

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
