"""All that decides the order of an epoch's rows. It is pure, and reads nothing.

A global batch is a row of *slots*, and a rank takes neighbouring ones, so any number of ranks sees the same
global batches. The slots are divided among *lanes*, up to one each. A lane draws on one or more *streams*,
each of which reads its own blocks one after the other. A *window* is the rows of some consecutive steps,
which are in memory together; each lane shuffles its part of it.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.block_layout import BlockLayout, slice_ranges
from airflow_torch.loading.schedule import Schedule, check_batch_size, new_schedule, rows_by_lane

# The places in a dataset on which a global batch draws. Each of 8 ranks then has 32 of them.
STREAMS = 256
# The blocks that a rank's streams hold in memory. Large blocks lie in temporary files, which may take more.
OPEN_BYTES = 256 << 20
_OPEN_BYTES_ON_DISK = 1 << 30
_LEAST_STREAM_ROWS = 8

# A window has this many parts, or one for each rank. They fit a server's L3 cache, where gathering is fast.
WINDOW_PARTS = 16
WINDOW_PART_BYTES = 3 << 19
WINDOW_PART_ROWS = 1 << 14


class Width(NamedTuple):
    """How widely a dataset is read."""

    lanes: int
    streams: int = 1  # of each lane


class EpochSegment(NamedTuple):
    """An earlier part of an unshuffled epoch, after which the rest was cut anew."""

    world_size: int
    steps: int
    least_rows: int


@dataclass(frozen=True)
class Sampling:
    """What the user has chosen about which rows come, and in what order."""

    shuffle: bool = True
    # The list column by whose lengths the rows of a window are dealt to its steps.
    bucket_by: str | None = None
    drop_last: bool = False
    balance: str | None = None
    weights: str | None = None
    mix: tuple[float, ...] = ()  # each dataset's share


@dataclass(frozen=True)
class EpochPlan:
    """It is the same for every epoch, and a saved state holds it."""

    sampling: Sampling
    seed: int
    schedule: Schedule
    widths: tuple[Width, ...]  # of each dataset in a mix. Unshuffled, a lane is a rank's range of rows
    window_steps: int
    # After a change of the world size, these two last until the epoch ends.
    segments: tuple[EpochSegment, ...] = ()
    joins: tuple[int, ...] = ()  # for each of the last steps, how many of the schedule's it is made of
    has_version_1_order: bool = False

    def left_out(self, rows: int) -> int:
        """How many of a split's rows an epoch goes without."""
        return rows % self.schedule.global_batch_size if self.sampling.drop_last else 0

    def rows(self, stored: int) -> int:
        """In an epoch, on all ranks together."""
        return self.schedule.rows if self.sampling.mix else stored - self.left_out(stored)

    @property
    def first_step(self) -> int:
        """The step of the epoch at which `schedule` begins."""
        return sum(segment.steps for segment in self.segments)

    @property
    def steps(self) -> int:
        return self.first_step + self.schedule.steps - sum(self.joins) + len(self.joins)

    def scheduled_step(self, step: int) -> int:
        """The step of `schedule` with which this one begins."""
        joined = self.joins[: max(0, step - self.steps + len(self.joins))]
        return step - self.first_step + sum(joined) - len(joined)


