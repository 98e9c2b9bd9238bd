"""What a saved model says of itself. Reading it needs neither torch nor the weights."""

import json
from typing import Any

from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import is_index, read_index

METADATA = "__metadata__"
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
