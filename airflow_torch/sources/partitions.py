"""How Hive and Spark lay a table's files out: `name=value` folders, and names that hold no data."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from airflow_torch.errors import DataError
from airflow_torch.storage.location import ListedFile, Location

NULL = "__HIVE_DEFAULT_PARTITION__"


def common_folder(source: Location, entries: Sequence[ListedFile]) -> Location:
    """The nearest folder, from `source` upwards, that all of its files lie under."""
    folder = source
    while any(not entry.location.uri.startswith(folder.uri.rstrip("/") + "/") for entry in entries):
        if (folder := folder.parent).uri.endswith(":/"):
            raise DataError(f"The files of {source} lie in several buckets, and a source must have one.")
    return folder


def matches_glob(parts: list[str], glob: list[str]) -> bool:
    """Whether the glob matches this path, or a folder above it."""
    if not glob or not parts:
        return not glob
    if glob[0] == "**":
        return any(matches_glob(parts[start:], glob[1:]) for start in range(len(parts)))
    return (parts[0] == glob[0] or fnmatchcase(parts[0], glob[0])) and matches_glob(parts[1:], glob[1:])


def is_hidden(name: str) -> bool:
    """_SUCCESS, .crc files and _temporary folders are not data."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def partition_values(path: str) -> dict[str, Any]:
    """Those that the folders in a file's relative path give, as text."""
    pairs = (part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
    return {unquote(name): None if value == NULL else unquote(value) for name, value in pairs}


def partition_types(files: Iterable[Mapping[str, str | None]]) -> dict[str, pa.DataType]:
    """The narrowest type from which each value of a column can be written again as it was."""
    texts: dict[str, set[str | None]] = {}
    for values in files:
        for name, value in values.items():
            texts.setdefault(name, set()).add(value)
    return {name: _exact_type([one for one in found if one is not None]) for name, found in texts.items()}


def _exact_type(texts: list[str]) -> pa.DataType:
    for kind in (pa.int32(), pa.int64(), pa.date32(), pa.float64()) if texts else ():
        with suppress(pa.ArrowInvalid, OverflowError, ValueError):  # Python has no year 0
            typed = pa.array(texts).cast(kind).to_pylist()
            round_trips = (
                text in (str(one), str(one).removesuffix(".0"))
                for text, one in zip(texts, typed, strict=True)
            )
            if all(round_trips) and len(set(typed)) == len(texts) and not {"nan", "inf", "-inf"} & set(texts):
                return kind
    return pa.string()
