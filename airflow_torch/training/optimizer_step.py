"""What `run.step` does with the optimizers: clip, step and zero the gradients."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer


def step_optimizers(
    optimizers: Sequence[Optimizer], clip_grad_norm: float | None, scaler: torch.amp.GradScaler | None
) -> None:
    if clip_grad_norm is not None:
        for optimizer in optimizers if scaler else ():
            scaler.unscale_(optimizer)  # type: ignore[union-attr]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        parameters = [_with_dense_gradient(p) for group in groups for p in group["params"]]
        nn.utils.clip_grad_norm_(parameters, clip_grad_norm)
    for optimizer in optimizers:
        scaler.step(optimizer) if scaler else optimizer.step()
        optimizer.zero_grad()
    if scaler:
        scaler.update()


def _with_dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """Torch clips no sparse gradient, so it gets a stand-in whose gradient is that one's values."""
    if (gradient := parameter.grad) is None or not gradient.is_sparse:
        return parameter
    parameter.grad = gradient = gradient.coalesce()  # a row that was looked up twice is one row
    stand_in = gradient.values().detach()
    stand_in.grad = gradient.values()
    return stand_in
