"""Loads a saved model's weights into a module. Each rank reads only the rows that it holds."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from airflow_torch.errors import ConfigurationError, DataError, NonFiniteLossError
from airflow_torch.inference import meta_device
from airflow_torch.inference.grown_weights import check_growth
from airflow_torch.inference.meta_device import describe_names
from airflow_torch.inference.model_header import read_metadata
from airflow_torch.inference.stored_names import stored_names
from airflow_torch.inference.tensor_files import StoredTensor, list_tensors
from airflow_torch.inference.tensor_rows import is_sharded, overlap, own_box, pieces, put_rows
from airflow_torch.inference.wrapping import uncompiled_name, unwrap
from airflow_torch.prepare.encoding.compatibility import VocabularyGrowth
from airflow_torch.rank.torch_internals import tree_leaves
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import CONFIG_NAME, VERSION_KEY, is_index, model_at

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_READERS = 8


@dataclass(frozen=True)
class WeightSource:
    model: Location
    growths: list[VocabularyGrowth] | None = None  # with them, a weight may have more rows than is stored
    new_weights: Sequence[str] = ()  # patterns for those that need not be stored, or not in their shape

    def is_new(self, name: str) -> bool:
        return any(fnmatchcase(f"{uncompiled_name(name)}.", f"{one}.*") for one in self.new_weights)


def refuse_nan(state: Mapping[str, Any], what: str) -> None:
    """An infinity may be a mask, but a NaN is never meant."""
    for name, value in state.items():
        parts = (part for part in tree_leaves(value) if isinstance(part, torch.Tensor))
        if any(part.is_floating_point() and part.isnan().any() for part in parts):
            raise NonFiniteLossError(
                f"The weights {name!r} hold NaN, so {what} was not saved. "
                "Lower the learning rate, clip the gradients, or check the inputs."
            )


def load_model(
    model: nn.Module, result_or_uri: Any, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Load saved weights into a model of the same shape.

    :param model: built as it was for training, with any parts compiled or not; it is changed in place. One
        on the meta device comes to the CPU
    :param result_or_uri: a training task's result, its `model_uri`, or a Hugging Face folder of safetensors
    :param storage_options: passed to fsspec
    """
    uri = result_or_uri.get("model_uri") if isinstance(result_or_uri, Mapping) else result_or_uri
    if not isinstance(uri, str | os.PathLike):
        raise ConfigurationError(f"Expected a training result with a model, or its model_uri, not {uri!r}.")
    if not (file := model_at(place := Location.parse(uri, storage_options))):
        raise ConfigurationError(f"There is no model at {place}. Pass a training result's model_uri.")
    meshes = (one.device_mesh for one in model.parameters() if is_sharded(one))  # type: ignore[attr-defined]
    device = torch.device(next((mesh.device_type for mesh in meshes), "cpu"))
    if unused := fill_model(model, WeightSource(file), device):
        log.warning("The model has no place for %s of %s.", describe_names(unused), file)


def fill_model(
    model: nn.Module,
    source: WeightSource | None,
    device: torch.device,
    shard: Callable[[], torch.device] | None = None,
) -> list[str]:
    """Load the source. What is on the meta device comes to `device`, and is initialized unless it is stored.

    Returns the stored names that were left out. If the model is sharded, all ranks must call.

    :param shard: called for a model on the meta device; returns the device for its parameters
    """
    module = unwrap(model)
    revision = source and source.model.is_local and source.model.revision()
    stored, unused = _match(module, source) if source else ({}, [])
    if meta_device.is_on_meta(module):
        changes = meta_device.count_changes(module)
        empty = meta_device.allocate(module, device, shard() if shard else device)
        own = module.state_dict(keep_vars=True)
        loaded = {id(own[name]) for name, one in stored.items() if one.shape == own[name].shape}
        meta_device.initialize(module, [one for one in empty if id(one) not in loaded], device, changes)
    if source:
        _load(module, stored, source)
        if revision and revision != source.model.revision():
            raise DataError(f"{source.model} was replaced while it was being loaded. Load it again.")
    return unused


