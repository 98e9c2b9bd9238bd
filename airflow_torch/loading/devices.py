"""Gathers batches for the loader's device, in the dtypes that their columns ask for."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from airflow_torch.loading import arguments
from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.rank.torch_internals import tree_map_only

Batch = dict[str, Any]  # tensors, and lists for text and bytes

# Kernels are chosen by a tensor's alignment, and round differently. After a resume they must be the same.
_ALIGNMENT_BYTES = 256


class Gatherer:
    """Any thread may call `gather`. The loop's own goes through what that returns."""

    def __init__(self, device: torch.device, casts: dict[str, torch.dtype]) -> None:
        self._device = device
        # For another device the cast comes last, so that a narrow column travels narrow.
        self._early_casts = arguments.numpy_casts(casts) if device.type == "cpu" else {}
        self._late_casts = {name: dtype for name, dtype in casts.items() if name not in self._early_casts}

    def row_bytes(self, buffer: WindowBuffer) -> int:
        return buffer.row_bytes(self._early_casts)

    def gather(self, buffer: WindowBuffer, positions: np.ndarray) -> Iterable[Batch]:
        """A batch for each row of `positions`."""
        batches = buffer.gather(positions, self._early_casts)
        return batches if self._device.type == "cpu" and not self._late_casts else map(self.move, batches)

    def move(self, batch: Batch) -> Batch:
        casts = self._late_casts
        return {
            name: one if isinstance(one, list) else one.to(self._device).to(dtype=casts.get(name))
            for name, one in batch.items()
        }

    def send(self, batch: Any) -> Iterable[Any]:
        """As `gather`, for one batch that is made already, in any form that a transform gives it."""
        return [
            batch if self._device.type == "cpu" else _map_tensors(lambda one: one.to(self._device), batch)
        ]


class _CudaGatherer(Gatherer):
    """Copies a column of several batches at once, while the GPU is still at the steps before.

    We reuse no memory ourselves. Torch's allocators take a pinned buffer back once its copy is done,
    and a tensor's once it has been dropped and the loop's stream has finished with it.
    """

    def __init__(self, device: torch.device, casts: dict[str, torch.dtype]) -> None:
        self._stream = _copy_stream(torch.cuda.current_stream(device).device)
        super().__init__(self._stream.device, casts)

    def gather(self, buffer: WindowBuffer, positions: np.ndarray) -> Iterable[Batch]:
        blocks: list[torch.Tensor] = []
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            batches = buffer.gather(positions, {}, partial(self._send, blocks))
        return self._hand_over(batches, blocks, self._stream.record_event())

    def send(self, batch: Any) -> Iterable[Any]:
        blocks: list[torch.Tensor] = []

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                return tensor.to(self._device)
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
                blocks.append(pinned.copy_(tensor).to(self._device, non_blocking=True))
            return blocks[-1]

        return self._hand_over([_map_tensors(copied, batch)], blocks, self._stream.record_event())

    def _send(self, blocks: list[torch.Tensor], name: str, parts: Sequence[np.ndarray]) -> list[torch.Tensor]:
        steps_by_shape = defaultdict(list)
        for step, part in enumerate(parts):
            steps_by_shape[part.shape].append(step)
        stored = torch.from_numpy(parts[0]).dtype
        dtype = self._late_casts.get(name, stored)
        sent: dict[int, torch.Tensor] = {}
        for shape, steps in steps_by_shape.items():
            size = math.prod(shape)
            padded = size + -size % (_ALIGNMENT_BYTES // dtype.itemsize)
            pinned = torch.empty((len(steps), padded), dtype=stored, device="cpu", pin_memory=True)
            rows = pinned.numpy()[:, :size].reshape(len(steps), *shape)
            rows[:] = parts if len(steps) == len(parts) else [parts[step] for step in steps]
            blocks.append(block := pinned.to(self._device, non_blocking=True).to(dtype))
            # By `data`, autograd takes a change of one batch for no change of the others.
            views = block[:, :size].view(len(steps), *shape).unbind()
            sent.update(zip(steps, [view.data for view in views], strict=True))
        return [sent[step] for step in range(len(parts))]

    def _hand_over(
        self, batches: list[Batch], blocks: list[torch.Tensor], copied: torch.cuda.Event
    ) -> Iterator[Batch]:
        known = None
        for batch in batches:
            if (current := torch.accelerator.current_stream(self._device.index).stream_id) != known:
                known, stream = current, torch.cuda.current_stream(self._device)
                stream.wait_event(copied)
                for block in blocks:
                    block.record_stream(stream)
            yield batch


def gatherer_for(device: torch.device, casts: dict[str, torch.dtype]) -> Gatherer:
    return (_CudaGatherer if device.type == "cuda" else Gatherer)(device, casts)


def device_copier(device: torch.device) -> Callable[[Batch], Batch]:
    """For batches that come one by one, with no loader."""
    if device.type == "cuda":
        return lambda batch: {name: t.pin_memory().to(device, non_blocking=True) for name, t in batch.items()}
    return Gatherer(device, {}).move


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    def changed(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return change(leaf)
        for name in list(leaf):  # such as a tokenizer's output, which torch does not look into
            leaf[name] = _map_tensors(change, leaf[name])
        return leaf

    return tree_map_only((torch.Tensor, MutableMapping), changed, batch)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all passes, since the allocator keeps each stream's memory apart."""
    return torch.cuda.Stream(device)
