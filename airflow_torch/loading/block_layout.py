"""A split's blocks laid end to end, and ranges of rows as pieces of them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

# A foreign row group can be of any size, so a lane takes a block a part at a time.
PART_BYTES = 1 << 20


class BlockSlice(NamedTuple):
    """Rows `start` to `stop` of one block."""

    block: int
    start: int
    stop: int


class BlockLayout:
    """`block_rows` holds the rows of each block, in stored order; `row_bytes` is a row's size in memory."""

    def __init__(self, block_rows: Sequence[int], row_bytes: int) -> None:
        self.row_bytes = row_bytes
        self.part_rows = max(1, PART_BYTES // row_bytes)
        self._starts = [0, *accumulate(block_rows)]
        self.rows = self._starts[-1]

    def pieces(self, rows: range) -> Iterator[BlockSlice]:
        """One piece for each block that these rows lie in."""
        position = rows.start
        while position < rows.stop:
            block = bisect_right(self._starts, position) - 1
            first, stop = self._starts[block], min(self._starts[block + 1], rows.stop)
            yield BlockSlice(block, position - first, stop - first)
            position = stop

    def rows_of(self, piece: BlockSlice) -> range:
        first = self._starts[piece.block]
        return range(first + piece.start, first + piece.stop)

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
