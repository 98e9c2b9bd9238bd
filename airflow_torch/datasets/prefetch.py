"""Does reads in threads before their results are needed. The loader and prepare both prefetch with this."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import repeat
from typing import TypeVar

T = TypeVar("T")


class Prefetcher:
    """A pool of threads with a bounded queue of results. Close it.

    With no threads, each call runs in the caller when its result is needed.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(threads, name) if threads else None

    def results(self, calls: Iterable[Callable[[], T]], depth: int | Callable[[], int]) -> Generator[T]:
        """In order. While the caller has one, the next `depth` calls are under way or done."""
        if self._pool is None:
            yield from (call() for call in calls)
            return
        pending: deque[Future[T]] = deque()
        for call in calls:
            pending.append(self._pool.submit(call))
            while len(pending) > (depth() if callable(depth) else depth):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def submit(self, call: Callable[[], object]) -> None:
        """For a call that only fills a cache: its result and its error are dropped."""
        if self._pool is not None:
            self._pool.submit(call)

    def close(self, *, wait: bool = True) -> None:
        """Cancel the calls that have not begun."""
        # The garbage collector may close an abandoned reader from one of these very threads.
        is_own_thread = threading.current_thread().name.startswith(f"{self._name}_")
        if self._pool is not None:
            self._pool.shutdown(wait=wait and not is_own_thread, cancel_futures=True)


def prefetch(items: Generator[T], name: str, interrupt: Callable[[], None] = lambda: None) -> Generator[T]:
    """A thread makes the next item while the caller has this one. `interrupt` makes it end early."""
    with closing(items), closing(Prefetcher(1, name)) as prefetcher:
        try:
            for item in prefetcher.results(repeat(partial(next, items, None)), depth=1):
                if item is None:
                    return
                yield item
        finally:
            interrupt()
