"""The lane plan: which rows a rank hands out at each step. It is pure, and reads nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.layout import Layout, Piece, skip_rows, slice_ranges
from airflow_torch.loading.schedule import LANES, Schedule, check_batch_size, new_schedule

# What one lane adds to a window. Sixteen of them still fit a server's L3 cache, where gathering is fast.
LANE_WINDOW_BYTES = 3 << 19
LANE_WINDOW_ROWS = 1 << 14

_BLOCK_ORDER, _ROW_ORDER = range(2)


@dataclass(frozen=True)
class Plan:
    """All that decides the order of rows, but for the epoch. A saved state holds it."""

    shuffle: bool
    seed: int
    schedule: Schedule
    window_steps: int
    # Unshuffled only: (world size, steps) of each earlier stretch of this epoch.
    stretches: tuple[tuple[int, int], ...] = ()

    @property
    def first_step(self) -> int:
        """The step of the epoch at which `schedule` begins."""
        return sum(steps for _, steps in self.stretches)

    @property
    def steps(self) -> int:
        return self.first_step + self.schedule.steps


class Window(NamedTuple):
    """Some steps of one rank: the next rows of each of its lanes, end to end, and the batches in them."""

    lane_rows: list[int]
    batches: list[np.ndarray]  # for each step, positions among the window's rows
    global_rows: list[int]  # for each step


def new_plan(layout: Layout, global_batch_size: int, world_size: int, *, shuffle: bool, seed: int) -> Plan:
    schedule = new_schedule(layout.rows, global_batch_size, world_size, shuffle=shuffle)
    lane_rows = min(LANE_WINDOW_BYTES // layout.row_bytes, LANE_WINDOW_ROWS)
    window_steps = max(1, lane_rows * max(LANES, schedule.lanes) // global_batch_size)
    return Plan(shuffle, seed, schedule, window_steps)


def restarted(plan: Plan, layout: Layout, world_size: int) -> Plan:
    """The plan for an epoch that begins at its top."""
    if plan.shuffle:
        return plan
    return new_plan(layout, plan.schedule.global_batch_size, world_size, shuffle=False, seed=plan.seed)


def resized(plan: Plan, step: int, world_size: int) -> Plan:
    """The plan by which `world_size` ranks go on from a step."""
    schedule = plan.schedule
    if plan.shuffle:
        if schedule.owners(world_size) is None:
            most = max(size for size in range(1, schedule.lanes + 1) if schedule.owners(size))
            raise ConfigurationError(
                f"The saved run cannot go on with {world_size} ranks: it has {schedule.lanes} lanes, and its "
                f"smallest global batch has {min(size for _, size in schedule.runs)} rows. "
                f"Resume with at most {most} ranks, or start a new run."
            )
        return plan
    check_batch_size(schedule.global_batch_size, world_size)
    if world_size == schedule.lanes or step == plan.steps:
        return plan
    # Each rank reads in order, so what is left must be cut anew.
    done = step - plan.first_step
    left = schedule.rows - schedule.taken(range(schedule.lanes), done)
    if left < world_size:
        raise ConfigurationError(
            f"The saved epoch has {left} rows left, too few to give a batch to each of {world_size} ranks. "
            f"Resume with at most {left} ranks, or from another checkpoint."
        )
    return replace(
        plan,
        schedule=new_schedule(left, schedule.global_batch_size, world_size, shuffle=False),
        stretches=(*plan.stretches, (schedule.lanes, done)) if done else plan.stretches,
    )


class RankPlan:
    """What one rank does from a step to the end of an epoch. At least one step must be left."""

    def __init__(self, plan: Plan, layout: Layout, epoch: int, step: int, rank: int, world_size: int) -> None:
        owners = plan.schedule.owners(world_size)
        assert owners is not None, "new_plan and resized refuse such a world size"
        self.window_steps = plan.window_steps
        self.steps_left = plan.steps - step
        self._plan = plan
        self._schedule = plan.schedule
        self._layout = layout
        self._epoch = epoch
        self._lanes = owners[rank]
        self._step = step - plan.first_step
        # Rows are shuffled within a window, so reading begins where the step's window does.
        self._start = self._step - (self._step % plan.window_steps if plan.shuffle else 0)

    def pieces(self) -> list[list[Piece]]:
        """For each of the rank's lanes, what it has yet to read, in order."""
        return [
            skip_rows(self._lane_pieces(lane), self._schedule.taken(range(lane, lane + 1), self._start))
            for lane in self._lanes
        ]

    def windows(self) -> Iterator[Window]:
        for start in range(self._start, self._schedule.steps, self.window_steps):
            window = self._window(start)
            done = max(0, self._step - start)
            yield Window(window.lane_rows, window.batches[done:], window.global_rows[done:])

    def _lane_pieces(self, lane: int) -> list[Piece]:
        extent = self._schedule.extent(lane)
        ranges = slice_ranges(self._unread(), extent.start, extent.stop)
        blocks = [self._layout.parts(piece) for rows in ranges for piece in self._layout.pieces(rows)]
        if self._plan.shuffle:
            random = self._random(_BLOCK_ORDER, lane)
            random.shuffle(blocks)
            for parts in blocks:
                random.shuffle(parts)
        return [part for parts in blocks for part in parts]

    def _unread(self) -> list[range]:
        """The rows that earlier stretches of this epoch left."""
        unread = [range(self._layout.rows)]
        for world_size, steps in self._plan.stretches:
            rows = sum(map(len, unread))
            earlier = new_schedule(rows, self._schedule.global_batch_size, world_size, shuffle=False)
            rests = [earlier.extent(i)[earlier.taken(range(i, i + 1), steps) :] for i in range(world_size)]
            unread = [part for rest in rests for part in slice_ranges(unread, rest.start, rest.stop)]
        return unread

    def _window(self, start: int) -> Window:
        runs = self._schedule.runs_between(start, start + self.window_steps)
        lane_rows: list[int] = []
        tables: list[list[np.ndarray]] = [[] for _ in runs]  # by run, then lane: (steps, the lane's share)
        for lane in self._lanes:
            shapes = [(steps, self._schedule.share(size, range(lane, lane + 1))) for steps, size in runs]
            rows = sum(steps * share for steps, share in shapes)
            order = self._row_order(lane, start, rows) + sum(lane_rows)
            lane_rows.append(rows)
            for table, (steps, share) in zip(tables, shapes, strict=True):
                table.append(order[: steps * share].reshape(steps, share))
                order = order[steps * share :]
        batches = [batch for table in tables for batch in np.hstack(table)]
        return Window(lane_rows, batches, [size for steps, size in runs for _ in range(steps)])

    def _row_order(self, lane: int, start: int, rows: int) -> np.ndarray:
        return (
            self._random(_ROW_ORDER, lane, start).permutation(rows) if self._plan.shuffle else np.arange(rows)
        )

    def _random(self, *purpose: int) -> np.random.RandomState:
        # NumPy keeps RandomState's output the same in every release, as a resume needs; not so Generator's.
        seeds = np.random.SeedSequence(self._plan.seed % 2**64, spawn_key=(self._epoch, *purpose))
        return np.random.RandomState(np.random.PCG64(seeds))
