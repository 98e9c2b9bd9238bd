"""Fetches each range of a remote shard once for the whole node. Trouble with the disk only costs speed."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from airflow_torch.loading.cache import codec
from airflow_torch.loading.cache.compressor import Compressor
from airflow_torch.loading.cache.disk import DiskCache
from airflow_torch.settings.arguments import as_bytes

log = logging.getLogger(__name__)

CACHE_DIR = "AIRFLOW_TORCH_CACHE_DIR"
CACHE_SIZE = "AIRFLOW_TORCH_CACHE_SIZE"
# What the disk does not take waits in memory for its reader, up to this much.
MEMORY_BYTES = 96 << 20

_DEFAULT_SIZE = "50GiB"

_caches: "WeakSet[NodeCache]" = WeakSet()


class NodeCache:
    """A key names content, so an entry is never stale. Threads may share it."""

    def __init__(self) -> None:
        size = os.environ.get(CACHE_SIZE, "").strip() or _DEFAULT_SIZE
        self._disk = DiskCache(_folder(), 0 if size == "0" else as_bytes(CACHE_SIZE, size))
        self._uses_disk = size != "0"
        self._has_warned = False
        self.is_overflowing = False  # whether the disk turned the latest block away
        self._in_memory: dict[str, bytes] = {}
        self.reset_after_fork()
        _caches.add(self)

    def reset_after_fork(self) -> None:
        """Make anew all that another thread may be queued, or changing, at a fork."""
        self._lock = threading.Lock()
        self._key_locks: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._memory_bytes = sum(map(len, self._in_memory.values()))
        self._compressor = Compressor(self._disk, self._after_compression)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return NodeCache, ()

    def get(self, key: str, fetch: Callable[[], bytes]) -> bytes:
        with self._key_lock(key):
            content = self._find(key)
            return self._fetch(key, fetch) if content is None else content

    def warm(self, key: str, fetch: Callable[[], bytes]) -> None:
        """Make sure that `get` will not wait for the store."""
        with self._key_lock(key):
            self._refresh_in_memory(key)
            with self._ignore_disk_errors():
                if self._find_in_memory(key) is not None or (self._uses_disk and self._disk.touch(key)):
                    return
            self._fetch(key, fetch)

    def _find(self, key: str) -> bytes | None:
        content = self._find_in_memory(key)
        if content is None and self._uses_disk:
            with self._ignore_disk_errors():
                return self._disk.read(key)
        return content

    def _fetch(self, key: str, fetch: Callable[[], bytes]) -> bytes:
        claim, store, is_full = ExitStack(), None, False
        try:
            if self._uses_disk:
                with self._ignore_disk_errors():
                    store = claim.enter_context(self._disk.claim(key))
            if (content := self._find(key)) is not None:  # another rank was faster
                return content
            content = fetch()
            if store is not None:
                with self._ignore_disk_errors():
                    if store(codec.pack_plain(content)):
                        self.is_overflowing = False
                        return content
                    is_full = True
        finally:
            with self._ignore_disk_errors():
                claim.close()
        if not is_full:
            self._keep_in_memory(key, content)
        elif not self._compressor.offer(key, content):
            self._after_compression(key, content, False)
        return content

    def _after_compression(self, key: str, content: bytes, is_stored: bool) -> None:
        if is_stored:
            self.is_overflowing = False
        else:
            self._warn(f"it has reached {CACHE_SIZE}, or its disk is nearly full")
            self._keep_in_memory(key, content)

    def _find_in_memory(self, key: str) -> bytes | None:
        # A block moves from the compressor to memory or the disk, so look in that order.
        if (content := self._compressor.queued(key)) is not None:
            return content
        with self._lock:
            return self._in_memory.get(key)

    def _refresh_in_memory(self, key: str) -> None:
        """Only for a block that is yet to be read. One that has been would push out those that wait."""
        with self._lock:
            if key in self._in_memory:
                self._in_memory[key] = self._in_memory.pop(key)

    def _keep_in_memory(self, key: str, content: bytes) -> None:
        with self._lock:
            self.is_overflowing = True
            self._in_memory[key] = content
            self._memory_bytes += len(content)
            while self._memory_bytes > MEMORY_BYTES:
                self._memory_bytes -= len(self._in_memory.pop(next(iter(self._in_memory))))

    def _key_lock(self, key: str) -> Any:
        with self._lock:
            return self._key_locks.setdefault(key, threading.Lock())

    @contextmanager
    def _ignore_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            pass  # a slow neighbour, which is no fault of the disk
        except OSError as error:
            self._warn(f"{error}; {CACHE_DIR} can name another folder")

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The cache in %s cannot keep every block (%s). Some will be fetched again in each epoch.",
                self._disk.folder,
                reason,
            )


def _reset_all_after_fork() -> None:
    for cache in _caches:
        cache.reset_after_fork()


os.register_at_fork(after_in_child=_reset_all_after_fork)


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get(CACHE_DIR) or f"{caches}/airflow-torch"
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (Path's raises for a user with no home)
