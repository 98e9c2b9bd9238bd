"""Sharded tensors as plain ones and back, at any world size.

Where a tensor is cut by rows, as FSDP does, each rank stores its own. Any other is stored whole.
"""

import sys
from typing import Any

import torch

from airflow_torch.errors import ConfigurationError
from airflow_torch.rank.torch_internals import tree_leaves, tree_map, tree_map_only

_MARK = "airflow_torch_shard_of"


def find_dtensors(state: Any) -> list[Any]:
    """Its DTensors. Importing their module takes a second, and without it there are none."""
    module = sys.modules.get("torch.distributed.tensor")
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, module.DTensor)] if module else []


def has_stored_shards(state: Any) -> bool:
    return any(map(_is_plain, tree_leaves(state, is_leaf=_is_plain)))


def to_plain(state: Any) -> Any:
    from torch.distributed.tensor import DTensor

    return tree_map_only(DTensor, _plain, state)


def from_plain(own: Any, ranks: list[Any], live: list[Any]) -> Any:
    """`own`, with its shards cut from `ranks`: itself alone, or after a resize all old ranks' states.

    :param live: the script's sharded tensors, which tell how to lay them out. With none, they come whole
    """
    layouts = {_layout(one): one for one in live if not any(place.is_partial() for place in one.placements)}

    def rebuild(value: Any, *parts: Any) -> Any:
        return _rebuild(list(parts), layouts) if _is_plain(value) else value

    return tree_map(rebuild, own, *ranks, is_leaf=_is_plain)


def _is_plain(value: Any) -> bool:
    return isinstance(value, dict) and _MARK in value


def _layout(tensor: Any) -> str:
    return f"{tensor.device_mesh.mesh_dim_names} {', '.join(map(str, tensor.placements))}"


def _plain(tensor: Any) -> dict[str, Any]:
    stored = {_MARK: tuple(tensor.shape), "layout": _layout(tensor)}
    if (rows := _own_rows(tensor, tensor.shape)) is None:  # as Adafactor's sums over rows
        return stored | {"whole": tensor.full_tensor()}
    return stored | {"first_row": rows[0], "rows": tensor.to_local()}


def _rebuild(parts: list[dict[str, Any]], layouts: dict[str, Any]) -> torch.Tensor:
    shape, is_whole = torch.Size(parts[0][_MARK]), "whole" in parts[0]
    if not layouts:
        return parts[0]["whole"].clone() if is_whole else _slice_rows(parts, 0, shape[0])
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    same = layouts.get(parts[0].get("layout", ""))
    like = next(iter(layouts.values())) if same is None else same
    mesh, placements = like.device_mesh, like.placements
    if is_whole:
        placements = [Replicate()] * mesh.ndim if same is None else placements
        return distribute_tensor(parts[0]["whole"].clone(), mesh, placements, src_data_rank=None)
    if (rows := _own_rows(like, shape)) is None:
        raise _layout_error()
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(_slice_rows(parts, *rows), mesh, placements, shape=shape, stride=stride)


def _slice_rows(parts: list[dict[str, Any]], start: int, stop: int) -> torch.Tensor:
    # On a mesh that also replicates, several ranks have stored the same rows.
    runs = sorted({part["first_row"]: part["rows"] for part in parts}.items())
    rows = torch.cat([run[max(0, start - first) : max(0, stop - first)] for first, run in runs])
    if len(rows) != stop - start:
        raise _layout_error()
    return rows


def _own_rows(like: Any, shape: torch.Size) -> tuple[int, int] | None:
    """As `torch.chunk` cuts them: the last ranks may get none. None unless only the rows are cut, once."""
    from torch.distributed.tensor import Shard

    cuts = [(axis, place) for axis, place in enumerate(like.placements) if not place.is_replicate()]
    if len(cuts) != 1 or type(cuts[0][1]) is not Shard or cuts[0][1].dim:
        return None
    rank, ranks = like.device_mesh.get_local_rank(cuts[0][0]), like.device_mesh.size(cuts[0][0])
    each = -(-shape[0] // ranks)
    return min(rank * each, shape[0]), min((rank + 1) * each, shape[0])


def _layout_error() -> ConfigurationError:
    return ConfigurationError(
        "The checkpoint's tensors were sharded in another way than the model is now. Shard it as before, "
        "and do so before run.resume."
    )
