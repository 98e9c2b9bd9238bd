"""DistributedDataParallel: gradients are averaged in every step."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.base import State, StepInfo, Strategy
from airflow_torch.training.strategies.unfrozen_gradients import UnfrozenGradients

# They move or cast a model's inputs, and so matter on one rank too.
_OPTIONS_FOR_FORWARD = {"device_ids", "mixed_precision"}


class DdpStrategy(Strategy):
    """It is measured from outside, since DDP takes one communication hook and that is the user's."""

    has_own_state = False

    wrapped: DistributedDataParallel

    def __init__(
        self, model: nn.Module, context: DistributedContext, settings: State, options: State
    ) -> None:
        model = model.to(context.device)
        self._timer = context.timer
        self._unfrozen: UnfrozenGradients | None = None
        self._last_gradient_at: float | None = None
        if context.world_size == 1 and not self._needs_ddp_alone(options):
            self.wrapped = _Alone(model, context.device)
            return
        # This also keeps DDP's buckets as they are, so sums round alike before and after a resume.
        self.wrapped = DistributedDataParallel(model, **{"find_unused_parameters": True, **options})
        if context.world_size > 1:
            self._unfrozen = UnfrozenGradients(model, context, self.wrapped.process_group)
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            self._dense_bytes = sum(parameter.nbytes for parameter in trained)
            for parameter in trained:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def no_sync(self) -> AbstractContextManager[Any]:
        return self.wrapped.no_sync()

    def after_backward(self) -> None:
        """The exchange overlaps the backward pass, so it costs what is left after the last gradient."""
        last_gradient_at, self._last_gradient_at = self._last_gradient_at, None
        if self._unfrozen and self.wrapped.require_backward_grad_sync:
            if last_gradient_at is not None:
                self._timer.add_since("exchange", last_gradient_at)
                self._timer.bytes_sent += self._payload()
            self._unfrozen.average()

    def after_step(self, step: StepInfo) -> None:
        if self._unfrozen:
            self._unfrozen.forget()

    def _needs_ddp_alone(self, options: State) -> bool:
        return not _OPTIONS_FOR_FORWARD.isdisjoint(options)

    def _payload(self) -> int:
        return self._dense_bytes

    def _on_gradient(self, _: torch.Tensor) -> None:
        self._last_gradient_at = self._timer.mark("exchange")


class _Alone(DistributedDataParallel):
    """On one rank DDP would only copy each gradient twice. Scripts still ask `isinstance` to unwrap it."""

    __getstate__, __setstate__ = nn.Module.__getstate__, nn.Module.__setstate__
    process_group: Any = None  # the default one

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        nn.Module.__init__(self)
        self.module, self.device, self.require_backward_grad_sync = module, device, True

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    def register_comm_hook(self, state: object, hook: object) -> None:
        pass

    def join(self, *_: object, **__: object) -> AbstractContextManager[None]:
        return nullcontext()
