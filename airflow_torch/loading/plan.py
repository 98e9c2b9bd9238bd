"""Which rows a rank gets at each step. It is pure, and reads nothing.

A *lane* is one of the contiguous ranges, usually 16, into which a split's rows are cut. Every global batch
takes about as many rows from each lane, and each rank reads some neighbouring lanes. So the global batches
do not depend on the number of ranks. A *window* is the rows of some consecutive steps, which are in memory
together and are shuffled among themselves.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.block_layout import BlockLayout, BlockSlice, skip_rows, slice_ranges
from airflow_torch.loading.schedule import LANES, Schedule, base_schedule, check_batch_size, new_schedule

# What one lane adds to a window. Sixteen of them still fit a server's L3 cache, where gathering is fast.
LANE_WINDOW_BYTES = 3 << 19
LANE_WINDOW_ROWS = 1 << 14

_BLOCK_ORDER, _ROW_ORDER, _STEP_ORDER, _LEFT_OUT = range(4)


class EpochSegment(NamedTuple):
    """An earlier part of an unshuffled epoch, after which the rest was cut anew."""

    world_size: int
    steps: int
    has_resized_steps: bool


@dataclass(frozen=True)
class EpochPlan:
    """All that decides the order of rows, but for the epoch. A saved state holds it."""

    shuffle: bool
    seed: int
    schedule: Schedule
    window_steps: int
    segments: tuple[EpochSegment, ...] = ()
    # Shuffled only: the list column by whose lengths the rows of a window are dealt to its steps.
    bucket_by: str | None = None
    drop_last: bool = False

    def left_out(self, rows: int) -> int:
        """How many of a split's rows an epoch goes without."""
        return rows % self.schedule.global_batch_size if self.drop_last else 0

    @property
    def first_step(self) -> int:
        """The step of the epoch at which `schedule` begins."""
        return sum(segment.steps for segment in self.segments)

    @property
    def steps(self) -> int:
        return self.first_step + self.schedule.steps


class Window(NamedTuple):
    """What some steps of one rank draw on: the next rows of each of its lanes, end to end."""

    start: int  # its first step
    stop: int
    lane_rows: list[int]


class StepGroup(NamedTuple):
    """Neighbouring steps of one size."""

    positions: np.ndarray  # (steps, the rank's rows), among the window's rows
    global_rows: int
    first_step: int  # in the epoch
    first_slot: int  # where the rank's rows begin in the global batch


