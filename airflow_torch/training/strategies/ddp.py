"""DistributedDataParallel: gradients are averaged in every step."""

from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import torch
from torch import nn

from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.base import State, StepInfo, Strategy
from airflow_torch.training.strategies.unfrozen_gradients import UnfrozenGradients


class DdpStrategy(Strategy):
    """It is measured from outside, since DDP takes one communication hook and that is the user's."""

    has_own_state = False

    wrapped: nn.parallel.DistributedDataParallel

    def __init__(
        self, model: nn.Module, context: DistributedContext, settings: State, options: State
    ) -> None:
        # This also keeps DDP's buckets as they are, so sums round alike before and after a resume.
        options = {"find_unused_parameters": True, **options}
        self.wrapped = nn.parallel.DistributedDataParallel(model.to(context.device), **options)
        self._timer = context.timer
        self._unfrozen = UnfrozenGradients(model, context, self.wrapped.process_group)
        self._last_gradient_at: float | None = None
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._dense_bytes = sum(parameter.nbytes for parameter in trained)
        if context.world_size > 1:
            for parameter in trained:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def no_sync(self) -> AbstractContextManager[Any]:
        return self.wrapped.no_sync()

    def after_backward(self) -> None:
        """The exchange overlaps the backward pass, so it costs what is left after the last gradient."""
        if self._last_gradient_at is not None and self.wrapped.require_backward_grad_sync:
            self._timer.add_since("exchange", self._last_gradient_at)
            self._timer.bytes_sent += self._payload()
        self._last_gradient_at = None
        if self.wrapped.require_backward_grad_sync:
            self._unfrozen.average()

    def after_step(self, step: StepInfo) -> None:
        self._unfrozen.forget()

    def _payload(self) -> int:
        return self._dense_bytes

    def _on_gradient(self, _: torch.Tensor) -> None:
        self._last_gradient_at = perf_counter()
