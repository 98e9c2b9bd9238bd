"""A rank's part of one pass over one dataset: the lanes that it reads, and where their rows go."""

from typing import NamedTuple

import numpy as np

from airflow_torch.loading.block_layout import BlockLayout, BlockSlice, skip_rows
from airflow_torch.loading.mixing import MixedPass
from airflow_torch.loading.orders import (
    DRAWN_ROWS,
    LEFT_OUT,
    Randomness,
    ScatteredOrder,
    StoredOrder,
    Version1Order,
)
from airflow_torch.loading.plan import EpochPlan, unread_rows
from airflow_torch.loading.schedule import Schedule, rows_by_lane


class Pass:
    """An epoch is one pass. In a mix, each dataset makes its own, which take no notice of epochs.

    `first_step` is the epoch's step at which `schedule` begins, and may be negative.
    """

    def __init__(
        self,
        plan: EpochPlan,
        dataset: int,
        layout: BlockLayout,
        schedule: Schedule | MixedPass,
        first_step: int,
        lanes: range,
        random: Randomness,
    ) -> None:
        self.dataset, self.random, self.lanes = dataset, random, lanes
        self.steps = range(first_step, first_step + schedule.steps)
        self.is_drawn = bool(plan.sampling.balance or plan.sampling.weights)
        self.layout = layout.drawn(random(DRAWN_ROWS).random_sample()) if self.is_drawn else layout
        self._schedule = schedule
        self._lane_count, self._streams = plan.widths[dataset]
        kind = Version1Order if plan.has_version_1_order else ScatteredOrder
        totals = self._stream_rows_before(schedule.steps)
        self._order = (kind if plan.sampling.shuffle else StoredOrder)(
            self.layout, self._kept(plan), totals, random
        )
        self._own = range(lanes.start * self._streams, lanes.stop * self._streams)

    def pieces(self, step: int) -> list[list[BlockSlice]]:
        """For each of the rank's streams, what it reads from this step of the epoch on."""
        done = self._stream_rows_before(max(0, step - self.steps.start)).tolist()
        return [skip_rows(self._order.pieces(stream), done[stream]) for stream in self._own]

    def section(self, start: int, stop: int) -> "Section":
        """Its part of the window of these steps."""
        steps = range(max(start, self.steps.start), min(stop, self.steps.stop))
        first, last = steps.start - self.steps.start, steps.stop - self.steps.start
        rows = (self._stream_rows_before(last) - self._stream_rows_before(first))[self._own]
        return Section(self, range(start, stop), steps, self._schedule.sizes_between(first, last), rows)

    def deal(self, section: "Section", lengths: np.ndarray | None, step_order: np.ndarray | None) -> "Deal":
        """Given the lengths of its rows, a step gets similar ones: the shortest go to `step_order[0]`."""
        edges = np.arange(self.lanes.start, self.lanes.stop + 1)
        sizes, which = np.unique(section.sizes, return_inverse=True)
        counts = np.diff(sizes[:, None] * edges // self._lane_count)[which]  # (steps, lanes)
        rows = counts.sum(axis=0)
        order = self._order.positions(self.lanes, rows, section.steps.start - self.steps.start)
        firsts = rows.cumsum() - rows
        if lengths is None or step_order is None:
            starts = counts.cumsum(axis=0) - counts
        else:
            keys = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))  # 16 bits are sorted by radix
            for lane in np.split(order, firsts[1:]):
                lane[:] = lane[keys[lane].argsort(kind="stable")]
            starts = np.empty_like(counts)
            starts[step_order] = counts[step_order].cumsum(axis=0) - counts[step_order]
        return Deal(order, starts + firsts, self.lanes.start, self._lane_count)

    def _stream_rows_before(self, step: int) -> np.ndarray:
        """Of all lanes. A lane's streams take turns."""
        lanes = rows_by_lane(self._schedule.groups_between(0, step), self._lane_count)
        return ((lanes[:, None] + np.arange(self._streams)[::-1]) // self._streams).ravel()

    def _kept(self, plan: EpochPlan) -> list[range]:
        """All rows but those that `drop_last` leaves out: the last, or when shuffling others each epoch."""
        rows = self.layout.rows
        left_out = 0 if plan.sampling.mix else plan.left_out(rows)
        if not (left_out and plan.sampling.shuffle):
            return unread_rows(plan, range(rows - left_out))
        # The gap may wrap around the end, so every row is as likely to be in it.
        gap = int(self.random(LEFT_OUT).randint(rows, dtype=np.int64))
        return [range(max(0, gap + left_out - rows), gap), range(gap + left_out, rows)]


class Section(NamedTuple):
    """What one pass gives to a window: the next rows of each of the rank's streams, end to end."""

    of: Pass
    window: range
    steps: range  # those of the window that the pass has
    sizes: np.ndarray  # what it gives to each of them, on all ranks
    stream_rows: np.ndarray


class Deal(NamedTuple):
    """Which of a section's rows each slot gets."""

    order: np.ndarray
    starts: np.ndarray  # (steps, lanes), in `order`
    first_lane: int
    lane_count: int

    def positions(self, steps: np.ndarray, size: int, slots: np.ndarray) -> np.ndarray:
        """(steps, slots), for steps of the section to which it gives `size` rows."""
        lanes = ((slots + 1) * self.lane_count - 1) // size
        places = self.starts[steps].take(lanes - self.first_lane, axis=1)
        places += slots - size * lanes // self.lane_count
        return self.order.take(places)
