"""Every private name of torch that models and training need. Its test fails when one of them moves."""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

# The child in which `torch.compile` keeps the module that it was given.
COMPILED_CHILD = "_orig_mod"


def persistent_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own buffers that `state_dict` has. Calling that would run FSDP's hooks in every step."""
    left_out = module._non_persistent_buffers_set
    return {name: one for name, one in module._buffers.items() if one is not None and name not in left_out}


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def tensor_version(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def default_fsdp_collectives() -> tuple[Any, Any]:
    """The all-gather and the reduce-scatter that FSDP uses unless it is given others."""
    # Here, since importing FSDP takes a second.
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

    return DefaultAllGather(), DefaultReduceScatter()
