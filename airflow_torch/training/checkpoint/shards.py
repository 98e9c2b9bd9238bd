"""Sharded tensors: how one is laid out, and an empty one to read a stored tensor into."""

import sys
from typing import Any

import torch

from airflow_torch.rank.torch_internals import tree_leaves


def is_dtensor(value: Any) -> bool:
    """Importing their module takes a second, and without it there are none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def find_dtensors(state: Any) -> list[Any]:
    return list(filter(is_dtensor, tree_leaves(state)))


def local_part(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        return tensor.to_local() if is_dtensor(tensor) else tensor


def layout_of(tensor: Any) -> str:
    """The same at any world size."""
    return f"{tensor.device_mesh.mesh_dim_names} {', '.join(map(str, tensor.placements))}"


def without_partial_sums(tensor: Any) -> Any:
    """As Adafactor leaves its sums over rows. Every rank of the mesh must call this."""
    from torch.distributed.tensor import Replicate

    if not any(place.is_partial() for place in tensor.placements):
        return tensor
    return tensor.redistribute(
        placements=[Replicate() if one.is_partial() else one for one in tensor.placements]
    )


class EmptyTensors:
    """`live` are the script's sharded tensors, which tell how to lay others out. With none, all are whole."""

    def __init__(self, live: list[Any], device: torch.device) -> None:
        self._by_layout = {
            layout_of(one): one for one in live if not any(p.is_partial() for p in one.placements)
        }
        self._device = device

    def make(self, reference: dict[str, Any], like: Any = None) -> torch.Tensor:
        """`like` is the live tensor that it replaces, or the parameter that it is an optimizer's state of."""
        shape, dtype = reference["shape"], reference["dtype"]
        if shape and like is not None and like.shape == shape:
            return torch.empty_like(like, dtype=dtype)
        was_sharded = reference["layout"] is not None
        is_sharded = was_sharded if like is None else is_dtensor(like) and bool(was_sharded or shape)
        if not (is_sharded and self._by_layout):
            return torch.empty(shape, dtype=dtype, device=self._device if reference["on_device"] else "cpu")
        from torch.distributed.tensor import empty

        if (same := self._by_layout.get(reference["layout"])) is not None:
            return empty(shape, dtype=dtype, device_mesh=same.device_mesh, placements=same.placements)
        other = next(iter(self._by_layout.values())) if like is None else like
        return empty(shape, dtype=dtype, device_mesh=other.device_mesh)  # replicated
