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
        nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], clip_grad_norm)
    for optimizer in optimizers:
        scaler.step(optimizer) if scaler else optimizer.step()
        optimizer.zero_grad()
    if scaler:
        scaler.update()
