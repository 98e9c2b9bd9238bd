"""DistributedDataParallel: gradients are averaged in every step."""

from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import torch
from torch import nn

from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.base import Replica, State, Step
from airflow_torch.training.strategies.unfrozen_gradients import Thawed


class Ddp(Replica):
    """It is measured from outside, since DDP takes one communication hook and that is the user's."""

    has_state = False

    wrapped: nn.parallel.DistributedDataParallel

    def __init__(self, model: nn.Module, world: DistributedContext, settings: State, options: State) -> None:
        # This also keeps DDP's buckets as they are, so sums round alike before and after a resume.
        options = {"find_unused_parameters": True, **options}
        self.wrapped = nn.parallel.DistributedDataParallel(model.to(world.device), **options)
        self._clock = world.clock
        self._thawed = Thawed(model, world, self.wrapped.process_group)
        self._last_gradient_at: float | None = None
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._dense_bytes = sum(parameter.nbytes for parameter in trained)
        if world.size > 1:
            for parameter in trained:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def no_sync(self) -> AbstractContextManager[Any]:
        return self.wrapped.no_sync()

    def after_backward(self) -> None:
        """The exchange overlaps the backward pass, so it costs what is left after the last gradient."""
        if self._last_gradient_at is not None and self.wrapped.require_backward_grad_sync:
            self._clock.ended("exchange", self._last_gradient_at)
            self._clock.bytes_sent += self._payload()
        self._last_gradient_at = None
        if self.wrapped.require_backward_grad_sync:
            self._thawed.average()

    def after_step(self, step: Step) -> None:
        self._thawed.forget()

    def _payload(self) -> int:
        return self._dense_bytes

    def _on_gradient(self, _: torch.Tensor) -> None:
        self._last_gradient_at = perf_counter()
