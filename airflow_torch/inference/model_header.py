"""What a saved model says of itself. Reading it needs neither torch nor the weights."""

import json
from contextlib import suppress
from typing import Any

from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import is_index, read_index

METADATA = "__metadata__"
RECORD_NAME = "model-record.json"
RECORD_KEY = "airflow_torch_record"  # in the metadata of the weights: the id of their record
# While a model is being replaced, the files that belong beside the new one. Its record is written last.
NEXT_FOLDER = ".next-model"
_MOST_HEADER_BYTES = 100_000_000  # as in safetensors


def read_header(file: Location) -> tuple[dict[str, Any], int]:
    """A safetensors file's header, and where its data begins. Raises ValueError if it has none."""
    size = int.from_bytes(file.read_bytes(0, 8), "little")
    if size > _MOST_HEADER_BYTES or not isinstance(header := json.loads(file.read_bytes(8, 8 + size)), dict):
        raise ValueError("it has no header")
    return header, 8 + size


def read_metadata(model: Location) -> dict[str, Any]:
    if is_index(model):
        return read_index(model)[1]
    try:
        return dict(read_header(model)[0][METADATA])
    except (KeyError, TypeError, ValueError):  # whoever loads the weights reports a damaged file
        return {}


def file_beside(model: Location, name: str) -> Location:
    """Where a save was killed just after the weights, their other files are not in place yet."""
    waiting = model.parent / NEXT_FOLDER
    if (record := waiting / RECORD_NAME).exists() and model.exists():
        with suppress(FileNotFoundError):  # the save has gone on
            if record.read_json().get("id") == read_metadata(model).get(RECORD_KEY):
                return waiting / name
    return model.parent / name
