"""Averages a model's buffers, such as BatchNorm's, over the ranks."""

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch.rank.torch_internals import persistent_buffers
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.tensors import all_reduce_sum, flatten, unflatten

_SMALL_ELEMENTS = 1 << 22


class BufferAverager:
    """Only those that have ever changed on some rank travel: a table of positions can outweigh the model."""

    def __init__(self, model: nn.Module, context: DistributedContext) -> None:
        self._model = model
        self._context = context
        self._constant = {name: buffer.clone() for name, buffer in self.persistent().items()}

    def persistent(self) -> dict[str, torch.Tensor]:
        """Those in the model's state. The others are caches."""
        return {
            f"{path}.{name}": buffer
            for path, module in self._model.named_modules()
            for name, buffer in persistent_buffers(module).items()
        }

    def average(self, weight: float, total: float) -> None:
        """As `average_changed`, but a small buffer always travels, since a look at it waits for the GPU."""
        self._constant = {
            name: first
            for name, first in self._constant.items()
            if first.numel() > _SMALL_ELEMENTS or first.dtype == torch.float64  # which a mean could round
        }
        self.average_changed(weight, total)

    def average_changed(self, weight: float, total: float | torch.Tensor) -> None:
        """This rank has `weight` of the `total`. Counts and flags take the largest value."""
        if self._context.world_size == 1:
            return
        buffers, context = self._changed_buffers(), self._context
        if floats := [buffer for buffer in buffers if buffer.is_floating_point()]:
            # In float64 and by whole numbers, so that a value on which all agree comes back as it was.
            unflatten(
                all_reduce_sum(flatten(floats, torch.float64).mul_(weight), context).div_(total), floats
            )
        if counts := [b for b in buffers if not b.is_floating_point() and not b.is_complex()]:
            dist.all_reduce(flat := flatten(counts, torch.int64), dist.ReduceOp.MAX)
            context.timer.bytes_sent += flat.nbytes
            unflatten(flat, counts)

    def _changed_buffers(self) -> list[torch.Tensor]:
        stored = self.persistent()
        if self._constant:
            mine = [
                float(not torch.equal(stored.get(n, first), first)) for n, first in self._constant.items()
            ]
            flags = zip(self._constant.items(), self._context.all_reduce_max(mine), strict=True)
            self._constant = dict(item for item, has_changed in flags if not has_changed)
        return [buffer for name, buffer in stored.items() if name not in self._constant]
