"""What PEFT does to a model: it wraps layers, copies some, and adds weights. Known by names, not imported."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from airflow_torch.errors import ConfigurationError

_WRAPPER = re.compile(r"\.(base_layer|original_module)(?=\.)")
_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")


def unadapted_name(name: str) -> str:
    """A key of a `state_dict`, as it was before PEFT wrapped its layer."""
    return _WRAPPER.sub("", name)


def original_name(name: str) -> str:
    """For a weight of `modules_to_save`, the one that it is a copy of. Any other stays."""
    return _COPY.sub(".original_module", name)


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(module, "peft_config") for module in model.modules())


def initialize_adapters(model: nn.Module, wanted: set[str]) -> None:
    """As PEFT did when it added them. `wanted` has the names, in this model, of what no file holds."""
    configs: dict[str, Any] = model.peft_config  # type: ignore[assignment]
    for adapter, config in configs.items():
        is_new = any(adapter in original_name(name).split(".") for name in wanted)
        if is_new and not _is_plain_lora(config):
            raise ConfigurationError(
                f"The adapter {adapter!r} cannot be initialized from the meta device. Only LoRA can, with "
                "init_lora_weights True, False or 'gaussian', and no DoRA or trainable tokens. Build the "
                "model with from_pretrained, or start from a model that was saved with its adapter."
            )
        for layer in _lora_layers(model) if is_new else ():
            layer.reset_lora_parameters(adapter, config.init_lora_weights)
    for name in sorted(wanted):
        if (original := original_name(name)) != name:
            _tensor(model, name).copy_(_tensor(model, original))


def _is_plain_lora(config: Any) -> bool:
    """The others compute their first values from the pretrained weights, or in code that cannot be rerun."""
    return (
        config.peft_type == "LORA"
        and config.init_lora_weights in (True, False, "gaussian")
        and not (config.use_dora or getattr(config, "trainable_token_indices", None))
    )


def _lora_layers(model: nn.Module) -> Iterator[Any]:
    return (module for module in model.modules() if hasattr(type(module), "reset_lora_parameters"))


def _tensor(model: nn.Module, name: str) -> torch.Tensor:
    path, _, attribute = name.rpartition(".")
    tensor: torch.Tensor = getattr(model.get_submodule(path), attribute)
    return tensor
