"""One pass over a dataset: which rows each stream reads, in what order, and how a window is shuffled."""

import hashlib
from typing import Any

import numpy as np

from airflow_torch.loading.block_layout import BlockLayout, BlockSlice, slice_ranges

# What a random draw is for. The numbers are part of the order, which a saved state depends on.
BLOCK_ORDER, ROW_ORDER, STEP_ORDER, LEFT_OUT, ROW_SHIFTS, DRAWN_ROWS = range(6)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # of 2**64
_GOLDEN_SHARE = float(_GOLDEN_RATIO) / 2**64
_ZONE_BLOCKS, _ZONE_STREAMS, _LEAST_ZONES = 8, 64, 4
_PERIODS = 4  # of a pass. More would leave a rank's blocks less evenly spread


class Randomness:
    """Call it with a purpose. The generator that it returns is good until the next call."""

    def __init__(self, seed: int, *keys: int) -> None:
        self._keys = (seed % 2**64, *keys)
        # NumPy keeps RandomState's output the same in every release, as a resume needs; not so Generator's.
        self._bits = np.random.PCG64(0)
        self._generator = np.random.RandomState(self._bits)

    def __call__(self, *purpose: int) -> np.random.RandomState:
        # Setting a state takes a tenth of the time of making a generator.
        seed = hashlib.sha256(repr((*self._keys, *purpose)).encode()).digest()
        state: Any = {"state": int.from_bytes(seed[:16]), "inc": int.from_bytes(seed[16:]) | 1}
        self._bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
        return self._generator

    def for_thread(self) -> "Randomness":
        return Randomness(*self._keys)


class StoredOrder:
    """Each stream reads one range of the `kept` rows from its top. `totals` has the rows of each."""

    def __init__(
        self, layout: BlockLayout, kept: list[range], totals: np.ndarray, random: Randomness
    ) -> None:
        self._layout, self._kept, self._totals, self._random = layout, kept, totals, random
        self._starts = totals.cumsum() - totals

    def pieces(self, stream: int) -> list[BlockSlice]:
        return [part for piece in self._blocks(stream) for part in self._layout.parts(piece)]

    def positions(self, lanes: range, rows: np.ndarray, step: int) -> np.ndarray:
        """The order in which steps take the rows of a window that has so many of each lane, end to end."""
        return np.arange(rows.sum())

    def _blocks(self, stream: int) -> list[BlockSlice]:
        start = int(self._starts[stream])
        ranges = slice_ranges(self._kept, start, start + int(self._totals[stream]))
        return [piece for rows in ranges for piece in self._layout.pieces(rows)]


