"""FSDP's sharded tensors as plain ones and back, at any world size. A rank holds a run of rows of each."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from airflow_torch.training.world import World

_MARK = "airflow_torch_shard_of"


def to_plain(state: Any) -> Any:
    return tree_map_only(DTensor, _plain, state)


def from_plain(own: Any, ranks: list[Any], world: World) -> Any:
    """`own`, with its shards cut from `ranks`: itself alone, or after a resize all old ranks' states."""
    if not any(map(_is_plain, tree_leaves(own, is_leaf=_is_plain))):
        return own
    mesh = init_device_mesh(world.device.type, (world.size,))

    def rebuild(value: Any, *parts: Any) -> Any:
        return _sharded(list(parts), mesh, world) if _is_plain(value) else value

    return tree_map(rebuild, own, *ranks, is_leaf=_is_plain)


def _is_plain(value: Any) -> bool:
    return isinstance(value, dict) and _MARK in value


def _plain(tensor: DTensor) -> dict[str, Any]:
    if tensor.placements != (Shard(0),):  # as Adafactor's sums over rows
        return {_MARK: tuple(tensor.shape), "whole": tensor.full_tensor()}
    first, _ = _rows_of(tensor.device_mesh.get_local_rank(), tensor.device_mesh.size(), len(tensor))
    return {_MARK: tuple(tensor.shape), "first_row": first, "rows": tensor.to_local()}


def _sharded(parts: list[dict[str, Any]], mesh: DeviceMesh, world: World) -> DTensor:
    shape = torch.Size(parts[0][_MARK])
    if "whole" in parts[0]:
        return DTensor.from_local(parts[0]["whole"].clone(), mesh, [Replicate()])
    start, stop = _rows_of(world.rank, world.size, shape[0])
    rows = [p["rows"][max(0, start - p["first_row"]) : max(0, stop - p["first_row"])] for p in parts]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(torch.cat(rows), mesh, [Shard(0)], shape=shape, stride=stride)


def _rows_of(rank: int, ranks: int, rows: int) -> tuple[int, int]:
    """As `torch.chunk` cuts them: the last ranks may get none."""
    each = -(-rows // ranks)
    return min(rank * each, rows), min((rank + 1) * each, rows)
