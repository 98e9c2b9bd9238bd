"""The node's cache on disk, shared by every rank and run of one user.

blocks-v1/<key>           a header (codec, checksum of the plain bytes), then the stored bytes
blocks-v1/<key>.partial   locked by whoever is fetching that entry, and renamed to it when whole
blocks-v1/usage           the bytes taken, never too few; locked while it changes

An entry is only ever replaced by a rename, and checked when read. So a kill or a power cut costs a fetch
at most, and an entry can be swapped for one with another codec under its readers.
"""

import fcntl
import os
import re
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from airflow_torch.storage.checksums import checksum

_FOLDER = "blocks-v1"
_NAME = re.compile(r"[0-9a-f]+-\d+(\.partial)?")
_HEADER = struct.Struct("8s16s")
_PLAIN = b"plain   "
_PAGE_BYTES = 4096
_SPARED_BYTES = 1 << 30  # of the disk, for checkpoints and for everybody else
_LOCK_SECONDS = 15  # a holder may have been stopped
_RESCAN_SECONDS = 60


class DiskCache:
    """Any call may raise OSError.

    It evicts only what has not been used since it was opened. An epoch reads everything once, so pushing
    out this run's own blocks would lose each of them just before its turn.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder / _FOLDER
        self._budget = budget
        self._opened = time.time_ns()
        self._next_scan = 0.0

    def touch(self, key: str) -> bool:
        """Mark an entry as used, if it is there."""
        try:
            _mark_used(self.folder / key)
        except FileNotFoundError:
            return False
        return True

    def read(self, key: str) -> bytes | None:
        """None if it is missing or damaged."""
        try:
            with (self.folder / key).open("rb", buffering=0) as stream:
                header, content = stream.read(_HEADER.size), stream.read()
        except FileNotFoundError:
            return None
        if header != _header(content):
            (self.folder / key).unlink(missing_ok=True)
            return None
        with suppress(OSError):
            self.touch(key)
        return content

    @contextmanager
    def claim(self, key: str) -> Iterator[Callable[[bytes], bool]]:
        """Wait for whoever is fetching this entry. The result stores it, and says whether there was room."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.folder / f"{key}.partial"
        with _locked(draft, _LOCK_SECONDS) as stream:

            def store(content: bytes) -> bool:
                if not self._reserve(_rounded(_HEADER.size + len(content))):
                    return False
                stream.truncate(0)
                stream.writelines([_header(content), content])
                stream.flush()
                _mark_used(draft)
                draft.replace(self.folder / key)
                return True

            try:
                yield store
            finally:
                if _is_at(stream, draft):
                    draft.unlink()

    def _reserve(self, size: int) -> bool:
        if size > self._budget:
            return False
        with _locked(self.folder / "usage", _LOCK_SECONDS) as ledger:
            count = ledger.read().strip()
            used = int(count) if count.isdigit() else None
            room = shutil.disk_usage(self.folder).free - _SPARED_BYTES
            if used is None or (
                size > min(self._budget - used, room) and time.monotonic() >= self._next_scan
            ):
                used = self._evict(size, room)
                room = shutil.disk_usage(self.folder).free - _SPARED_BYTES
            fits = size <= min(self._budget - used, room)
            ledger.seek(0)
            ledger.write(b"%20d" % (used + size * fits))
            return fits

    def _evict(self, size: int, room: int) -> int:
        """Count afresh, and clear the longest unused, with a tenth to spare so that scans are rare."""
        entries, used = [], 0
        for file in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if _NAME.fullmatch(file.name) and not (file.suffix and _remove_if_abandoned(file)):
                    stat = file.stat()
                    # A draft may have its room and not yet its bytes; it is about as large as ours.
                    used += max(_rounded(stat.st_size), size if file.suffix else 0)
                    if not file.suffix and stat.st_mtime_ns < self._opened:
                        entries.append((stat.st_mtime_ns, _rounded(stat.st_size), file))
        used = max(0, used - size)  # our own draft
        limit = min(self._budget, used + room) - size
        target = limit - limit // 10 if used > limit else used
        for _, taken, file in sorted(entries):
            if used <= target:
                break
            file.unlink(missing_ok=True)
            used -= taken
        if used > target:
            self._next_scan = time.monotonic() + _RESCAN_SECONDS
        return used


def _header(content: bytes) -> bytes:
    return _HEADER.pack(_PLAIN, checksum(content).encode())


def _rounded(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


def _mark_used(file: Path) -> None:
    now = time.time_ns()  # the kernel's own stamps lag behind this clock
    os.utime(file, ns=(now, now))


@contextmanager
def _locked(file: Path, seconds: float) -> Iterator[BinaryIO]:
    """The kernel frees the lock of a killed process. The holder may rename or remove the file."""
    deadline = time.monotonic() + seconds
    while True:
        with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as stream:
            while not _try_lock(stream):
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"Another process holds {file}")
                time.sleep(0.002)
            if _is_at(stream, file):
                try:
                    yield stream
                    stream.flush()
                finally:
                    fcntl.flock(stream, fcntl.LOCK_UN)  # a forked child would keep it past the close
                return


def _try_lock(stream: BinaryIO) -> bool:
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(stream: BinaryIO, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(stream.fileno()), file.stat())
    except FileNotFoundError:
        return False


def _remove_if_abandoned(draft: Path) -> bool:
    with suppress(TimeoutError), _locked(draft, 0):
        draft.unlink()
        return True
    return False
