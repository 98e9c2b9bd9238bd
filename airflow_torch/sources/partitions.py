"""How Hive and Spark lay a table's files out: `name=value` folders, and names that hold no data."""

from collections.abc import Sequence
from urllib.parse import unquote

from airflow_torch.storage.location import FileEntry, Location

_NULL = "__HIVE_DEFAULT_PARTITION__"


def common_folder(source: Location, entries: Sequence[FileEntry]) -> Location:
    """The nearest folder, from `source` upwards, that all of its files lie under."""
    folder = source
    while any(not entry.location.uri.startswith(folder.uri.rstrip("/") + "/") for entry in entries):
        folder = folder.parent
    return folder


def is_hidden(name: str) -> bool:
    """_SUCCESS, .crc files and _temporary folders are not data."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def partition_values(path: str) -> dict[str, str | None]:
    """Those that the folders in a file's relative path give."""
    pairs = (part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}
