"""Fills tensors from stored chunks. torch.distributed.checkpoint works out which part of which goes where."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from airflow_torch.errors import ConfigurationError
from airflow_torch.training.checkpoint.shards import local_part


class StoredChunk(NamedTuple):
    offsets: tuple[int, ...]  # in the whole tensor
    sizes: tuple[int, ...]
    source: Hashable  # what holds it


class ChunkCopier:
    """Plans the copies into this rank's part of each of the `targets`."""

    def __init__(self, targets: dict[str, Any], stored: Mapping[str, list[StoredChunk]]) -> None:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.metadata import TensorProperties

        def describe(key: str) -> Any:
            boxes = [dcp.ChunkStorageMetadata(*map(torch.Size, one[:2])) for one in stored.get(key, ())]
            return dcp.TensorStorageMetadata(TensorProperties(targets[key].dtype), targets[key].shape, boxes)

        self._planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._planner.set_up_planner(dict(targets), dcp.Metadata({key: describe(key) for key in targets}))
        self._reads: dict[Any, list[Any]] = defaultdict(list)
        covered: Counter[str] = Counter()
        for read in self._planner.create_local_plan().items:
            key, index = read.storage_index.fqn, read.storage_index.index or 0
            self._reads[stored[key][index].source].append(read)
            covered[key] += math.prod(read.lengths)
        for key, target in targets.items():
            if covered[key] != local_part(target).numel():  # the planner would leave a gap unfilled
                raise ConfigurationError(
                    f"The checkpoint's shards of {key!r} do not fit the way that it is sharded now. Shard it "
                    "as before, and do so before run.resume."
                )

    @property
    def sources(self) -> list[Any]:
        """Those that this rank needs."""
        return list(self._reads)

    @torch.no_grad()
    def copy_from(self, source: Hashable, read_chunk: Callable[[str], torch.Tensor]) -> None:
        """`read_chunk` gives the chunk that this source holds of a key."""
        for read in self._reads[source]:
            part = read_chunk(read.storage_index.fqn)
            for axis, (start, length) in enumerate(zip(read.storage_offsets, read.lengths, strict=True)):
                part = part if length == part.shape[axis] else part.narrow(axis, start, length)
            self._planner.resolve_tensor(read).copy_(part)
