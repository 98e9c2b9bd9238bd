"""The node's cache on disk, shared by every rank and run of one user.

blocks-v1/<key>           an entry, plain or compressed (codec.py)
blocks-v1/<key>.partial   locked by whoever is writing that entry, and renamed to it when whole
blocks-v1/usage           the bytes taken, never too few; locked while it changes
blocks-v1/runs/<ns>.<pid> locked while the process that started at that time lives

An entry is only ever replaced by a rename, and checked when read. So a kill or a power cut costs a fetch
at most, and an entry can be swapped for one with another codec under its readers.
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from airflow_torch.loading.cache import codec
from airflow_torch.storage.host_locks import try_lock_exclusive

_FOLDER = "blocks-v1"
_NAME = re.compile(r"[0-9a-f]+-\d+(\.partial)?")
_PAGE_BYTES = 4096
_KEEP_FREE_BYTES = 1 << 30  # of the disk, for checkpoints and for everybody else
_LOCK_SECONDS = 15  # a holder may have been stopped
_RESCAN_SECONDS = 60
_STARTED = time.time_ns()
_PROCESSES_FOLDER = "runs"  # a marker for each process that uses the cache
_PROCESS_MARKER = f"{_STARTED}.{os.getpid()}"  # a forked child shares it, and its lock


class DiskCache:
    """Any call may raise OSError.

    It evicts only what has not been used since the oldest live process began. An epoch reads everything
    once, so pushing out a live run's blocks would lose each of them just before its turn.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder / _FOLDER
        self._budget = budget
        self._next_scan = 0.0

    def touch(self, key: str) -> bool:
        """Mark an entry as used, if it is there."""
        try:
            _mark_used(self.folder / key)
        except FileNotFoundError:
            return False
        self._register_process()
        return True

    def read(self, key: str) -> bytes | None:
        """None if it is missing or damaged."""
        try:
            with (self.folder / key).open("rb", buffering=0) as stream:
                content = codec.unpack(stream.read(codec.HEADER_BYTES), stream.read())
        except FileNotFoundError:
            return None
        if content is None:
            (self.folder / key).unlink(missing_ok=True)
            return None
        with suppress(OSError):
            self.touch(key)
        return content

    def read_plain(self, key: str) -> bytes | None:
        """None if it is compressed, missing or damaged. This does not count as a use."""
        with suppress(FileNotFoundError), (self.folder / key).open("rb", buffering=0) as stream:
            if codec.is_plain(header := stream.read(codec.HEADER_BYTES)):
                return codec.unpack(header, stream.read())
        return None

    def stored_keys(self) -> list[str]:
        return [file.name for file in self._files() if not file.suffix]

    @contextmanager
    def claim(self, key: str) -> Iterator[Callable[[codec.CacheEntry], bool]]:
        """Wait for whoever is fetching this entry. The result stores it, and says whether there was room."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._register_process()
        with self._draft(key, _LOCK_SECONDS) as (draft, stream):

            def store(entry: codec.CacheEntry) -> bool:
                if not self._reserve(stream, sum(map(len, entry))):
                    return False
                stream.writelines(entry)
                stream.flush()
                _mark_used(draft)
                draft.replace(self.folder / key)
                return True

            yield store

    def swap(self, key: str, entry: codec.CacheEntry) -> bool:
        """Put a smaller form in a plain entry's place. False if another process got there first."""
        file, size = self.folder / key, sum(map(len, entry))
        with (
            suppress(TimeoutError, FileNotFoundError),
            self._draft(key, 0) as (draft, stream),
            _locked(
                self.folder / "usage", _LOCK_SECONDS
            ) as usage_file,  # so nobody evicts or counts meanwhile
        ):
            old = file.stat()
            if old.st_size <= size:
                return False
            stream.writelines(entry)
            stream.flush()
            os.utime(draft, ns=(old.st_atime_ns, old.st_mtime_ns))
            draft.replace(file)
            if (used := _read_usage(usage_file)) is not None:
                _write_usage(usage_file, max(0, used - _rounded(old.st_size) + _rounded(size)))
            return True
        return False

    @contextmanager
    def _draft(self, key: str, seconds: float) -> Iterator[tuple[Path, BinaryIO]]:
        draft = self.folder / f"{key}.partial"
        with _locked(draft, seconds) as stream:
            try:
                if os.fstat(stream.fileno()).st_size:  # a killed writer's
                    stream.truncate(0)
                yield draft, stream
            finally:
                if _is_same_file(stream, draft):
                    draft.unlink()

    def _reserve(self, draft: BinaryIO, length: int) -> bool:
        size = _rounded(length)
        if size > self._budget:
            return False
        with _locked(self.folder / "usage", _LOCK_SECONDS) as usage_file:
            used = _read_usage(usage_file)
            room = shutil.disk_usage(self.folder).free - _KEEP_FREE_BYTES
            if used is None or (
                size > min(self._budget - used, room) and time.monotonic() >= self._next_scan
            ):
                used = self._evict(size, room)
                room = shutil.disk_usage(self.folder).free - _KEEP_FREE_BYTES
            fits = size <= min(self._budget - used, room)
            _write_usage(usage_file, used + size * fits)
            if fits:
                draft.truncate(length)  # a fresh count then sees the room that it has taken
            return fits

    def _evict(self, size: int, room: int) -> int:
        """Count afresh, and clear the longest unused, with a tenth to spare so that scans are rare."""
        unused, sizes, oldest_start = [], {}, self._oldest_live_start()
        # Drafts come first, so that one which is renamed meanwhile is not missed.
        for draft in self._files():
            with suppress(FileNotFoundError):
                if draft.suffix and not _remove_if_abandoned(draft):
                    sizes[draft.stem] = _rounded(draft.stat().st_size)
        for key in self.stored_keys():
            with suppress(FileNotFoundError):
                stat = (self.folder / key).stat()
                sizes[key] = _rounded(stat.st_size)
                if stat.st_mtime_ns < oldest_start:
                    unused.append((stat.st_mtime_ns, key))
        used = sum(sizes.values())
        limit = min(self._budget, used + room) - size
        target = limit - limit // 10 if used > limit else used
        for _, key in sorted(unused):
            if used <= target:
                break
            (self.folder / key).unlink(missing_ok=True)
            used -= sizes[key]
        if used > target:
            self._next_scan = time.monotonic() + _RESCAN_SECONDS
        return used

    def _register_process(self) -> None:
        """Tell the others that this process lives. Each use checks, as the folder may be deleted."""
        marker = self.folder / _PROCESSES_FOLDER / _PROCESS_MARKER
        with suppress(OSError):
            if not marker.exists():
                marker.parent.mkdir(exist_ok=True)
                self._oldest_live_start()
                descriptor = os.open(marker, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                if not try_lock_exclusive(descriptor):  # else it stays open until the process ends
                    os.close(descriptor)

    def _oldest_live_start(self) -> int:
        """Forget the processes that have ended. The result is when the oldest of the others began."""
        starts = [_STARTED]
        for marker in (self.folder / _PROCESSES_FOLDER).glob("*.*"):
            if marker.name != _PROCESS_MARKER and marker.stem.isdigit() and not _remove_if_abandoned(marker):
                starts.append(int(marker.stem))
        return min(starts)

    def _files(self) -> list[Path]:
        return [file for file in self.folder.iterdir() if _NAME.fullmatch(file.name)]


def _read_usage(usage_file: BinaryIO) -> int | None:
    count = usage_file.read().strip()
    return int(count) if count.isdigit() else None


def _write_usage(usage_file: BinaryIO, used: int) -> None:
    usage_file.seek(0)
    usage_file.write(b"%20d" % used)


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
            while not try_lock_exclusive(stream.fileno()):
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"Another process holds {file}")
                time.sleep(0.002)
            if _is_same_file(stream, file):
                try:
                    yield stream
                    stream.flush()
                finally:
                    fcntl.flock(stream, fcntl.LOCK_UN)  # a forked child would keep it past the close
                return


def _is_same_file(stream: BinaryIO, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(stream.fileno()), file.stat())
    except FileNotFoundError:
        return False


def _remove_if_abandoned(file: Path) -> bool:
    with suppress(TimeoutError), _locked(file, 0):
        file.unlink()
        return True
    return False
