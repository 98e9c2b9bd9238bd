"""Averages the gradients of parameters that were frozen when DDP was made, and so are unknown to it."""

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch.rank.torch_internals import tensor_version
from airflow_torch.training.distributed import DistributedContext

# What a rank has for a parameter. The ranks go by the highest.
_NOTHING_NEW, _SPARSE, _DENSE = 0.0, 1.0, 2.0


class UnfrozenGradients:
    def __init__(self, model: nn.Module, context: DistributedContext, group: dist.ProcessGroup) -> None:
        self._frozen_at_first = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        self._context = context
        self._group = group
        self._averaged: dict[nn.Parameter, tuple[torch.Tensor, int]] = {}  # each gradient, and its version

    def average(self) -> None:
        """Every rank must call this."""
        unfrozen = [parameter for parameter in self._frozen_at_first if parameter.requires_grad]
        if not unfrozen:
            return
        kinds = self._context.all_reduce_max(list(map(self._kind, unfrozen)))
        with self._context.timer.phase("exchange"):
            for parameter, kind in zip(unfrozen, kinds, strict=True):
                if kind != _NOTHING_NEW:
                    self._average(parameter, is_sparse=kind == _SPARSE)

    def forget(self) -> None:
        self._averaged.clear()

    def _kind(self, parameter: nn.Parameter) -> float:
        gradient, (averaged, version) = parameter.grad, self._averaged.get(parameter, (None, 0))
        if gradient is None or (gradient is averaged and tensor_version(gradient) == version):
            return _NOTHING_NEW
        return _SPARSE if gradient.is_sparse else _DENSE

    def _average(self, parameter: nn.Parameter, *, is_sparse: bool) -> None:
        mean = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        dist.all_reduce(mean.div_(self._group.size()), group=self._group)
        self._context.timer.bytes_sent += mean.nbytes
        parameter.grad = gradient = mean.to_sparse(1) if is_sparse else mean
        self._averaged[parameter] = gradient, tensor_version(gradient)
