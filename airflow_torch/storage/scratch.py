"""Temporary folders that are removed even if the process that made them is killed."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from airflow_torch.storage.host_locks import try_lock_exclusive

_PREFIX = "airflow-torch-tmp-"


@contextmanager
def scratch_folder(name: str | None = None) -> Iterator[Path]:
    """A private folder, locked while in use. Making one clears those whose owners have died.

    With a name it has the same path each time, unless that is taken.
    """
    remove_abandoned_scratch()
    folder, lock = _create_locked(name)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def remove_abandoned_scratch() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is another user's
            if (lock := _try_lock(folder)) is not None:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(lock)


def _create_locked(name: str | None) -> tuple[Path, int]:
    while True:
        folder, name = Path(tempfile.gettempdir(), _PREFIX + (name or secrets.token_hex(4))), None
        try:
            folder.mkdir(0o700, parents=True)
        except FileExistsError:
            continue
        # Until it is locked, another process may take a new folder for an abandoned one.
        if (lock := _try_lock(folder)) is not None:
            if folder.exists():
                return folder, lock
            os.close(lock)


def _try_lock(folder: Path) -> int | None:
    """The locked descriptor, or None if the folder is in use or gone."""
    with suppress(FileNotFoundError), ExitStack() as on_failure:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        on_failure.callback(os.close, descriptor)
        if try_lock_exclusive(descriptor):
            on_failure.pop_all()
            return descriptor
    return None
