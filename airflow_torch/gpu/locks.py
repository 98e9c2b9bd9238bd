"""A lock file for each GPU, common to all users of the host.

A GPU is leased while any process has a shared lock on its file, so the kernel ends the lease with the last of
them. Ranks import this under the user's Python, which may be older than ours and has none of our libraries.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.host_locks import try_lock_exclusive

FOLDER_VARIABLE = "AIRFLOW_TORCH_GPU_LOCKS"
LEASE_VARIABLE = "AIRFLOW_TORCH_GPU_LEASE"

_VERSION = 1
_TURN_SECONDS = 10


def lock_path(name: str) -> Path:
    return _folder() / f"airflow-torch-{quote(name, safe='')}.lock"


def lock_gpus(uuids: Sequence[str], holder: str) -> list[int] | None:
    """The descriptors that hold all of these GPUs, or None, with none held, if one is leased."""
    record = json.dumps({"version": _VERSION, "holder": holder[:500]}).encode()
    with _host_mutex(), ExitStack() as undo:
        descriptors = []
        for uuid in uuids:
            descriptors.append(_open(lock_path(uuid)))
            undo.callback(os.close, descriptors[-1])
            if not try_lock_exclusive(descriptors[-1]):
                return None
        for descriptor in descriptors:
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, record, 0)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        undo.pop_all()
        return descriptors


def holder_of(uuid: str) -> str | None:
    if not lock_path(uuid).exists():
        return None
    with _host_mutex(), open(_open(lock_path(uuid)), "rb") as file:
        if try_lock_exclusive(file.fileno()):
            return None
        with suppress(ValueError, KeyError, TypeError):
            return str(json.loads(file.read(8192))["holder"])
        return "another task"


def join_lease() -> None:
    """Keep the lease that the environment names, if it names one, until this process ends."""
    for path in json.loads(os.environ.get(LEASE_VARIABLE) or "[]"):
        # If `python` leads into a container, the file may be out of sight. The agent still holds it.
        with suppress(FileNotFoundError):
            fcntl.flock(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), fcntl.LOCK_SH)


@contextmanager
def _host_mutex() -> Iterator[None]:
    """One process at a time: a look at a lock takes it for a moment, and sharing one lets it go."""
    path, deadline = lock_path("gpus"), time.monotonic() + _TURN_SECONDS
    with open(_open(path), "rb") as file:
        while not try_lock_exclusive(file.fileno()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"A process has kept {path} locked for {_TURN_SECONDS} s. Is it stopped?")
            time.sleep(0.005)
        yield


def _open(path: Path) -> int:
    try:
        if not os.path.lexists(path):
            _create(path)
        # Linux refuses O_CREAT on another user's file in a folder like these.
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot use the GPU lock {path}: {error.strerror}. "
            f"Set {FOLDER_VARIABLE}, for every task on this host, to a folder that all may write to."
        ) from None


def _create(path: Path) -> None:
    """The file appears with its final mode, so that no other user finds it closed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
        os.fchmod(draft.fileno(), 0o666)
        os.link(draft.name, path)


def _folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).absolute()
    # By its mode, not by our own rights, and never by TMPDIR: all users must choose alike.
    usual = Path("/run/lock")
    return usual if usual.is_dir() and usual.stat().st_mode & stat.S_IWOTH else Path("/var/tmp")
