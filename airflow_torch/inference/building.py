"""Makes the module of a saved model, and calls the user's functions on it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from airflow_torch.errors import AirflowTorchError, ConfigurationError, OutOfMemoryError
from airflow_torch.inference.config import ScoringConfig
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.weights import load_model
from airflow_torch.prepare.encoding.fitted import load_features
from airflow_torch.settings.functions import user_code_error


def build_module(config: ScoringConfig, inputs: ModelInputs, device: torch.device) -> nn.Module:
    """With its weights, on the device, and in evaluation mode."""
    assert config.build, "the config is checked and loaded"
    model = call_user("build", config.build, load_features(inputs.features), **config.build_kwargs)
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"build must return a torch.nn.Module, not a {type(model).__name__}.")
    load_model(model, config.model.uri, config.model.options)
    return call_user("Moving the model", model.to, device).eval()


def call_user(title: str, function: Callable[..., Any], /, *arguments: Any, **kwargs: Any) -> Any:
    try:
        return function(*arguments, **kwargs)
    except AirflowTorchError:
        raise
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise OutOfMemoryError(f"Scoring ran out of memory. Lower batch_size. {error}") from None
    except (Exception, SystemExit) as error:
        raise user_code_error(title, error) from None
