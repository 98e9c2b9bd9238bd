"""The base classes of the strategies. An instance keeps this rank's copy of one model in step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from airflow_torch.inference.wrapping import Wrapped
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.buffers import BufferAverager
from airflow_torch.training.strategies.tensors import broadcast_from_rank_zero

State = dict[str, Any]


class StepInfo(NamedTuple):
    rows: int  # that this rank trained on in it
    ends_epoch: bool


class Strategy(ABC):
    """Every rank makes the same calls. A checkpoint must leave the course of training as it is."""

    # Whether a rank's loss is scaled by its share of the step's rows.
    weighs_loss: ClassVar[bool] = True
    # Whether optimizers, and weights, differ from rank to rank, so that each rank must store its own.
    has_own_optimizer: ClassVar[bool] = False
    is_sharded: ClassVar[bool] = False
    # Whether each rank has whole weights of its own between two exchanges.
    weights_may_differ: ClassVar[bool] = False
    # Whether a resume has more to restore, or to reshard, than the model and the optimizer.
    has_own_state: ClassVar[bool] = True
    # Whether an optimizer's step that bypasses `run.step` would let the ranks drift apart.
    exchanges_in_step: ClassVar[bool] = False

    wrapped: nn.Module  # what the loop calls; its `module` is the user's
    steps = 0  # of this model, the one under way included

    @abstractmethod
    def __init__(
        self, model: nn.Module, context: DistributedContext, settings: State, options: State
    ) -> None: ...

    @classmethod
    def shard(cls, model: nn.Module, context: DistributedContext, options: State) -> torch.device:
        """Before a model on the meta device gets its memory. Returns the device for its parameters."""
        return context.device

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        return any(id(p) in self._parameter_ids for group in optimizer.param_groups for p in group["params"])

    @cached_property
    def _parameter_ids(self) -> set[int]:
        return set(map(id, self.wrapped.parameters()))

    def no_sync(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_backward(self) -> None:
        return None

    def before_step(self, optimizers: Iterable[Optimizer]) -> None:
        return None

    def after_step(self, step: StepInfo) -> None:
        return None

    def synchronize(self) -> None:
        """Make the model the same on every rank, as validating and saving need."""
        return

    def capture(self) -> tuple[State, State]:
        """What a checkpoint holds besides the model: the part that all ranks share, and this rank's own."""
        return {}, {}

    def restore(self, shared: State, own: State) -> None:
        """At the world size that saved it, after the model has its weights."""
        return

    def reshard(self, shared: State, ranks: list[State]) -> str | None:
        """At another world size, from every old rank's state. Returns a note for the log."""
        return None


class LocalStepStrategy(Strategy):
    """What averaging and sharing have in common: each rank steps alone, and the exchange comes after."""

    has_own_optimizer = True
    exchanges_in_step = True

    def __init__(
        self, model: nn.Module, context: DistributedContext, settings: State, options: State
    ) -> None:
        self.wrapped = Wrapped(model.to(context.device))
        broadcast_from_rank_zero(model, context.device)
        self._buffers = BufferAverager(model, context)
        self._model = model
        self._context = context
