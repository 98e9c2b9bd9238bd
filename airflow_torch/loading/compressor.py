"""Makes room in a full cache by compressing its blocks, in a thread behind the reader."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from airflow_torch.loading import entries
from airflow_torch.loading.disk import DiskCache

log = logging.getLogger(__name__)

_QUEUE_BYTES = 32 << 20
_STALLED_SECONDS = 2.0
_LANDING_SECONDS = 0.1
_REST_SECONDS = 30.0
_REPORT_SECONDS = 60.0
# After so many blocks in a row that do not shrink, only one in as many is tried.
_PATIENCE = 16


@dataclass
class Outcome:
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


outcome = Outcome()


class Compressor:
    """Takes the blocks that the disk turned away, and compresses only as many others as they need room.

    :param give_back: receives each block that it took and could not store
    """

    def __init__(self, disk: DiskCache, give_back: Callable[[str, bytes], None]) -> None:
        self._disk = disk
        self._give_back = give_back
        self._changed = threading.Condition()
        self._queue: dict[str, bytes] = {}
        self._thread: threading.Thread | None = None
        self._candidates: list[str] = []
        self._tried: set[str] = set()
        self._misses = 0
        self._rests_until = self._next_report = 0.0
        self._has_warned = False

    def offer(self, key: str, content: bytes) -> bool:
        """Whether it takes the block. A full queue holds the fetcher up, which beats fetching twice."""
        with self._changed:
            if time.monotonic() < self._rests_until:
                return False
            if self._misses >= _PATIENCE and self._misses % _PATIENCE:
                self._misses += 1
                return False
            while sum(map(len, self._queue.values())) >= _QUEUE_BYTES:
                if not self._changed.wait(_STALLED_SECONDS):
                    self._rests_until = time.monotonic() + _REST_SECONDS
                    return False
            self._queue[key] = content
            if self._thread is None or not self._thread.is_alive():  # a fork has no threads
                self._thread = threading.Thread(target=self._work, name="airflow-torch-compress")
                self._thread.start()
            return True

    def holding(self, key: str) -> bytes | None:
        """A block stays here until it is on the disk, or given back."""
        return self._queue.get(key)

    def _work(self) -> None:
        while block := self._next():
            try:
                is_stored = time.monotonic() >= self._rests_until and self._store(*block)
            except Exception as error:
                is_stored = False
                self._rest_after(error)
            if not is_stored:
                self._give_back(*block)
            if time.monotonic() >= self._next_report:
                self._next_report = time.monotonic() + _REPORT_SECONDS
                log.info("The cache in %s is at its budget: %s.", self._disk.folder, outcome)
            with self._changed:
                del self._queue[block[0]]
                self._changed.notify_all()

    def _next(self) -> tuple[str, bytes] | None:
        with self._changed:
            if not self._queue:
                self._thread = None
            return next(iter(self._queue.items()), None)

    def _store(self, key: str, content: bytes) -> bool:
        if (entry := entries.compressed(content)) is None:
            outcome.skipped += 1
            self._misses += 1
            return False
        self._misses = 0
        has_waited = False
        while not self._put(key, content, entry):
            if self._shrink_another():
                has_waited = False
            elif has_waited:
                self._rests_until = time.monotonic() + _REST_SECONDS
                return False
            else:
                has_waited = True
                time.sleep(_LANDING_SECONDS)  # others may be storing or swapping a block right now
        return True

    def _put(self, key: str, content: bytes, entry: entries.Entry) -> bool:
        with self._disk.claim(key) as store:
            if self._disk.touch(key):
                return True
            if fits := store(entry):
                _count(content, entry)
            return fits

    def _shrink_another(self) -> bool:
        """False once every entry has been tried. Those of other processes count too."""
        if not self._candidates:
            self._candidates = [key for key in self._disk.stored_keys() if key not in self._tried]
            if not self._candidates:
                return False
        self._tried.add(key := self._candidates.pop())
        if (content := self._disk.read_plain(key)) is not None:
            if (entry := entries.compressed(content)) is None:
                outcome.skipped += 1
            elif self._disk.swap(key, entry):
                _count(content, entry)
        return True

    def _rest_after(self, error: Exception) -> None:
        outcome.errors += 1
        self._rests_until = time.monotonic() + _REST_SECONDS
        if not self._has_warned:
            self._has_warned = True
            log.warning("Cannot compress a block in %s (%r). It stays as it was.", self._disk.folder, error)


def _count(content: bytes, entry: entries.Entry) -> None:
    outcome.blocks += 1
    outcome.plain_bytes += len(content)
    outcome.stored_bytes += len(entry[1])
