"""Tells the training run what every loader in this process does, without the loader knowing the run."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Handout:
    """One batch, as it leaves a loader."""

    rows: int  # on this rank
    global_rows: int  # on all ranks, in this step
    world_size: int
    epoch: int
    step: int  # batches handed out in this epoch, this one included
    steps: int  # batches in the epoch
    waited: float  # seconds that the caller waited for it


class Observer(Protocol):
    def before_batch(self, loader: object) -> None:
        """The loop asks for more, after the last batch too. The loader's state has not moved yet."""

    def on_batch(self, loader: object, handout: Handout) -> None:
        """The loader's state now counts this batch."""


observers: list[Observer] = []
