"""Stores a model as safetensors, with the features that it was trained on beside it."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.inference.model_inputs import DIGEST_KEY, FEATURES_NAME, ModelInputs
from airflow_torch.inference.tensor_files import file_content, is_storable, size_of
from airflow_torch.inference.tensor_rows import is_sharded, own_part, pieces
from airflow_torch.inference.weights import FORMAT_VERSION, refuse_nan
from airflow_torch.inference.wrapping import uncompiled_name
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import MODEL_INDEX_NAME, MODEL_NAME
from airflow_torch.workspace.model_files import (
    INDEX_VERSION,
    VERSION_KEY,
    read_index,
    remove_model,
    shard_name,
)

MAX_FILE_BYTES = 1 << 30
_METADATA = {"format": "pt", VERSION_KEY: str(FORMAT_VERSION)}


class ModelWriter:
    """One rank calls `write`. If the state is sharded, all make the writer, and the others call `send`."""

    def __init__(self, state: Mapping[str, Any], max_file_bytes: int = MAX_FILE_BYTES) -> None:
        if others := [name for name, value in state.items() if not is_storable(value)]:
            raise ConfigurationError(
                f"safetensors holds only tensors, dense and of common dtypes, and the state has {others}. "
                "Make them buffers, or save the model yourself under AIRFLOW_TORCH_OUTPUT."
            )
        # Tied weights are stored under each name, so that a plain load_state_dict takes the files.
        self._tensors = {uncompiled_name(name): value for name, value in state.items()}
        self._is_sharded = any(map(is_sharded, state.values()))
        self._groups = _groups(self._tensors, max_file_bytes)
        self.name = MODEL_NAME if len(self._groups) == 1 else MODEL_INDEX_NAME
        self._refuse_nan()

    def write(self, folder: Location, inputs: ModelInputs) -> Location:
        """It replaces the folder's model. A kill leaves the old one or the new one."""
        model, own = folder / self.name, {DIGEST_KEY: inputs.digest()}
        # A model is never without its features, and an earlier one keeps its own until it is replaced.
        if is_first := not (folder / FEATURES_NAME).exists():
            inputs.write_beside(model)
        files: dict[str, str] = {}
        if self.name == MODEL_NAME:
            _write_file(model, self._tensors, _METADATA | own)
        else:
            for name, tensors in zip(_free_shard_names(model, len(self._groups)), self._groups, strict=True):
                _write_file(folder / name, tensors, _METADATA)
                files |= dict.fromkeys(tensors, name)
            size = sum(map(size_of, self._tensors.values()))
            metadata = {"total_size": size, VERSION_KEY: INDEX_VERSION, **own}
            model.write_json({"metadata": metadata, "weight_map": files})
        if not is_first:
            inputs.write_beside(model)
        remove_model(folder, keep={self.name, *files.values()})
        return model

    def send(self) -> None:
        if self._is_sharded:
            for tensors in self._groups:
                deque(file_content(tensors, {}), maxlen=0)

    def _refuse_nan(self) -> None:
        """Before any file is touched, and on all ranks alike."""
        found = [name for name, tensor in self._tensors.items() if _has_nan(own_part(tensor))][:1]
        if self._is_sharded:
            ranks: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(ranks, found)
            found = [name for names in ranks for name in names]
        refuse_nan(dict.fromkeys(found, torch.tensor(torch.nan)), "the model")


def _groups(tensors: Mapping[str, torch.Tensor], most: int) -> list[dict[str, torch.Tensor]]:
    """The tensors of each file, in the model's order. One that is too large has a file to itself."""
    groups: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + size_of(tensor) > most:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += size_of(tensor)
    return groups


def _free_shard_names(index: Location, count: int) -> list[str]:
    """The usual ones, or with one more digit if the index that is there now lists those."""
    taken: set[str] = set()
    with suppress(FileNotFoundError, ConfigurationError, DamagedDataError):
        taken.update(read_index(index)[0].values())
    names = [shard_name(number, count) for number in range(1, count + 1)]
    return names if taken.isdisjoint(names) else [name.replace("-0", "-00") for name in names]


def _has_nan(part: torch.Tensor) -> bool:
    runs = pieces(range(len(part)), part.shape, part.dtype) if part.is_floating_point() else []
    return any(part[rows.start : rows.stop].isnan().any() for rows in runs)


def _write_file(file: Location, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    with file.atomic_write() as draft, draft.open("wb") as stream:
        stream.writelines(file_content(tensors, metadata))
