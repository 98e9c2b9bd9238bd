"""Reads the pieces that a rank's streams have in one pass, each block once."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from airflow_torch.loading.block_layout import MAX_BLOCKS, BlockSlice
from airflow_torch.loading.blocks import BlockOpener, OpenBlock
from airflow_torch.loading.cache_warmer import CacheWarmer
from airflow_torch.loading.passes import Pass

_OPENED_AHEAD = 4


class StreamReader:
    """A block is held until its last piece is read."""

    def __init__(self, opener: BlockOpener, of: Pass, step: int) -> None:
        self._opener, self._pass = opener, of
        pieces = of.pieces(step)
        self._streams = [deque(stream) for stream in pieces]
        self._leftovers: list[pa.RecordBatch | None] = [None] * len(pieces)
        self._unread: dict[int, set[BlockSlice]] = defaultdict(set)
        for stream in pieces:
            for piece in stream:
                self._unread[piece.block].add(piece)
        self._open_blocks: dict[int, OpenBlock] = {}
        self._warmer: CacheWarmer | None = opener.warmer_for(pieces)

    def take(self, stream_rows: list[int]) -> Iterator[pa.RecordBatch]:
        """So many more rows of each stream."""
        calls = map(self._opening, self._blocks_to_open(stream_rows))
        opened = self._opener.threads.results(calls, _OPENED_AHEAD)
        for stream, rows in enumerate(stream_rows):
            while rows:
                if (batch := self._leftovers[stream]) is None:
                    batch = self._read(self._streams[stream].popleft(), opened)
                if batch.num_rows > rows:
                    self._leftovers[stream] = batch.slice(rows)
                    yield batch.slice(0, rows)
                    break
                self._leftovers[stream], rows = None, rows - batch.num_rows
                yield batch

    def close(self) -> None:
        if self._warmer:
            self._warmer.close()
        while self._open_blocks:
            self._open_blocks.popitem()[1].close()
        self._leftovers.clear()

    def _blocks_to_open(self, stream_rows: list[int]) -> list[int]:
        """In the order in which `take` comes to them."""
        blocks = {}
        for pieces, leftover, rows in zip(self._streams, self._leftovers, stream_rows, strict=True):
            rows -= 0 if leftover is None else leftover.num_rows
            for block, start, stop in pieces if rows > 0 else ():
                blocks[block], rows = True, rows - (stop - start)
                if rows <= 0:
                    break
        return [block for block in blocks if block not in self._open_blocks]

    def _opening(self, block: int) -> partial[OpenBlock]:
        if self._warmer:
            self._warmer.before_read(block % MAX_BLOCKS)
        return partial(self._opener.open, self._pass, block, sorted(self._unread[block]))

    def _read(self, piece: BlockSlice, opened: Iterator[OpenBlock]) -> pa.RecordBatch:
        self._opener.check_running()
        if piece.block not in self._open_blocks:
            self._open_blocks[piece.block] = next(opened)
        batch = self._open_blocks[piece.block].read(piece)
        self._unread[piece.block].remove(piece)
        if not self._unread[piece.block]:
            self._open_blocks.pop(piece.block).close()
        return batch