def new_plan(
    layouts: list[BlockLayout], size: int, world_size: int, sampling: Sampling, seed: int
) -> EpochPlan:
    """`layouts` has each dataset of a mix, and otherwise one. `size` is the global batch size."""
    rows = sum(layout.rows for layout in layouts)
    if sampling.drop_last:
        rows -= rows % size
    elif sampling.mix:
        rows += -rows % size
    # With half a batch in the last step, more ranks could go on with the very same steps.
    schedule = new_schedule(rows, size, world_size, size // 2 if sampling.shuffle else 0)
    widths = tuple(
        _new_width(layout, int(share * size), world_size, sampling) if sampling.shuffle else Width(world_size)
        for layout, share in zip(layouts, sampling.mix or [1], strict=True)
    )
    row_bytes = max(layout.row_bytes for layout in layouts)
    return EpochPlan(sampling, seed, schedule, widths, _window_steps(row_bytes, size, world_size))


def version_1_plan(plan: EpochPlan, layout: BlockLayout, world_size: int) -> EpochPlan:
    """For a position that was saved as only a count of steps, when states had version 1."""
    rows, size, steps = layout.rows, plan.schedule.global_batch_size, plan.schedule.steps
    lanes = min(_next_multiple(WINDOW_PARTS, world_size), size) if plan.sampling.shuffle else world_size
    if Schedule(rows, size, steps, lanes).smallest_step < world_size:
        lanes = min(lanes, rows // steps)
    window_steps = _window_steps(layout.row_bytes, size, lanes)
    schedule = Schedule(rows, size, steps, lanes)
    return EpochPlan(
        plan.sampling, plan.seed, schedule, (Width(lanes),), window_steps, has_version_1_order=True
    )


def plan_for_new_epoch(plan: EpochPlan, layouts: list[BlockLayout], world_size: int) -> EpochPlan:
    """The plan for an epoch that begins at its top."""
    if plan.sampling.shuffle and not plan.has_version_1_order:
        return _join_short_steps(replace(plan, joins=()), 0, world_size)
    return new_plan(layouts, plan.schedule.global_batch_size, world_size, plan.sampling, plan.seed)


def plan_for_world_size(plan: EpochPlan, step: int, world_size: int) -> EpochPlan:
    """The plan by which `world_size` ranks go on from a step."""
    schedule = plan.schedule
    check_batch_size(schedule.global_batch_size, world_size)
    if step == plan.steps:
        return plan
    done = plan.scheduled_step(step)
    left = sum(steps * size for steps, size in schedule.groups_between(done, schedule.steps))
    if left < world_size:
        raise ConfigurationError(
            f"The saved epoch has {left} rows left, too few to give a batch to each of {world_size} ranks. "
            f"Resume with at most {left} ranks, or from another checkpoint."
        )
    if plan.sampling.shuffle:
        return _join_short_steps(plan, step, world_size)
    # Each rank reads in order, so what is left must be cut anew.
    rest, before = new_schedule(left, schedule.global_batch_size, world_size), plan.widths[0].lanes
    if world_size == before and not schedule.smallest_step < 2 * world_size <= rest.smallest_step:
        return plan
    segments = (*plan.segments, EpochSegment(before, done, schedule.least_rows)) if done else plan.segments
    return replace(plan, schedule=rest, widths=(Width(world_size),), segments=segments)


def unread_rows(plan: EpochPlan, rows: range) -> list[range]:
    """Those that the earlier segments of this epoch have left."""
    unread, size = [rows], plan.schedule.global_batch_size
    for world_size, done, least_rows in plan.segments:
        earlier = replace(new_schedule(sum(map(len, unread)), size, world_size), least_rows=least_rows)
        totals = rows_by_lane(earlier.step_groups, world_size)
        starts = totals.cumsum() - totals + rows_by_lane(earlier.groups_between(0, done), world_size)
        rests = zip(starts.tolist(), totals.cumsum().tolist(), strict=True)
        unread = [part for start, stop in rests for part in slice_ranges(unread, start, stop)]
    return unread


def _join_short_steps(plan: EpochPlan, step: int, world_size: int) -> EpochPlan:
    """Steps with too few rows for so many ranks, which only the last can be, are taken together."""
    schedule, first = plan.schedule, plan.scheduled_step(step)
    enough = 2 * world_size if schedule.global_batch_size >= 4 * world_size else world_size
    short = sum(steps for steps, size in schedule.step_groups if size < enough)
    if not (short or plan.joins):
        return plan
    start = max(first, schedule.steps - short - 1)
    joins: list[int] = []
    steps = rows = 0
    for size in schedule.sizes_between(start, schedule.steps)[::-1].tolist():
        steps, rows = steps + 1, rows + size
        if rows >= enough:
            joins, steps, rows = [steps, *joins], 0, 0
    joins = [steps + sum(joins[:1]), *joins[1:]]
    done = plan.joins[: max(0, step - plan.steps + len(plan.joins))]
    return replace(plan, joins=(*done, *[1] * (start - first if done else 0), *joins))


def _new_width(layout: BlockLayout, slots: int, world_size: int, sampling: Sampling) -> Width:
    """Up to 16 ranks, the usual dataset has the same lanes at any world size, and so the same order."""
    streams = STREAMS if world_size <= WINDOW_PARTS else world_size * STREAMS // 8
    room = _OPEN_BYTES_ON_DISK if layout.is_large(layout.block_rows) else OPEN_BYTES
    if layout.rows * layout.row_bytes > room:
        blocks = 2 ** round(math.log2(room / (layout.block_rows * layout.row_bytes)))
        streams = min(streams, int(max(WINDOW_PARTS, max(8, blocks) * world_size)))
    streams = max(1, min(streams, layout.rows // _LEAST_STREAM_ROWS))
    # A lane sorts its own rows by length, which takes many of them.
    most = _next_multiple(WINDOW_PARTS, world_size) if sampling.bucket_by else streams
    count = max(1, min(streams, slots, most))
    return Width(count, streams // count)


def _window_steps(row_bytes: int, size: int, parts: int) -> int:
    return max(1, min(WINDOW_PART_BYTES // row_bytes, WINDOW_PART_ROWS) * max(WINDOW_PARTS, parts) // size)


def _next_multiple(least: int, factor: int) -> int:
    return -(-least // factor) * factor
