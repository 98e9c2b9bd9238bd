"""A model's tensors laid end to end, since one collective is far cheaper than one for each."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch.errors import ConfigurationError
from airflow_torch.training.distributed import DistributedContext


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Tied parameters count once."""
    found = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if odd := [name for name, parameter in found.items() if not parameter.is_floating_point()]:
        raise ConfigurationError(
            f'This strategy takes real floating-point parameters, and {odd[0]!r} is not one. Use "ddp".'
        )
    return found


@torch.no_grad()
def flatten(tensors: Iterable[torch.Tensor], least: torch.dtype = torch.float32) -> torch.Tensor:
    """A copy, in the widest of their dtypes and `least`."""
    parts = [tensor.reshape(-1) for tensor in tensors]
    dtype = reduce(torch.promote_types, (part.dtype for part in parts), least)
    return torch.cat(parts).to(dtype) if parts else torch.empty(0, dtype=dtype)


def views(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@torch.no_grad()
def unflatten(flat: torch.Tensor, tensors: Iterable[torch.Tensor]) -> None:
    targets = list(tensors)
    for target, part in zip(targets, views(flat, targets), strict=True):
        target.copy_(part)


@torch.no_grad()
def broadcast_from_rank_zero(model: nn.Module, device: torch.device) -> None:
    """One tensor at a time, so that a large model needs no second copy."""
    for tensor in (*model.parameters(), *model.buffers()):
        dense = tensor.detach().to(device).contiguous()
        dist.broadcast(dense.view(-1).view(torch.uint8), 0)
        tensor.copy_(dense)


def all_reduce_sum(flat: torch.Tensor, context: DistributedContext) -> torch.Tensor:
    """Replace it with the sum over all ranks."""
    if len(flat):
        dist.all_reduce(flat)
        context.timer.bytes_sent += flat.nbytes
    return flat
