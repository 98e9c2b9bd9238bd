"""Stores a model as safetensors, with the features that it was trained on beside it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from airflow_torch.errors import ConfigurationError, DamagedDataError, NonFiniteLossError
from airflow_torch.inference.grown_weights import grow_weights
from airflow_torch.inference.model_inputs import DIGEST_KEY, ModelInputs
from airflow_torch.inference.wrapping import uncompiled_name, unwrap
from airflow_torch.prepare.encoding.compatibility import VocabularyGrowth
from airflow_torch.rank.torch_internals import tree_leaves
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location

FORMAT_VERSION = 1
_VERSION_KEY = "airflow_torch_version"


def full_state_dict(model: nn.Module, *, on_this_rank: bool) -> dict[str, Any]:
    """For a sharded model every rank must call this. Only one that keeps the weights needs the room."""
    state = {}
    for name, value in unwrap(model).state_dict().items():
        whole = value.full_tensor().cpu() if hasattr(value, "device_mesh") else value
        if on_this_rank:
            state[name] = whole
    return state


def _shard_like(state: dict[str, torch.Tensor], like: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    for name, own in like.items():
        if hasattr(own, "device_mesh") and name in state:
            from torch.distributed.tensor import distribute_tensor  # slow, and FSDP has imported it

            state[name] = distribute_tensor(state[name], own.device_mesh, own.placements, src_data_rank=None)
    return state


def refuse_nan(state: Mapping[str, Any], what: str) -> None:
    """An infinity may be a mask, but a NaN is never meant."""
    for name, value in state.items():
        parts = (part for part in tree_leaves(value) if isinstance(part, torch.Tensor))
        if any(part.is_floating_point() and part.isnan().any() for part in parts):
            raise NonFiniteLossError(
                f"The weights {name!r} hold NaN, so {what} was not saved. "
                "Lower the learning rate, clip the gradients, or check the inputs."
            )


def write_model(file: Location, state: Mapping[str, Any], inputs: ModelInputs) -> None:
    if others := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise ConfigurationError(
            f"safetensors holds only tensors, and the model's state has {others}. "
            "Make them buffers, or save the model yourself under AIRFLOW_TORCH_OUTPUT."
        )
    # Tied weights are stored under each name, so that a plain load_state_dict takes the file.
    tensors = {
        uncompiled_name(name): value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in state.items()
    }
    refuse_nan(tensors, "the model")
    metadata = {"format": "pt", _VERSION_KEY: str(FORMAT_VERSION), DIGEST_KEY: inputs.write_beside(file)}
    with file.atomic_write() as draft:
        # safetensors makes a file that only its owner can read, whatever the umask says.
        draft.touch()
        usual_mode = draft.stat().st_mode
        safetensors.torch.save_file(tensors, draft, metadata)
        draft.chmod(usual_mode)
        _sort_metadata(draft)


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in a random order, which would give equal models different bytes."""
    with path.open("r+b") as stream:
        header = stream.read(int.from_bytes(stream.read(8), "little"))
        items = json.loads(header)["__metadata__"].items()
        found, wanted = (json.dumps(dict(i), separators=(",", ":")).encode() for i in (items, sorted(items)))
        stream.seek(8)
        stream.write(header.replace(found, wanted, 1))


def load_model(
    model: nn.Module, result_or_uri: Any, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Load saved weights into a model of the same shape.

    :param model: built as it was for training, with any parts compiled or not; it is changed in place
    :param result_or_uri: a training task's result, or its `model_uri`
    :param storage_options: passed to fsspec
    """
    uri = result_or_uri.get("model_uri") if isinstance(result_or_uri, Mapping) else result_or_uri
    if not isinstance(uri, str | os.PathLike):
        raise ConfigurationError(f"Expected a training result with a model, or its model_uri, not {uri!r}.")
    load_weights(model, Location.parse(uri, storage_options))


def load_weights(model: nn.Module, file: Location, growths: list[VocabularyGrowth] | None = None) -> None:
    """With `growths`, a weight may have more rows than in the file."""
    module = unwrap(model)
    own = module.state_dict()
    names = {uncompiled_name(name): name for name in own}
    state = {names.get(uncompiled_name(name), name): value for name, value in _read_weights(file).items()}
    if growths is not None:
        state = grow_weights(state, own, growths)
    try:
        module.load_state_dict(_shard_like(state, own))
    except RuntimeError as error:
        raise ConfigurationError(
            f"{file} is not of this model's shape. Build the same model. {error}"
        ) from None


def _read_weights(file: Location) -> dict[str, torch.Tensor]:
    try:
        with file.local_copy() as path, safetensors.safe_open(path, "pt") as stored:
            version = int((stored.metadata() or {}).get(_VERSION_KEY, FORMAT_VERSION))
            check_format_version({"version": version}, FORMAT_VERSION, file.uri)
            return {name: stored.get_tensor(name) for name in list(stored.keys())}
    except FileNotFoundError:
        raise ConfigurationError(
            f"There is no model at {file}. Pass a training result's model_uri."
        ) from None
    except safetensors.SafetensorError as error:
        raise DamagedDataError(f"{file} is not a whole safetensors file ({error}).") from None