def _match(module: nn.Module, source: WeightSource) -> tuple[dict[str, StoredTensor], list[str]]:
    """What is stored for the names of the module's state, for a tied weight only once; and what is left."""
    metadata = read_metadata(source.model)
    if not is_index(source.model):
        version = int(metadata.get(VERSION_KEY, FORMAT_VERSION))
        check_format_version({"version": version}, FORMAT_VERSION, source.model.uri)
    stored = {uncompiled_name(name): one for name, one in list_tensors(source.model).items()}
    own = module.state_dict(keep_vars=True)
    keys = stored_names(module, stored, is_foreign=VERSION_KEY not in metadata)
    firsts: dict[int, str] = {}
    for name, key in keys.items():
        if not source.is_new(name) or _shape(own[name]) == stored[key].shape:
            first = firsts.setdefault(id(own[name]), name)
            if first != name and not _begin_alike(stored[keys[first]], stored[key]):
                raise _mismatch(source, f"It ties {name!r} to {first!r}, and the stored ones differ.")
    unused = sorted(stored.keys() - keys.values())
    if missing := [name for name in own if id(own[name]) not in firsts and not source.is_new(name)]:
        raise _mismatch(source, _describe_missing(missing, unused, source))
    # A pretrained model often has a head for another task.
    is_pretrained = VERSION_KEY not in metadata and (source.model.parent / CONFIG_NAME).exists()
    if unused and not is_pretrained and not source.new_weights:
        raise _mismatch(source, f"It has no place for {describe_names(unused)}.")
    matched = {name: stored[keys[name]] for name in firsts.values()}
    changed = {
        name: (one.shape, shape)
        for name, one in sorted(matched.items())
        if (shape := _shape(own[name])) not in (None, one.shape)
    }
    if source.growths is not None:
        check_growth(changed, source.growths)
    elif wrong := [name for name in changed if is_sharded(own[name]) or own[name].is_meta]:
        raise _mismatch(source, f"The shapes differ for {describe_names(wrong)}.")
    return matched, unused


def _describe_missing(missing: list[str], unused: list[str], source: WeightSource) -> str:
    found = f"Nothing is stored for {describe_names(missing)}"
    can_be_new = source.growths is not None
    if not unused:
        return f"{found}." + " If they are new, name them in run.wrap's new_weights." * can_be_new
    return (
        f"{found}, and the model has no place for the stored {describe_names(unused)}. If these are the same "
        "weights in another form, load them with the library that saved them, as with from_pretrained."
    ) + " Name in run.wrap's new_weights only what should start untrained, such as a new head." * can_be_new


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) else None


def _begin_alike(one: StoredTensor, other: StoredTensor) -> bool:
    rows = one.rows[:64]
    return one.shape == other.shape and one.read(rows).equal(other.read(rows).to(one.dtype))


def _load(module: nn.Module, stored: Mapping[str, StoredTensor], source: WeightSource) -> None:
    own = module.state_dict(keep_vars=True)
    reads: list[tuple[torch.Tensor, StoredTensor, range]] = []
    whole = {}  # for a module that takes its shapes from the state, as a lazy one does
    for name, one in stored.items():
        shape = _shape(own[name])
        if shape is None or (shape != one.shape and source.growths is None):
            whole[id(own[name])] = one.read(one.rows).view(one.shape)
        else:
            mine = overlap(own_box(own[name])[0], one.rows)
            reads += [(own[name], one, rows) for rows in pieces(mine, one.shape, one.dtype)]
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(lambda read: put_rows(read[0], read[2], read[1].read(read[2])), reads))
    try:
        # This runs the module's hooks. It copies nothing that is in its place already.
        module.load_state_dict({name: whole.get(id(value), value) for name, value in own.items()})
    except RuntimeError as error:
        raise _mismatch(source, str(error)) from None


def _mismatch(source: WeightSource, detail: str) -> ConfigurationError:
    return ConfigurationError(f"{source.model} is not of this model's shape. Build the same model. {detail}")