def new_plan(
    layout: BlockLayout,
    global_batch_size: int,
    world_size: int,
    *,
    shuffle: bool,
    seed: int,
    bucket_by: str | None = None,
    drop_last: bool = False,
) -> EpochPlan:
    rows = layout.rows - (layout.rows % global_batch_size if drop_last else 0)
    schedule = new_schedule(rows, global_batch_size, world_size, shuffle=shuffle)
    lane_rows = min(LANE_WINDOW_BYTES // layout.row_bytes, LANE_WINDOW_ROWS)
    window_steps = max(1, lane_rows * max(LANES, schedule.lanes) // global_batch_size)
    return EpochPlan(shuffle, seed, schedule, window_steps, bucket_by=bucket_by, drop_last=drop_last)


def plan_for_new_epoch(plan: EpochPlan, layout: BlockLayout, world_size: int) -> EpochPlan:
    """The plan for an epoch that begins at its top."""
    if plan.shuffle:
        return _shuffled_from(plan, 0, world_size)
    size = plan.schedule.global_batch_size
    return new_plan(layout, size, world_size, shuffle=False, seed=plan.seed, drop_last=plan.drop_last)


def plan_for_world_size(plan: EpochPlan, step: int, world_size: int) -> EpochPlan:
    """The plan by which `world_size` ranks go on from a step."""
    schedule = plan.schedule
    if plan.shuffle:
        if schedule.lanes_by_rank(world_size) is None:
            most = max(size for size in range(1, schedule.lanes + 1) if schedule.lanes_by_rank(size))
            raise ConfigurationError(
                f"The saved run cannot go on with {world_size} ranks: it has {schedule.lanes} lanes, and its "
                f"smallest global batch has {min(size for _, size in schedule.step_groups)} rows. "
                f"Resume with at most {most} ranks, or start a new run."
            )
        return _shuffled_from(plan, step, world_size)
    check_batch_size(schedule.global_batch_size, world_size)
    done, is_same = step - plan.first_step, world_size == schedule.lanes
    if step == plan.steps or (is_same and not schedule.has_single_row_batch(world_size, done)):
        return plan
    # Each rank reads in order, so what is left must be cut anew.
    left = schedule.rows - schedule.rows_before(range(schedule.lanes), done)
    if left < world_size:
        raise ConfigurationError(
            f"The saved epoch has {left} rows left, too few to give a batch to each of {world_size} ranks. "
            f"Resume with at most {left} ranks, or from another checkpoint."
        )
    rest = new_schedule(left, schedule.global_batch_size, world_size, shuffle=False)
    if is_same and rest.has_single_row_batch(world_size):
        return plan
    segment = EpochSegment(schedule.lanes, done, bool(schedule.last_steps))
    return replace(plan, schedule=rest, segments=(*plan.segments, segment) if done else plan.segments)


def _shuffled_from(plan: EpochPlan, step: int, world_size: int) -> EpochPlan:
    """The same order of rows, with no batch of one row where that can be had."""
    # A row from every lane at a time, so that each lane keeps its rows.
    schedule = plan.schedule.without_single_row_batches(world_size, step, rows_per_move=plan.schedule.lanes)
    if step == 0 and schedule.has_single_row_batch(
        world_size
    ):  # before an epoch begins, the lanes may change
        fresh = new_schedule(schedule.rows, schedule.global_batch_size, world_size, shuffle=True)
        schedule = schedule if fresh.has_single_row_batch(world_size) else fresh
    return replace(plan, schedule=schedule)


class RankPlan:
    """What one rank does from a step to the end of an epoch. At least one step must be left."""

    def __init__(
        self, plan: EpochPlan, layout: BlockLayout, epoch: int, step: int, rank: int, world_size: int
    ) -> None:
        lanes_by_rank = plan.schedule.lanes_by_rank(world_size)
        assert lanes_by_rank is not None, "no plan is made for such a world size"
        self.window_steps = plan.window_steps
        self.bucket_by = plan.bucket_by
        self.steps_left = plan.steps - step
        self._plan = plan
        self._schedule = plan.schedule
        # Resizing the last steps moves only the cuts between them: rows are put in order as without it.
        self._ordering = replace(plan.schedule, last_steps=()) if plan.shuffle else plan.schedule
        # So the windows that those steps span are read as one, and rows may move between them.
        last_cut = plan.schedule.steps - max(1, len(plan.schedule.last_steps))
        self._last_window = last_cut - last_cut % plan.window_steps
        self._left_out = plan.left_out(layout.rows)
        self._layout = layout
        self._epoch = epoch
        self._lanes = lanes_by_rank[rank]
        # NumPy keeps RandomState's output the same in every release, as a resume needs; not so Generator's.
        self._bits = np.random.PCG64(0)
        self._generator = np.random.RandomState(self._bits)
        self._step = step - plan.first_step
        # Rows are shuffled within a window, so reading begins where the step's window does.
        window = min(self._step - self._step % plan.window_steps, self._last_window)
        self._start = window if plan.shuffle else self._step

    @property
    def row_range(self) -> range | None:
        """Where the rank's rows lie in every epoch; None while earlier segments have left holes in them."""
        if self._plan.segments:
            return None
        first, last = self._schedule.row_range(self._lanes[0]), self._schedule.row_range(self._lanes[-1])
        return range(first.start, last.stop + self._left_out)

    def pieces(self) -> list[list[BlockSlice]]:
        """For each of the rank's lanes, what it has yet to read, in order."""
        return [
            skip_rows(self._lane_pieces(lane), self._schedule.rows_before(range(lane, lane + 1), self._start))
            for lane in self._lanes
        ]

    def windows(self) -> Iterator[Window]:
        start = self._start
        while start < self._schedule.steps:
            is_last = self._plan.shuffle and start == self._last_window
            stop = self._schedule.steps if is_last else start + self.window_steps
            step_groups = self._schedule.step_groups_between(start, stop)
            lane_groups = (self._lane_step_groups(lane, step_groups) for lane in self._lanes)
            yield Window(
                start,
                stop,
                [sum(steps * rows_per_step for steps, rows_per_step in lane) for lane in lane_groups],
            )
            start = stop

    def steps(self, window: Window, lengths: np.ndarray | None = None) -> list[StepGroup]:
        """The window's steps that are still to come. Given its rows' lengths, a step gets similar ones."""
        step_groups = self._schedule.step_groups_between(window.start, window.stop)
        shapes = [(steps, self._schedule.rows_per_step(size, self._lanes)) for steps, size in step_groups]
        tables = [np.empty(shape, np.int64) for shape in shapes]
        filled = [0] * len(step_groups)
        for lane, order in zip(self._lanes, self._orders(window, lengths), strict=True):
            for group, (steps, rows_per_step) in enumerate(self._lane_step_groups(lane, step_groups)):
                part, order = order[: steps * rows_per_step], order[steps * rows_per_step :]
                tables[group][:, filled[group] : filled[group] + rows_per_step] = part.reshape(
                    steps, rows_per_step
                )
                filled[group] += rows_per_step
        left, done = [], self._step - window.start
        for table, (steps, size) in zip(tables, step_groups, strict=True):
            if done < steps:
                step = self._plan.first_step + self._step - min(0, done)
                slot = self._schedule.rows_per_step(size, range(self._lanes.start))
                left.append(StepGroup(table[max(0, done) :], size, step, slot))
            done -= steps
        return left

    def _orders(self, window: Window, lengths: np.ndarray | None) -> Iterator[np.ndarray]:
        """For each lane, its positions among the window's rows, in the order in which steps take them."""
        starts = range(window.start, window.stop, self.window_steps)
        step_groups = {
            start: self._ordering.step_groups_between(start, start + self.window_steps) for start in starts
        }
        # The same for every lane, so that a step is short or long on all ranks at once.
        step_order = {
            start: self._random(_STEP_ORDER, start).permutation(sum(steps for steps, _ in step_groups[start]))
            for start in (starts if lengths is not None else ())
        }
        first = 0
        for lane in self._lanes:
            parts = []
            for start in starts:
                lane_groups = self._lane_step_groups(lane, step_groups[start])
                order = (
                    self._row_order(
                        lane, start, sum(steps * rows_per_step for steps, rows_per_step in lane_groups)
                    )
                    + first
                )
                parts.append(
                    order if lengths is None else _bucketed(order, lengths, lane_groups, step_order[start])
                )
                first += len(order)
            yield parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _lane_pieces(self, lane: int) -> list[BlockSlice]:
        extent = self._schedule.row_range(lane)
        ranges = slice_ranges(self._unread(), extent.start, extent.stop)
        blocks = [self._layout.parts(piece) for rows in ranges for piece in self._layout.pieces(rows)]
        if self._plan.shuffle:
            random = self._random(_BLOCK_ORDER, lane)
            random.shuffle(blocks)
            for parts in blocks:
                random.shuffle(parts)
        return [part for parts in blocks for part in parts]

    def _unread(self) -> list[range]:
        """The rows of this epoch that its earlier segments left."""
        unread = self._kept()
        for world_size, steps, has_resized_steps in self._plan.segments:
            rows, make = sum(map(len, unread)), new_schedule if has_resized_steps else base_schedule
            earlier = make(rows, self._schedule.global_batch_size, world_size, shuffle=False)
            rests = [
                earlier.row_range(i)[earlier.rows_before(range(i, i + 1), steps) :] for i in range(world_size)
            ]
            unread = [part for rest in rests for part in slice_ranges(unread, rest.start, rest.stop)]
        return unread

    def _kept(self) -> list[range]:
        """All rows but those that `drop_last` leaves out: the last, or when shuffling others each epoch."""
        rows, left_out = self._layout.rows, self._left_out
        if not (left_out and self._plan.shuffle):
            return [range(rows - left_out)]
        # The gap may wrap around the end, so every row is as likely to be in it.
        gap = int(self._random(_LEFT_OUT).randint(rows, dtype=np.int64))
        return [range(max(0, gap + left_out - rows), gap), range(gap + left_out, rows)]

    def _lane_step_groups(self, lane: int, step_groups: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """For each group of steps, (steps, the rows that the lane gives to each)."""
        return [
            (steps, self._schedule.rows_per_step(size, range(lane, lane + 1))) for steps, size in step_groups
        ]

    def _row_order(self, lane: int, start: int, rows: int) -> np.ndarray:
        return (
            self._random(_ROW_ORDER, lane, start).permutation(rows) if self._plan.shuffle else np.arange(rows)
        )

    def _random(self, *purpose: int) -> np.random.RandomState:
        """Good until the next call. Setting a state takes a tenth of the time of making a generator."""
        seed = hashlib.sha256(repr((self._plan.seed % 2**64, self._epoch, *purpose)).encode()).digest()
        state: Any = {"state": int.from_bytes(seed[:16]), "inc": int.from_bytes(seed[16:]) | 1}
        self._bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
        return self._generator


def _bucketed(
    order: np.ndarray, lengths: np.ndarray, lane_groups: list[tuple[int, int]], step_order: np.ndarray
) -> np.ndarray:
    """Deal a lane's rows to its steps: the shortest to step `step_order[0]`, and so on."""
    sizes = np.repeat(
        [rows_per_step for _, rows_per_step in lane_groups], [steps for steps, _ in lane_groups]
    )
    firsts, dealt = (np.cumsum(sizes) - sizes)[step_order], sizes[step_order]
    places = np.repeat(firsts - (np.cumsum(dealt) - dealt), dealt) + np.arange(len(order))
    keys = lengths[order]
    keys = keys.astype(np.min_scalar_type(keys.max(initial=0)))  # 16 bits are sorted by radix
    bucketed = np.empty_like(order)
    bucketed[places] = order[keys.argsort(kind="stable")]
    return bucketed
