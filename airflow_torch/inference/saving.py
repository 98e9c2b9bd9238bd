"""Stores a model as safetensors, with its features and its record beside it."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.inference.model_header import NEXT_FOLDER, RECORD_KEY, RECORD_NAME, file_beside
from airflow_torch.inference.model_inputs import DIGEST_KEY, FEATURES_NAME, ModelInputs
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.inference.tensor_files import file_content, is_storable, size_of
from airflow_torch.inference.tensor_rows import is_sharded, own_part, pieces
from airflow_torch.inference.weights import FORMAT_VERSION, refuse_nan
from airflow_torch.inference.wrapping import uncompiled_name
from airflow_torch.storage.hashing import checksum, digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import MODEL_INDEX_NAME, MODEL_NAME
from airflow_torch.workspace.model_files import (
    INDEX_VERSION,
    VERSION_KEY,
    files_of,
    model_in,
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

    def write(
        self,
        folder: Location,
        inputs: ModelInputs,
        record: ModelRecord | None = None,
        others: Mapping[str, bytes] | None = None,
    ) -> Location:
        """It replaces the folder's model. A kill leaves the old one or the new one.

        :param others: more files of the model, by name
        """
        model, others = folder / self.name, others or {}
        content = digest([inputs.digest(), *map(checksum, others.values())])
        record = (record or ModelRecord()).with_files(list(others), content)
        own = {DIGEST_KEY: inputs.digest(), RECORD_KEY: str(record.id)}
        # A model is never without its other files, and an earlier one keeps its own until it is replaced.
        _finish_replacing(folder)
        beside = folder / NEXT_FOLDER if model_in(folder) else folder
        inputs.write_beside(beside / self.name)
        for name, other in others.items():
            (beside / name).write_bytes(other)
        (beside / RECORD_NAME).write_json(record.to_json())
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
        remove_model(folder, keep={self.name, *files.values()})
        _finish_replacing(folder)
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


def copy_model(model: Location, target: Location) -> None:
    """With all that lies beside its weights, in place of the model that the folder `target` has."""
    remove_model(target)
    names = [FEATURES_NAME, *ModelRecord.read_beside(model).files, RECORD_NAME]
    files = {name: file_beside(model, name) for name in names} | {one.name: one for one in files_of(model)}
    for name, file in files.items():
        if file.exists():
            _copy(file, target / name)


def _finish_replacing(folder: Location) -> None:
    """Put the files that wait for the folder's weights in place, or drop them if those never came."""
    waiting, model = folder / NEXT_FOLDER, model_in(folder)
    if model and file_beside(model, RECORD_NAME).parent == waiting:
        names = ModelRecord.read_beside(model).files
        with suppress(FileNotFoundError, DamagedDataError, KeyError):
            for name in set((folder / RECORD_NAME).read_json()["files"]).difference(names):
                if ".." not in name:
                    (folder / name).remove()
        for name in (FEATURES_NAME, *names, RECORD_NAME):
            _copy(waiting / name, folder / name)
        (waiting / RECORD_NAME).remove()
    waiting.remove()


def _copy(file: Location, target: Location) -> None:
    with file.local_copy() as path:
        target.upload(path)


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