class ScatteredOrder(StoredOrder):
    """Neighbouring streams have blocks from all over the dataset, the same in every epoch and for any seed.

    So a rank's batches are mixed even if the rows are sorted, and a node's cache holds only its share.
    """

    def __init__(
        self, layout: BlockLayout, kept: list[range], totals: np.ndarray, random: Randomness
    ) -> None:
        blocks = layout.rows // layout.block_rows
        order = _scattered(len(layout))
        if blocks >= len(totals) // 2:
            order = _spread_over_time(order, layout, len(totals))
        super().__init__(layout.reordered(order), kept, totals, random)
        by_place = np.arange(len(totals))
        if blocks < len(totals):
            # Streams share blocks, so neighbours must be parted. Within zones, for a node to need only some.
            most = min(blocks // _ZONE_BLOCKS, max(_LEAST_ZONES, len(totals) // _ZONE_STREAMS))
            zones = np.array_split(by_place, 1 << max(0, most.bit_length() - 1))
            by_place = np.concatenate([zone[_scattered(len(zone)).argsort()] for zone in zones])
        self._places = by_place.argsort().tolist()
        self._starts = (totals[by_place].cumsum() - totals[by_place])[self._places]
        # Drawn for all blocks at once, as a draw for each stream takes too long.
        *draws, self._turn = random(BLOCK_ORDER).random_sample(2 * len(layout) + 1).tolist()
        self._ranks, self._cuts = (
            dict(zip(layout.rows_by_block, draws[at::2], strict=True)) for at in (0, 1)
        )

    def pieces(self, stream: int) -> list[BlockSlice]:
        blocks, pieces = self._blocks(stream), []
        # The blocks at its ends are its neighbours' too, which come to them at the same time.
        blocks[1:-1] = sorted(blocks[1:-1], key=lambda piece: self._ranks[piece.block])
        for block, start, stop in blocks[:: -1 if self._places[stream] % 2 == (self._turn < 0.5) else 1]:
            cut = start + int((self._cuts[block] + stream * _GOLDEN_SHARE) % 1 * (stop - start))
            parts = self._layout.parts(BlockSlice(block, cut, stop))
            parts += self._layout.parts(BlockSlice(block, start, cut))
            if len(parts) > 3:
                self._random(BLOCK_ORDER, stream, block).shuffle(parts)
            pieces += parts
        return pieces

    def positions(self, lanes: range, rows: np.ndarray, step: int) -> np.ndarray:
        # Lanes of one size share a permutation, each with a shift of its own: a call for each takes too long.
        shifts = self._random(ROW_SHIFTS, step).random_sample(lanes.stop)[lanes.start :]
        firsts, found = rows.cumsum() - rows, [rows[:0]] * len(rows)
        for size in set(rows.tolist()) - {0}:
            (alike,) = (rows == size).nonzero()
            twice = np.tile(self._random(ROW_ORDER, step, size).permutation(size), 2)
            shifted = np.lib.stride_tricks.sliding_window_view(twice, size)[
                (shifts[alike] * size).astype(int)
            ]
            shifted += firsts[alike, None]
            if len(alike) == len(rows):
                return shifted.ravel()
            for lane, order in zip(alike.tolist(), shifted, strict=True):
                found[lane] = order
        return np.concatenate(found)


class Version1Order(StoredOrder):
    """To finish an epoch whose position was saved in version 1. A lane has one range of rows."""

    def pieces(self, stream: int) -> list[BlockSlice]:
        blocks: Any = [self._layout.parts(piece) for piece in self._blocks(stream)]
        random = self._random(BLOCK_ORDER, stream)
        random.shuffle(blocks)
        for parts in blocks:
            random.shuffle(parts)
        return [part for parts in blocks for part in parts]

    def positions(self, lanes: range, rows: np.ndarray, step: int) -> np.ndarray:
        each = zip(lanes, rows.tolist(), rows.cumsum() - rows, strict=True)
        return np.concatenate(
            [self._random(ROW_ORDER, lane, step).permutation(n) + at for lane, n, at in each]
        )


def _spread_over_time(scattered: np.ndarray, layout: BlockLayout, streams: int) -> np.ndarray:
    """The blocks that are read in one period of a pass are one stretch of `scattered`.

    Otherwise, with a block or two for each stream, an epoch could drift from a table's old days to its new.
    """
    sizes, order = list(layout.rows_by_block.values()), scattered.tolist()
    cursors = [period * len(order) // _PERIODS for period in range(_PERIODS)]
    taken: dict[int, None] = {}
    row = layout.block_rows // 2
    while len(taken) < len(order):
        # Every other stream reads backwards.
        period = row * streams * _PERIODS // layout.rows % (2 * _PERIODS)
        period = min(period, 2 * _PERIODS - 1 - period)
        while (block := order[cursors[period] % len(order)]) in taken:
            cursors[period] += 1
        taken[block], row = None, row + sizes[block]
    return np.array(list(taken))


def _scattered(count: int) -> np.ndarray:
    """The numbers up to `count`, in an order of which any stretch is spread evenly over them all."""
    return (np.arange(count, dtype=np.uint64) * _GOLDEN_RATIO).argsort()
