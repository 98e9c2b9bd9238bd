"""How many rows each step of an epoch has, and how they divide among ranks or lanes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from airflow_torch.errors import ConfigurationError


@dataclass(frozen=True)
class Schedule:
    """The world size is no part of it, so it holds at any."""

    rows: int
    global_batch_size: int
    steps: int
    least_rows: int  # a last step with fewer borrows from those before it

    @cached_property
    def step_groups(self) -> list[tuple[int, int]]:
        """The epoch as (steps, rows in each of them), in order."""
        full, steps = self.global_batch_size, self.steps
        lack = steps * full - self.rows
        if lack <= 0 or full - lack >= self.least_rows:
            step_groups = [(steps - 1, full), (1, full - lack)]
        else:
            least = min(self.least_rows, self.rows // steps)
            short, rest = divmod(lack, full - least)
            between = int(rest > 0)
            step_groups = [(steps - short - between, full), (between, full - rest), (short, least)]
        return [group for group in step_groups if group[0]]

    def groups_between(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The part of `step_groups` from step `start` up to step `stop`."""
        parts, first = [], 0
        for steps, size in self.step_groups:
            if (inside := min(stop, first + steps) - max(start, first)) > 0:
                parts.append((inside, size))
            first += steps
        return parts

    def sizes_between(self, start: int, stop: int) -> np.ndarray:
        """The rows in each of these steps."""
        steps, sizes = zip(*self.groups_between(start, stop), strict=True)
        return np.repeat(sizes, steps)

    @property
    def smallest_step(self) -> int:
        return min(size for _, size in self.step_groups)


def share_of(size: int, rank: int, world_size: int) -> range:
    """A rank's slots in a step of `size` rows. The shares differ by one row at most."""
    return range(size * rank // world_size, size * (rank + 1) // world_size)


def rows_by_lane(step_groups: list[tuple[int, int]], lanes: int) -> np.ndarray:
    """What each lane gives to these steps. Lanes divide a step as ranks do."""
    edges = np.arange(lanes + 1)
    return sum((steps * np.diff(size * edges // lanes) for steps, size in step_groups), np.zeros(lanes, int))


def new_schedule(rows: int, global_batch_size: int, world_size: int, least_rows: int = 0) -> Schedule:
    """No rank's batch is empty, and where there are rows enough none has one row: BatchNorm fails on that."""
    check_batch_size(global_batch_size, world_size)
    steps = min(-(-rows // global_batch_size), rows // world_size)
    enough = 2 * world_size if rows // steps >= 2 * world_size else world_size
    return Schedule(rows, global_batch_size, steps, max(least_rows, enough))


def check_batch_size(global_batch_size: int, world_size: int) -> None:
    if global_batch_size < world_size:
        raise ConfigurationError(
            f"Each of {world_size} ranks needs a row in every step, but the global batch size is "
            f"{global_batch_size}. Use at most {global_batch_size} ranks, or start a run with a larger batch."
        )
