"""Takes the state of the user's objects, and puts it back."""

import copy
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.wrapping import unwrap


def check_stateful(name: str, value: Any) -> None:
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not has_state and not isinstance(value, dict | torch.Generator):
        raise ConfigurationError(
            f"run.resume cannot restore {name}, a {type(value).__name__}. Pass objects that have state_dict "
            "and load_state_dict, or a torch.Generator. Keep plain values in a dict, and pass that."
        )


def get_state(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, torch.Generator):
        return value.get_state()
    return (unwrap(value) if isinstance(value, nn.Module) else value).state_dict()


def set_state(value: Any, state: Any) -> None:
    if isinstance(value, dict):
        value.clear()
        value.update(state)
    elif isinstance(value, torch.Generator):
        value.set_state(state)
    else:
        (unwrap(value) if isinstance(value, nn.Module) else value).load_state_dict(state)


def frozen_copy(state: Any) -> Any:
    """A copy in host memory, which training can no longer change."""
    tensors = (leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))
    return copy.deepcopy(state, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors})
