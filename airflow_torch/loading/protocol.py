"""All that a training run and a loader know of each other. A loader of the user's own can meet it too."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable


@dataclass(frozen=True, slots=True)
class BatchInfo:
    """What a loader tells the run about a batch.

    :param rows: in this rank's batch
    :param global_rows: in the batches of all ranks, in this step
    :param world_size: the ranks that share the data
    :param epoch: counted from 0
    :param step: this batch's number in the epoch, counted from 1
    :param steps: the batches in the epoch
    :param wait_seconds: how long the loop waited for it
    :param tokens: of text in this rank's batch, without padding
    """

    rows: int
    global_rows: int
    world_size: int
    epoch: int
    step: int
    steps: int
    wait_seconds: float = 0.0
    tokens: int = 0


@runtime_checkable
class ResumableLoader(Protocol):
    """What a run asks of a loader. A subclass writes `__iter__`, `is_in_epoch`, and the two state methods."""

    @abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """The rest of the epoch. It tells `active_listener()` of each request and each batch."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position after the batches so far."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position."""

    @abstractmethod
    def is_in_epoch(self, epoch: int) -> bool:
        """Whether the loop over this epoch is still under way."""

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint holds of it, for `load_state_dict`."""
        return self.state_dict()

    def finish_resumed_epoch(self) -> None:
        """Begin the next epoch if this loader was resumed with no batch left in its own.

        The run calls this when another loader ends, since `zip` then never asks this one.
        """

    def all_batches(self) -> Iterator[Any]:
        """Every row once, for `run.evaluate`."""
        return iter(self)


class LoaderListener(Protocol):
    """The run, as a loader sees it."""

    def before_batch(self, loader: ResumableLoader, *, at_end: bool) -> None:
        """The loop asks for a batch, and `at_end` if none is left. The run may take a checkpoint now."""

    def after_batch(self, loader: ResumableLoader, batch: BatchInfo) -> None:
        """The loader's state now counts this batch, and the loop is about to get it."""


# One for the process, because a script may build a loader anywhere and never show it to the run, and
# `run.backward` must still weight its batches by their rows.
_listener: LoaderListener | None = None


def active_listener() -> LoaderListener | None:
    """The run that `training.start` has begun in this process, to which a loader reports; or None."""
    return _listener


@contextmanager
def listening(listener: LoaderListener) -> Iterator[None]:
    previous = _listener
    _set_listener(listener)
    try:
        yield
    finally:
        _set_listener(previous)


def _set_listener(listener: LoaderListener | None) -> None:
    global _listener
    _listener = listener


# A DataLoader's worker has a copy of the run, which must not speak to the other ranks.
os.register_at_fork(after_in_child=lambda: _set_listener(None))
