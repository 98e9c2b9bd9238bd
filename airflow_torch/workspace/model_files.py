"""The files of a saved model, in Hugging Face's layout: one of safetensors, or several with an index.

A model is named by the file that was written last: the only one, or the index.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import MODEL_INDEX_NAME, MODEL_NAME

INDEX_VERSION = 2  # a single file is version 1
VERSION_KEY = "airflow_torch_version"  # in the metadata of either
CONFIG_NAME = "config.json"  # Hugging Face's
_SHARD_NAME = re.compile(r"model-\d{5,}-of-\d{5,}\.safetensors")


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def is_index(model: Location) -> bool:
    return model.name.endswith(".index.json")


def model_in(folder: Location) -> Location | None:
    """A single file wins over an index, as in Hugging Face's libraries."""
    return next((file for name in (MODEL_NAME, MODEL_INDEX_NAME) if (file := folder / name).exists()), None)


def model_at(place: Location) -> Location | None:
    """`place` is a model's file or its folder."""
    if place.is_folder():
        return model_in(place)
    return place if place.exists() else None


def find_model(name: str, reference: Any, locate: Callable[[str | os.PathLike[str]], Location]) -> Location:
    """`reference` is the argument of that name: a training task's result, its `model_uri`, or a folder."""
    uri = reference.get("model_uri") if isinstance(reference, Mapping) else reference
    if isinstance(uri, str | os.PathLike) and (model := model_at(locate(uri))):
        return model
    raise ConfigurationError(
        f"{name} must be a training result that has a model, or its model_uri; {uri!r:.300} is no file, and "
        f"no folder with {MODEL_NAME} or {MODEL_INDEX_NAME}."
    )


def read_index(index: Location) -> tuple[dict[str, str], dict[str, Any]]:
    """The name of each weight's file, and the metadata."""
    document = index.read_json()
    try:
        metadata = dict(document.get("metadata") or {})
        files = dict(document["weight_map"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedDataError(f"{index} is no index of a model's files ({error!r}).") from None
    check_format_version({"version": metadata.get(VERSION_KEY, INDEX_VERSION)}, INDEX_VERSION, index.uri)
    if odd := [name for name in files.values() if not isinstance(name, str) or "/" in name]:
        raise DamagedDataError(f"{index} names {odd[0]!r}, which is no file beside it.")
    return files, metadata


def files_of(model: Location) -> list[Location]:
    """All of them, with the one that names the model last."""
    shards = sorted(set(read_index(model)[0].values())) if is_index(model) else []
    return [*(model.parent / name for name in shards), model]


def remove_model(folder: Location, keep: Collection[str] = ()) -> None:
    """All files of either layout but those named. An index goes before its shards."""
    shards = [file.name for file in folder.children() if _SHARD_NAME.fullmatch(file.name)]
    for name in (MODEL_INDEX_NAME, MODEL_NAME, *shards):
        if name not in keep:
            (folder / name).remove()
