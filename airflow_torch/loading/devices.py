"""Moves a batch to the loader's device."""

from collections.abc import Callable
from functools import cached_property, partial

import torch

Batch = dict[str, torch.Tensor]


def device_copier(device: torch.device) -> Callable[[Batch], Batch]:
    if device.type == "cuda":
        return _SideStream(device).move
    return partial(_move, device)


def _move(device: torch.device, batch: Batch) -> Batch:
    return {name: tensor.to(device) for name, tensor in batch.items()}


class _SideStream:
    """Copies while the GPU is still at the steps before, and never makes the host wait.

    We reuse no memory ourselves. Torch's allocators take a pinned buffer back once its copy is done,
    and a tensor's once it has been dropped and the loop's stream has finished with it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def move(self, batch: Batch) -> Batch:
        side = self._stream
        loop = torch.cuda.current_stream(side.device)
        with torch.cuda.stream(side):
            moved = {name: t.pin_memory().to(side.device, non_blocking=True) for name, t in batch.items()}
        loop.wait_stream(side)
        for tensor in moved.values():
            tensor.record_stream(loop)
        return moved
