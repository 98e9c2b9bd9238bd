"""The `build` of a model that describes itself. A model stores their source, as it would the user's."""

from typing import Any


def from_config(
    features: Any, /, model_class: Any, config_class: Any, config: Any, adapter: Any = None
) -> Any:
    """A Hugging Face model, with PEFT's adapter if it had one."""
    model = model_class(config_class.from_dict(config))
    for weight in model.parameters():  # not the buffers, which from_pretrained keeps exact too
        if weight.is_floating_point() and model.config.dtype:
            weight.data = weight.data.to(model.config.dtype)
    return adapter(model) if adapter else model


def from_hyperparameters(features: Any, /, module_class: Any, **hyperparameters: Any) -> Any:
    return module_class(**hyperparameters)
