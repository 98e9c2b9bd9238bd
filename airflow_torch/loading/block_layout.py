"""A split's blocks laid end to end, and ranges of rows as pieces of them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count, takewhile
from typing import NamedTuple

import numpy as np

# A foreign row group can be of any size, so a lane takes a block a part at a time.
PART_BYTES = 1 << 20
_PARTS_IN_MEMORY = 4
# A block's number, modulo this, is its place among the stored ones.
MAX_BLOCKS = 1 << 40


class BlockSlice(NamedTuple):
    """Rows `start` to `stop` of one block."""

    block: int
    start: int
    stop: int


class BlockLayout:
    """`rows` holds the rows of each block by its number, in order; `row_bytes` is a row's size in memory.

    `weights`, where rows are drawn by theirs, has the sum of each block.
    """

    def __init__(self, rows: dict[int, int], row_bytes: int, weights: Sequence[float] = ()) -> None:
        self.rows_by_block = rows
        self.row_bytes = row_bytes
        self.part_rows = max(1, PART_BYTES // row_bytes)
        self._weights = weights
        self._numbers = list(rows)
        self._starts = [0, *accumulate(rows.values())]
        self.rows = self._starts[-1]
        # Of the block in which the average row lies.
        self.block_rows = max(1, sum(size**2 for size in rows.values()) // max(1, self.rows))

    def __len__(self) -> int:
        return len(self._numbers)

    def is_large(self, rows: int) -> bool:
        """Whether a block of so many rows is too large for a stream to hold in memory."""
        return rows > _PARTS_IN_MEMORY * self.part_rows

    def reordered(self, order: np.ndarray) -> "BlockLayout":
        numbers = (self._numbers[index] for index in order.tolist())
        return BlockLayout({number: self.rows_by_block[number] for number in numbers}, self.row_bytes)

    def drawn(self, rounding: float) -> "BlockLayout":
        """As many rows, but from each block as its weight says. A block that gives more than it has is read
        several times, each under a number of its own, so that the repeats lie far apart.
        """
        expected = np.array(self._weights) * (self.rows / sum(self._weights))
        reads = np.rint(expected / np.maximum(np.diff(self._starts), 1)).clip(expected > 0).astype(int)
        ends = np.minimum(expected.cumsum().round(6) + rounding, self.rows).astype(int)
        ends[expected.nonzero()[0][-1] :] = self.rows
        blocks = zip(self._numbers, np.diff(ends, prepend=0).tolist(), reads.tolist(), strict=True)
        rows = {
            number + read * MAX_BLOCKS: len(range(read, total, times))
            for number, total, times in blocks
            for read in range(times)
        }
        return BlockLayout(rows, self.row_bytes)

    def draws_of(self, number: int) -> range:
        """In a drawn layout: of all draws from a stored block, those that this read of it makes."""
        first, stored = divmod(number, MAX_BLOCKS)
        reads = list(takewhile(self.rows_by_block.__contains__, count(stored, MAX_BLOCKS)))
        return range(first, sum(map(self.rows_by_block.__getitem__, reads)), len(reads))

    def pieces(self, rows: range) -> Iterator[BlockSlice]:
        """One piece for each block that these rows lie in."""
        position = rows.start
        while position < rows.stop:
            index = bisect_right(self._starts, position) - 1
            first, stop = self._starts[index], min(self._starts[index + 1], rows.stop)
            yield BlockSlice(self._numbers[index], position - first, stop - first)
            position = stop

    def parts(self, piece: BlockSlice) -> list[BlockSlice]:
        """The piece, cut to a size that can be held in memory."""
        starts = range(piece.start, piece.stop, self.part_rows)
        return [BlockSlice(piece.block, start, min(start + self.part_rows, piece.stop)) for start in starts]


def skip_rows(pieces: Iterable[BlockSlice], rows: int) -> list[BlockSlice]:
    """What is left after the first `rows` rows."""
    left = []
    for piece in pieces:
        if rows < piece.stop - piece.start:
            left.append(piece._replace(start=piece.start + rows))
        rows = max(0, rows - (piece.stop - piece.start))
    return left


def slice_ranges(ranges: Iterable[range], start: int, stop: int) -> list[range]:
    """Positions `start` to `stop` of the ranges laid end to end."""
    kept, first = [], 0
    for rows in ranges:
        if part := rows[max(0, start - first) : max(0, stop - first)]:
            kept.append(part)
        first += len(rows)
    return kept
