"""Temporary folders that do not outlast their owner, even a killed one."""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "airflow-torch-tmp-"


@contextmanager
def scratch_folder(name: str | None = None) -> Iterator[Path]:
    """A private folder, locked while in use. Making one clears those whose owners have died.

    With a name it has the same path each time, unless that is taken.
    """
    remove_abandoned()
    folder, lock = _create_locked(name)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # An error means that it is in use, another user's, or already gone.
        with suppress(OSError):
            lock = _lock(folder)
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


def _create_locked(name: str | None) -> tuple[Path, int]:
    while True:
        folder, name = Path(tempfile.gettempdir(), _PREFIX + (name or secrets.token_hex(4))), None
        # Until it is locked, another process may take a new folder for an abandoned one.
        with suppress(BlockingIOError, FileNotFoundError):
            try:
                folder.mkdir(0o700, parents=True)
            except FileExistsError:
                continue
            lock = _lock(folder)
            if folder.exists():
                return folder, lock
            os.close(lock)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
