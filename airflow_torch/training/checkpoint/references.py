"""A state as a skeleton of plain values, in which a reference stands for each tensor, and back."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from airflow_torch.training.checkpoint.shards import is_dtensor, layout_of, local_part

Path = tuple[Any, ...]  # the keys and indices that lead to a value
Reference = dict[str, Any]

KEY = "airflow_torch_tensor"
_SAFETENSORS_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


@dataclass(frozen=True)
class SavedState:
    """What one rank has read. "weights" and "objects", in `shared` or in `own`, hold the user's by name."""

    step: int
    world_size: int  # of the run that saved it
    shared: dict[str, Any]  # what is the same on all ranks
    own: dict[str, Any]  # a rank that is new gets an old rank's
    per_rank: list[dict[str, Any]]  # each old rank's own, where a strategy must merge them

    def by_name(self, part: str) -> dict[str, Any]:
        return self.shared[part] | self.own.get(part, {})


def leaves(state: Any, mark: str = KEY, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Its tensors, and its dicts that have the key `mark`."""
    if isinstance(state, torch.Tensor) or (isinstance(state, dict) and mark in state):
        yield path, state
    elif isinstance(state, dict | list | tuple | deque):
        for name, value in state.items() if isinstance(state, dict) else enumerate(state):
            if not isinstance(value, int | float):  # most of a generator's state
                yield from leaves(value, mark, (*path, name))


def references_in(skeleton: Any) -> list[tuple[Path, Reference]]:
    return [(path, leaf) for path, leaf in leaves(skeleton) if isinstance(leaf, dict)]


def fits_safetensors(tensor: torch.Tensor) -> bool:
    """Not so a sparse or quantised one, which stays in the skeleton unless it is sharded."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.dtype in _SAFETENSORS_DTYPES and not (tensor.is_meta or tensor.is_nested)


def identity(tensor: torch.Tensor) -> Any:
    """The same for tied weights, and for a parameter and its entry in a `state_dict`."""
    if not fits_safetensors(local := local_part(tensor)):
        return id(local)
    return local.untyped_storage(), local.storage_offset(), local.shape, local.stride(), local.dtype


def key_for(path: Path) -> str:
    """As "model.0.weight"."""
    return ".".join(map(str, path[1:] if path[0] in ("weights", "objects") else path))


def reference_to(key: str, tensor: torch.Tensor) -> Reference:
    return {
        KEY: key,
        "shape": tuple(tensor.shape),
        "dtype": tensor.dtype,
        "layout": layout_of(tensor) if is_dtensor(tensor) else None,
        "on_device": not tensor.is_cpu,
    }


def with_replaced(state: Any, replacements: Mapping[int, Any]) -> Any:
    """A deep copy, with these in place of the values that have their ids."""
    return copy.deepcopy(state, dict(replacements))


def with_tensors(skeleton: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """A reference to none of them stays."""
    kept = {
        id(leaf): leaf if isinstance(leaf, torch.Tensor) else tensors.get(leaf[KEY], leaf)
        for _, leaf in leaves(skeleton)
    }
    return with_replaced(skeleton, kept)
