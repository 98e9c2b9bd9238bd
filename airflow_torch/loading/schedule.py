"""The arithmetic of the lane plan: how many rows each lane gives to each step, and who owns the lanes."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise

from airflow_torch.errors import ConfigurationError

LANES = 16


@dataclass(frozen=True)
class Schedule:
    """An epoch as steps over lanes. The world size is no part of it, so it holds at any."""

    rows: int
    global_batch_size: int
    lanes: int
    steps: int
    last_steps: tuple[int, ...] = ()  # their rows, if `without_single_row_batches` resized them

    @cached_property
    def step_groups(self) -> list[tuple[int, int]]:
        """The epoch as (steps, rows in each of them), in order."""
        if self.last_steps:
            head = replace(self, last_steps=()).step_groups_between(0, self.steps - len(self.last_steps))
            return head + [(len(list(same)), size) for size, same in groupby(self.last_steps)]
        full, steps = self.global_batch_size, self.steps
        lack = steps * full - self.rows
        if lack <= 0 or full - lack >= self.lanes:
            step_groups = [(steps - 1, full), (1, full - lack)]
        else:
            # The last step borrows from those before it, so that more ranks would each get a row too.
            least = min(self.lanes, self.rows // steps)
            short, rest = divmod(lack, full - least)
            between = int(rest > 0)
            step_groups = [(steps - short - between, full), (between, full - rest), (short, least)]
        return [group for group in step_groups if group[0]]

    def step_groups_between(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The part of `step_groups` from step `start` up to step `stop`."""
        parts, first = [], 0
        for steps, size in self.step_groups:
            if (inside := min(stop, first + steps) - max(start, first)) > 0:
                parts.append((inside, size))
            first += steps
        return parts

    def rows_per_step(self, size: int, lanes: range) -> int:
        """The rows that neighbouring lanes give to a step of `size` rows. Remainders are spread evenly."""
        return size * lanes.stop // self.lanes - size * lanes.start // self.lanes

    def rows_before(self, lanes: range, step: int) -> int:
        """The rows that neighbouring lanes have given before a step."""
        return sum(
            steps * self.rows_per_step(size, lanes) for steps, size in self.step_groups_between(0, step)
        )

    def row_range(self, lane: int) -> range:
        """The lane's rows, by their numbers in the dataset."""
        return range(self.rows_before(range(lane), self.steps), self.rows_before(range(lane + 1), self.steps))

    def lanes_by_rank(self, world_size: int) -> list[range] | None:
        """Each rank's lanes, with two rows in every batch or else one; None if that cannot be."""
        return self._lanes_by_rank(world_size, 2) or self._lanes_by_rank(world_size, 1)

    def has_single_row_batch(self, world_size: int, step: int = 0) -> bool:
        """Whether, from this step on, some rank gets a batch of one row. BatchNorm fails on that."""
        sizes = [size for _, size in self.step_groups_between(step, self.steps)]
        return any(
            self.rows_per_step(size, lanes) < 2
            for lanes in self.lanes_by_rank(world_size) or ()
            for size in sizes
        )

    def without_single_row_batches(self, world_size: int, step: int, rows_per_move: int) -> "Schedule":
        """The steps from this one on, cut so that no batch has one row. Unchanged if that cannot be.

        Short steps take rows from the latest ones that can spare them, `rows_per_move` rows at a time.
        """
        if not self.has_single_row_batch(world_size, step):
            return self
        enough = -(-2 * self.lanes // (self.lanes // world_size))
        step_groups = [
            (n, size, (size - enough) // rows_per_move)
            for n, size in self.step_groups_between(step, self.steps)
        ]
        if sum(steps * spare for steps, _, spare in step_groups) < 0:
            return self
        lacking = owed = -sum(steps * spare for steps, _, spare in step_groups if spare < 0)
        backwards = ((size, spare) for steps, size, spare in reversed(step_groups) for _ in range(steps))
        last_steps: tuple[int, ...] = ()
        while lacking or owed:
            size, spare = next(backwards)
            given = min(spare, owed)
            lacking, owed = lacking + min(given, 0), owed - max(given, 0)
            last_steps = (size - given * rows_per_move, *last_steps)
        cut = replace(self, last_steps=self.last_steps[: -len(last_steps)] + last_steps)
        return (
            self
            if max(last_steps) > self.global_batch_size or cut.has_single_row_batch(world_size, step)
            else cut
        )

    def _lanes_by_rank(self, world_size: int, least: int) -> list[range] | None:
        """As even as can be with `least` rows in every batch."""

        def has_enough(start: int, stop: int) -> bool:
            return all(self.rows_per_step(size, range(start, stop)) >= least for _, size in self.step_groups)

        # Splitting from the right, as late as possible, leaves the most for the ranks before.
        latest = [self.lanes]
        for _ in range(world_size):
            starts = (lane for lane in reversed(range(latest[-1])) if has_enough(lane, latest[-1]))
            if (start := next(starts, None)) is None:
                return None
            latest.append(start)
        cuts = [0]
        for rank in range(1, world_size):
            cut = min(rank * self.lanes // world_size, latest[world_size - rank])
            while not has_enough(cuts[-1], cut):
                cut += 1
            cuts.append(cut)
        return [range(start, stop) for start, stop in pairwise([*cuts, self.lanes])]


def new_schedule(rows: int, global_batch_size: int, world_size: int, *, shuffle: bool) -> Schedule:
    """The schedule of a run that starts at this world size. There must be a row for each rank."""
    schedule = base_schedule(rows, global_batch_size, world_size, shuffle=shuffle)
    if not shuffle:
        return schedule.without_single_row_batches(world_size, 0, rows_per_move=1)
    schedule, least = (
        schedule.without_single_row_batches(world_size, 0, rows_per_move=schedule.lanes),
        rows // schedule.steps,
    )
    if least >= 2 * world_size and schedule.has_single_row_batch(world_size):
        # Every lane gives to every step, and each rank has two.
        return replace(schedule, lanes=min(max(schedule.lanes, 2 * world_size), least))
    return schedule


def base_schedule(rows: int, global_batch_size: int, world_size: int, *, shuffle: bool) -> Schedule:
    """With no batch empty, but perhaps some of one row."""
    check_batch_size(global_batch_size, world_size)
    steps = min(-(-rows // global_batch_size), rows // world_size)
    lanes = min(-(-LANES // world_size) * world_size, global_batch_size) if shuffle else world_size
    schedule = Schedule(rows, global_batch_size, lanes, steps)
    if schedule.lanes_by_rank(world_size) is None:
        return Schedule(rows, global_batch_size, min(lanes, rows // steps), steps)
    return schedule


def check_batch_size(global_batch_size: int, world_size: int) -> None:
    if global_batch_size < world_size:
        raise ConfigurationError(
            f"Each of {world_size} ranks needs a row in every step, but the global batch size is "
            f"{global_batch_size}. Use at most {global_batch_size} ranks, or start a run with a larger batch."
        )
