"""Fetches a rank's next blocks from a remote store into the node's cache, several at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from airflow_torch.datasets.prefetch import Prefetcher
from airflow_torch.datasets.reader import ShardReader, Span
from airflow_torch.loading.block_layout import BlockSlice
from airflow_torch.loading.cache.node_cache import MEMORY_BYTES, NodeCache
from airflow_torch.loading.split_blocks import SplitBlocks
from airflow_torch.storage.retries import stop_retrying_when

_THREADS = 8
_PREFETCH_BYTES = MEMORY_BYTES // 2
_PREFETCH_BLOCKS = 256


class CacheWarmer:
    """Decides which blocks to fetch early, within a budget of bytes.

    It is only a hint: the reader fetches whatever is missing, and meets the errors itself.
    """

    def __init__(
        self,
        split: SplitBlocks,
        cache: NodeCache,
        columns: Sequence[str],
        pieces: list[list[BlockSlice]],
        is_stopped: Callable[[], bool],
    ) -> None:
        self._split = split
        self._cache = cache
        self._columns = columns
        self._needed_fraction = 1.0  # of the latest block's bytes, those that the columns need
        self._is_stopped = is_stopped
        self._upcoming = deque(dict.fromkeys(block for *_, block in sorted(_first_needs(pieces))))
        self._opened: set[int] = set()
        self._requested: dict[int, int] = {}  # the size of each block that is asked for and not yet opened
        self._pool = Prefetcher(_THREADS, "airflow-torch-fetch")

    def before_read(self, block: int) -> None:
        """The reader is about to read this block."""
        self._opened.add(block)
        if self._requested.pop(block, None) is None:
            self._request(*self._split.blocks[block])
        while (
            self._upcoming
            and len(self._requested) < _PREFETCH_BLOCKS
            and sum(self._requested.values()) < _PREFETCH_BYTES
        ):
            if (upcoming := self._upcoming.popleft()) not in self._opened:
                self._requested[upcoming] = self._request_soon(*self._split.blocks[upcoming])

    def close(self) -> None:
        """A request under way ends by itself."""
        self._pool.close(wait=False)

    def _request_soon(self, reader: ShardReader, index: int) -> int:
        """The reader does not wait for a later file's footer, so that block's size is a guess."""
        if not reader.needs_footer(self._columns):
            return self._request(reader, index)
        self._pool.submit(partial(self._request, reader, index))
        return int(self._needed_fraction * reader.shard.blocks[index].size)

    def _request(self, reader: ShardReader, index: int) -> int:
        size = whole = reader.shard.blocks[index].size
        with (
            suppress(Exception),
            stop_retrying_when(lambda: True),
        ):  # or a dead store would be waited for twice
            spans = reader.spans(index, self._columns)
            size = min(whole, sum(span.end - span.start for span in spans))
            self._needed_fraction = size / max(whole, 1)
            for span in spans:
                self._pool.submit(partial(self._warm, reader, span, size <= _PREFETCH_BYTES))
        return size

    def _warm(self, reader: ShardReader, span: Span, fits_memory: bool) -> None:
        if fits_memory or not self._cache.is_overflowing:
            with suppress(Exception), stop_retrying_when(self._is_stopped):
                self._cache.warm(span.key, partial(reader.fetch, span))


def _first_needs(pieces: list[list[BlockSlice]]) -> Iterator[tuple[int, int, int]]:
    """(rows before it in its lane, lane, block). The lanes move at about the same pace."""
    for lane, parts in enumerate(pieces):
        rows = 0
        for piece in parts:
            yield rows, lane, piece.block
            rows += piece.stop - piece.start
