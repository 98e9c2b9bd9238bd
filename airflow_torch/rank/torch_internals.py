"""Every private name of torch that this package uses. tests/rank/test_torch_internals.py fails if one moves.

torch is imported inside the functions, so that a Python without it can load this.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import nn

# The child in which `torch.compile` keeps the module that it was given.
COMPILED_CHILD = "_orig_mod"


def count_collectives() -> int:
    """How many collective operations this rank has entered. With `running_modules`, it shows progress."""
    try:
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (KeyError, AttributeError, RuntimeError):
        return 0


def running_modules() -> tuple[int, ...]:
    """An id for each call of a torch module that the main thread is in. Any loop over a model changes it."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    calls = []
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            calls.append(id(frame))
        frame = frame.f_back
    return tuple(calls)


def tree_leaves(*arguments: Any, **options: Any) -> list[Any]:
    from torch.utils import _pytree

    return _pytree.tree_leaves(*arguments, **options)


def tree_map(*arguments: Any, **options: Any) -> Any:
    from torch.utils import _pytree

    return _pytree.tree_map(*arguments, **options)


def tree_map_only(*arguments: Any, **options: Any) -> Any:
    from torch.utils import _pytree

    return _pytree.tree_map_only(*arguments, **options)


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
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

    return DefaultAllGather(), DefaultReduceScatter()
