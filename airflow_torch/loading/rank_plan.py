"""Which rows a rank gets at each step, window by window. It is pure, and reads nothing."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from airflow_torch.loading.block_layout import BlockLayout
from airflow_torch.loading.mixing import Share
from airflow_torch.loading.orders import STEP_ORDER, Randomness
from airflow_torch.loading.passes import Deal, Pass, Section
from airflow_torch.loading.plan import EpochPlan
from airflow_torch.loading.schedule import share_of

# What a step is made of: (a section's number, that section's step less this one, its rows) for each part.
_Parts = tuple[tuple[int, int, int], ...]


class StepGroup(NamedTuple):
    """Neighbouring steps of one size."""

    positions: np.ndarray  # (steps, the rank's rows), among the window's rows
    global_rows: int
    first_step: int  # in the epoch
    first_slot: int  # where the rank's rows begin in the global batch


class RankPlan:
    """What one rank does from a step to the end of an epoch. At least one step must be left."""

    def __init__(
        self, plan: EpochPlan, layouts: list[BlockLayout], epoch: int, step: int, rank: int, world_size: int
    ) -> None:
        self.window_steps = plan.window_steps
        self.bucket_by = plan.sampling.bucket_by
        self.steps_left = plan.steps - step
        self._plan, self._layouts, self._epoch = plan, layouts, epoch
        self._rank, self._world_size = rank, world_size
        self._step = plan.scheduled_step(step)
        self._random = Randomness(plan.seed, epoch)
        mix, size = plan.sampling.mix, plan.schedule.global_batch_size
        self._shares = [Share(mix, dataset, size) for dataset in range(len(mix))]
        self._passes: dict[tuple[int, int], Pass] = {}
        # For the schedule's last steps, the step that each is a part of.
        self._first_joined = plan.schedule.steps - sum(plan.joins)
        self._joined = np.repeat(np.arange(len(plan.joins)), plan.joins) + self._first_joined

    def windows(self) -> Iterator[list[Section]]:
        """A window's rows are those of its sections, end to end."""
        start, steps, length = self._step, self._plan.schedule.steps, self.window_steps
        if self._plan.sampling.shuffle:  # rows are shuffled within a window, so it is read from its top
            start -= start % length
        sections: list[Section] = []
        for first in range(start, steps, length):
            stop = min(first + length, steps)
            sections += [one.section(first, stop) for one in self._passes_between(first, stop)]
            if stop == steps or self._step_of(stop) != self._step_of(stop - 1):
                yield sections
                sections = []

    def steps(self, window: list[Section], lengths: np.ndarray | None = None) -> list[StepGroup]:
        """The window's steps that are still to come. Given its rows' lengths, a step gets similar ones."""
        parts_by_step: dict[int, _Parts] = defaultdict(tuple)
        for number, section in enumerate(window):
            for scheduled, size in zip(section.steps, section.sizes.tolist(), strict=True):
                if size and scheduled >= self._step:
                    step = self._step_of(scheduled)
                    parts_by_step[step] += ((number, scheduled - section.steps.start - step, size),)
        deals, groups = list(self._deals(window, lengths)), []
        sizes = {parts: sum(size for *_, size in parts) for parts in set(parts_by_step.values())}
        for size, run in groupby(sorted(parts_by_step), lambda step: sizes[parts_by_step[step]]):
            steps, slots = list(run), share_of(size, self._rank, self._world_size)
            alike = defaultdict(list)
            for step in steps:
                alike[parts_by_step[step]].append(step)
            table, *others = (_positions(deals, parts, np.array(one), slots) for parts, one in alike.items())
            if others:
                table = np.concatenate([table, *others])[np.concatenate(list(alike.values())).argsort()]
            groups.append(StepGroup(table, size, self._plan.first_step + steps[0], slots.start))
        return groups

    def _step_of(self, scheduled: int) -> int:
        return (
            scheduled if scheduled < self._first_joined else int(self._joined[scheduled - self._first_joined])
        )

    def _deals(self, window: list[Section], lengths: np.ndarray | None) -> Iterator[Deal]:
        first = 0
        for section in window:
            stop, own, step_order = first + int(section.stream_rows.sum()), None, None
            if lengths is not None:
                # The same for every lane, so that a step is short or long on all ranks at once.
                steps = self._random(STEP_ORDER, section.window.start).permutation(len(section.window))
                steps += section.window.start - section.steps.start
                own, step_order = lengths[first:stop], steps[(steps >= 0) & (steps < len(section.steps))]
            deal = section.of.deal(section, own, step_order)
            yield deal._replace(order=deal.order + first) if first else deal
            first = stop

    def _passes_between(self, start: int, stop: int) -> list[Pass]:
        plan, known, self._passes = self._plan, self._passes, {}
        if not self._shares:
            self._passes = known or {
                (0, 0): Pass(plan, 0, self._layouts[0], plan.schedule, 0, self._lanes(0), self._random)
            }
        before = self._epoch * plan.schedule.steps
        for dataset, (share, layout) in enumerate(zip(self._shares, self._layouts, strict=False)):
            for one in share.passes(layout.rows, before + start, before + stop):
                key, first_step = (dataset, one.number), one.first_step - before
                self._passes[key] = known.get(key) or Pass(
                    plan, dataset, layout, one, first_step, self._lanes(dataset), Randomness(plan.seed, *key)
                )
        passes = list(self._passes.values())
        self._passes |= {key: one for key, one in known.items() if one.steps.stop > stop}
        return passes

    def _lanes(self, dataset: int) -> range:
        """All that this rank may get a row from."""
        plan, count = self._plan, self._plan.widths[dataset].lanes
        # As (rows, the most parts that they come in). Each part may shift the rank's slots in others by one.
        parts = sum(1 + -(-one.most // of.rows) for one, of in zip(self._shares, self._layouts, strict=False))
        steps = [
            (size, parts or 1) for _, size in plan.schedule.groups_between(self._step, self._first_joined)
        ]
        for joined, stop in zip(plan.joins, accumulate(plan.joins), strict=True):
            if (stop := self._first_joined + stop) > self._step:
                steps.append((int(plan.schedule.sizes_between(stop - joined, stop).sum()), joined))
        edges = []
        for size, parts in steps:
            slots = share_of(size, self._rank, self._world_size)
            edges += [((slot * count - 1) // size) for slot in (slots.start + 1, slots.stop - 1 + parts)]
        return range(min(edges), min(max(edges) + 1, count))


def _positions(deals: list[Deal], parts: _Parts, steps: np.ndarray, slots: range) -> np.ndarray:
    """(steps, slots). Several parts are spread evenly over a step, so that every rank has some of each."""
    if len(parts) == 1:
        [(section, shift, size)] = parts
        return deals[section].positions(steps + shift, size, np.arange(slots.start, slots.stop))
    sizes = [size for *_, size in parts]
    merged = np.concatenate([np.arange(1, size + 1) / size for size in sizes]).argsort(kind="stable")[slots]
    table = np.empty((len(steps), len(slots)), np.int64)
    for (section, shift, size), stop in zip(parts, accumulate(sizes), strict=True):
        (columns,) = ((stop - size <= merged) & (merged < stop)).nonzero()
        table[:, columns] = deals[section].positions(steps + shift, size, merged[columns] - (stop - size))
    return table
