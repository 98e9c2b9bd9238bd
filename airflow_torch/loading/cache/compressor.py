"""Makes room in a full cache by compressing its blocks, in a thread behind the reader."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from airflow_torch.loading.cache import codec
from airflow_torch.loading.cache.disk import DiskCache

log = logging.getLogger(__name__)

_QUEUE_BYTES = 32 << 20
_STALLED_SECONDS = 2.0
_RETRY_SECONDS = 0.1
_PAUSE_SECONDS = 30.0
_REPORT_SECONDS = 60.0
_EXIT_SECONDS = 1.0
# After so many stored blocks in a row that do not shrink, it pauses.
_MAX_MISSES = 16
_THREAD = "airflow-torch-compress"

_exiting = threading.Event()


@dataclass
class CompressionStats:
    """What compression has done in this process."""

    blocks: int = 0
    plain_bytes: int = 0
    stored_bytes: int = 0
    skipped: int = 0
    errors: int = 0

    def __bool__(self) -> bool:
        return bool(self.blocks or self.skipped or self.errors)

    def __str__(self) -> str:
        done = f"{self.blocks:,} blocks compressed {self.ratio:.2f}x"
        return f"{done}, {self.skipped:,} skipped, {self.errors:,} errors"

    @property
    def ratio(self) -> float:
        return self.plain_bytes / self.stored_bytes if self.stored_bytes else 1.0

    def stats(self) -> dict[str, float]:
        return {
            "cache_compressed_blocks": self.blocks,
            "cache_compression_ratio": round(self.ratio, 3),
            "cache_skipped_blocks": self.skipped,
            "cache_compression_errors": self.errors,
        }


compression_stats = CompressionStats()


class Compressor:
    """Takes the blocks that the disk turned away, and compresses only as many others as they need room.

    :param done: receives each block that it took, and whether that is now on the disk
    """

    def __init__(self, disk: DiskCache, done: Callable[[str, bytes, bool], None]) -> None:
        self._disk = disk
        self._done = done
        self._changed = threading.Condition()
        self._queue: dict[str, bytes] = {}
        self._thread: threading.Thread | None = None
        self._candidates: list[str] = []
        self._tried: set[str] = set()
        self._paused_until = self._next_report = 0.0
        self._has_warned = False

    def offer(self, key: str, content: bytes) -> bool:
        """Whether it takes the block. A full queue holds the fetcher up, which beats fetching twice."""
        with self._changed:
            if self._is_paused():
                return False
            while sum(map(len, self._queue.values())) >= _QUEUE_BYTES:
                if not self._changed.wait(_STALLED_SECONDS):
                    self._paused_until = time.monotonic() + _PAUSE_SECONDS
                    return False
            self._queue[key] = content
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name=_THREAD, daemon=True)
                self._thread.start()
            return True

    def queued(self, key: str) -> bytes | None:
        """A block stays here until it is on the disk, or given back."""
        return self._queue.get(key)

    def _work(self) -> None:
        while block := self._next():
            try:
                is_stored = not self._is_paused() and self._store(*block)
            except Exception as error:
                is_stored = False
                self._pause_after(error)
            if not _exiting.is_set():
                self._done(*block, is_stored)
            if time.monotonic() >= self._next_report:
                self._next_report = time.monotonic() + _REPORT_SECONDS
                log.info("The cache in %s is at its budget: %s.", self._disk.folder, compression_stats)
            with self._changed:
                del self._queue[block[0]]
                self._changed.notify_all()

    def _next(self) -> tuple[str, bytes] | None:
        with self._changed:
            if not self._queue:
                self._thread = None
            return next(iter(self._queue.items()), None)

    def _is_paused(self) -> bool:
        return time.monotonic() < self._paused_until or _exiting.is_set()

    def _store(self, key: str, content: bytes) -> bool:
        if (entry := codec.pack_compressed(content)) is None:
            compression_stats.skipped += 1
            self._tried.add(key)
            entry = codec.pack_plain(content)
        has_waited = False
        while not self._put(key, content, entry):
            if self._shrink_another():
                has_waited = False
            elif has_waited or self._is_paused():
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
                return False
            else:
                has_waited = True
                time.sleep(_RETRY_SECONDS)  # others may be storing or swapping a block right now
        return True

    def _put(self, key: str, content: bytes, entry: codec.CacheEntry) -> bool:
        with self._disk.claim(key) as store:
            if self._disk.touch(key):
                return True
            if (fits := store(entry)) and not codec.is_plain(entry[0]):
                _count(content, entry)
            return fits

    def _shrink_another(self) -> bool:
        """Whether there may be room now. The entries of other processes count too."""
        misses = 0
        while not self._is_paused() and (key := self._next_candidate()):
            if (content := self._disk.read_plain(key)) is None:
                return True  # a neighbour may have just shrunk it
            if (entry := codec.pack_compressed(content)) is not None:
                if self._disk.swap(key, entry):
                    _count(content, entry)
                return True
            compression_stats.skipped += 1
            if (misses := misses + 1) == _MAX_MISSES:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
        return False

    def _next_candidate(self) -> str | None:
        if not self._candidates:
            self._candidates = [key for key in self._disk.stored_keys() if key not in self._tried]
            if not self._candidates:
                return None
        self._tried.add(key := self._candidates.pop())
        return key

    def _pause_after(self, error: Exception) -> None:
        compression_stats.errors += 1
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        if not self._has_warned:
            self._has_warned = True
            log.warning("Cannot compress a block in %s (%r). It stays as it was.", self._disk.folder, error)


@atexit.register
def _stop() -> None:
    """A thread that is cut off inside Arrow can abort the process, so each may finish its block."""
    _exiting.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join(max(0, deadline - time.monotonic()))


def _count(content: bytes, entry: codec.CacheEntry) -> None:
    compression_stats.blocks += 1
    compression_stats.plain_bytes += len(content)
    compression_stats.stored_bytes += len(entry[1])
