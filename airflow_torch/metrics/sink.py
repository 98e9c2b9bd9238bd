"""Logged numbers, and what a class must do to receive them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import pyarrow as pa


@dataclass(frozen=True)
class Records:
    """What was logged at some steps, in order. A step may go on in the next `Records`."""

    steps: list[int]
    times: list[float]
    values: list[dict[str, float]]  # for each step; they may be NaN or infinite
    names: list[str]  # of every metric so far, the first to be logged first

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        """The values by metric, with a null where a step has none."""
        table = pa.array(self.values, pa.struct([(name, pa.float64()) for name in self.names]))
        columns = zip(self.names, table.flatten(), strict=True)
        return {name: column for name, column in columns if column.null_count < len(column)}


class Sink(Protocol):
    """Takes the records of one fit. On rank 0, one thread makes all calls, and a failure only warns."""

    def write(self, records: Records) -> None: ...

    def resume(self, step: int) -> None:
        """Training goes on from this step, and will log the later ones again."""
        return

    def flush(self) -> None:
        """Store what was written. A checkpoint waits for this."""
        return

    def close(self) -> None:
        """Nothing more will be written."""
        return
