"""Finds the datasets and training runs that a task's arguments name, as in `--init=/path` or in JSON."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import is_dataclass
from typing import Any

from airflow_torch.storage.location import protocol_of
from airflow_torch.workspace.layout import ATTEMPT_PATTERN, DATASETS, RUNS

_NAME = r"[^/\s]+"
_OUR_FOLDER = rf"/(?:{DATASETS}/{_NAME}/{ATTEMPT_PATTERN}|{RUNS}(?:/{_NAME}){{3}}/\d+)(?!\w)"
_SEPARATORS = r"""\s=,;:'"()\[\]{}"""
_START = rf"(?:(?<![^{_SEPARATORS}])|(?<=^-\w))"
# A workspace's own path may hold any separator. fsspec would take "::" for the start of another URI.
_WORKSPACE = r"(?:\w+://|~?/)(?:(?!://|::).){0,1024}?"
_IN_OUR_FOLDER = re.compile(rf"{_START}(?=({_WORKSPACE}{_OUR_FOLDER}[^{_SEPARATORS}]*))")
# It may be a link to one.
_LOCAL_PATH = re.compile(rf"{_START}~?/(?!/)[^{_SEPARATORS}]+")


def paths_in(value: Any, workspace: str) -> set[str]:
    """What may lie in a dataset or a run, on this host or on the workspace's own bucket or server.

    Any other host is left out: an argument must not draw a request, or the task's credentials, to it.
    """
    found = set()
    for text in set(_texts(value)):
        found |= {*_IN_OUR_FOLDER.findall(text), *_LOCAL_PATH.findall(text)}
    return {path for path in found if protocol_of(path) == "file" or _store(path) == _store(workspace)}


def _store(uri: str) -> tuple[str, str]:
    return protocol_of(uri), uri.partition("://")[2].partition("/")[0]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, Mapping):
        yield from _texts([*value.keys(), *value.values()])
    elif isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray | range):
        for item in value:
            yield from _texts(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _texts(getattr(value, "__dict__", None))
