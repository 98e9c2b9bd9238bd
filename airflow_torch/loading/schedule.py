"""The arithmetic of the lane plan: how many rows each lane gives to each step, and who owns the lanes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from airflow_torch.errors import ConfigurationError

LANES = 16


@dataclass(frozen=True)
class Schedule:
    """An epoch as steps over lanes. The world size is no part of it, so it holds at any."""

    rows: int
    global_batch_size: int
    lanes: int
    steps: int

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The epoch as (steps, rows in each of them), in order."""
        full, steps = self.global_batch_size, self.steps
        lack = steps * full - self.rows
        if lack <= 0 or full - lack >= self.lanes:
            runs = [(steps - 1, full), (1, full - lack)]
        else:
            # The last step borrows from those before it, so that more ranks would each get a row too.
            least = min(self.lanes, self.rows // steps)
            short, rest = divmod(lack, full - least)
            between = int(rest > 0)
            runs = [(steps - short - between, full), (between, full - rest), (short, least)]
        return [run for run in runs if run[0]]

    def runs_between(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The part of `runs` from step `start` up to step `stop`."""
        parts, first = [], 0
        for steps, size in self.runs:
            if (inside := min(stop, first + steps) - max(start, first)) > 0:
                parts.append((inside, size))
            first += steps
        return parts

    def share(self, size: int, lanes: range) -> int:
        """The rows that neighbouring lanes give to a step of `size` rows. Remainders are spread evenly."""
        return size * lanes.stop // self.lanes - size * lanes.start // self.lanes

    def taken(self, lanes: range, step: int) -> int:
        """The rows that neighbouring lanes have given before a step."""
        return sum(steps * self.share(size, lanes) for steps, size in self.runs_between(0, step))

    def extent(self, lane: int) -> range:
        """The lane's rows, by their numbers in the dataset."""
        return range(self.taken(range(lane), self.steps), self.taken(range(lane + 1), self.steps))

    def owners(self, world_size: int) -> list[range] | None:
        """A run of lanes for each rank, as even as can be with no batch empty; None if there is none."""
        # Cutting from the right, as late as possible, leaves the most for the ranks before.
        latest = [self.lanes]
        for _ in range(world_size):
            starts = (lane for lane in reversed(range(latest[-1])) if self._feeds(range(lane, latest[-1])))
            if (start := next(starts, None)) is None:
                return None
            latest.append(start)
        cuts = [0]
        for rank in range(1, world_size):
            cut = min(rank * self.lanes // world_size, latest[world_size - rank])
            while not self._feeds(range(cuts[-1], max(cut, cuts[-1]))):
                cut += 1
            cuts.append(cut)
        return [range(start, stop) for start, stop in pairwise([*cuts, self.lanes])]

    def _feeds(self, lanes: range) -> bool:
        return all(self.share(size, lanes) for _, size in self.runs)


def new_schedule(rows: int, global_batch_size: int, world_size: int, *, shuffle: bool) -> Schedule:
    """The schedule of a run that starts at this world size. There must be a row for each rank."""
    check_batch_size(global_batch_size, world_size)
    steps = min(-(-rows // global_batch_size), rows // world_size)
    lanes = min(-(-LANES // world_size) * world_size, global_batch_size) if shuffle else world_size
    schedule = Schedule(rows, global_batch_size, lanes, steps)
    if schedule.owners(world_size) is None:
        return Schedule(rows, global_batch_size, min(lanes, rows // steps), steps)
    return schedule


def check_batch_size(global_batch_size: int, world_size: int) -> None:
    if global_batch_size < world_size:
        raise ConfigurationError(
            f"Each of {world_size} ranks needs a row in every step, but the global batch size is "
            f"{global_batch_size}. Use at most {global_batch_size} ranks, or start a run with a larger batch."
        )
