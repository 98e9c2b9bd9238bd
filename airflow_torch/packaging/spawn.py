"""Lets code that arrived by value go on to spawned processes, such as a DataLoader's workers.

multiprocessing sends classes and functions by name, and no process on a node can import a DAG file.
"""

import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from airflow_torch.packaging.pickling import loads, serialise


def send_by_value() -> None:
    """From now on, in this process. Only what multiprocessing would have refused is affected."""
    setattr(ForkingPickler, "reducer_override", _reduce)  # noqa: B010


def _reduce(_: ForkingPickler, value: Any) -> Any:
    if issubclass(type(value), type | FunctionType) and not _has_name(value):
        return _arrive, (serialise(value),)
    return NotImplemented


def _arrive(content: bytes) -> Any:
    send_by_value()  # a worker may send an instance back
    return loads(content)


def _has_name(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value
