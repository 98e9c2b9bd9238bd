"""The files by which a job is watched and stopped, from any host: the request to stop, and the watcher's."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from airflow_torch.storage.format_version import stored_fields
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import JOB_FOLDER, STOP_NAME, WATCHER_NAME

FORMAT_VERSION = 1
TIMED_OUT = "the task's execution_timeout has passed"


@dataclass(frozen=True)
class Stop:
    reason: str = "a newer try took over"
    restart: int | None = None  # from a node to its peers, for that start of the job alone. None is for good
    hang_timeout: float | None = None  # if the job hangs

    def write(self, try_folder: Location) -> None:
        (try_folder / STOP_NAME).write_json({"version": FORMAT_VERSION, **asdict(self)}, durable=False)

    @classmethod
    def read(cls, try_folder: Location) -> "Stop | None":
        file = try_folder / STOP_NAME
        fields = None if file.is_local and not is_listed(file) else _read_fields(file)
        return None if fields is None else cls(**fields)


def is_listed(file: Location) -> bool:
    """As `exists`. NFS remembers for a minute that a file was missing, unless its folder is listed."""
    return file in file.parent.children() if file.is_local else file.exists()


def is_stopped_for_good(try_folder: Location) -> bool:
    return (stop := Stop.read(try_folder)) is not None and stop.restart is None


@dataclass(frozen=True)
class Watcher:
    """The task or trigger that follows the job keeps rewriting this."""

    try_number: int = 0
    deadline: float | None = None  # of the task's execution_timeout
    offsets: Sequence[Sequence[int]] = ()  # of each node's events, as far as they are in the task's log
    time: float = field(default_factory=time.time)

    def write(self, try_folder: Location) -> None:
        file = try_folder / JOB_FOLDER / WATCHER_NAME
        file.write_json({"version": FORMAT_VERSION, **asdict(self)}, durable=False)

    @classmethod
    def read(cls, try_folder: Location) -> "Watcher | None":
        fields = _read_fields(try_folder / JOB_FOLDER / WATCHER_NAME)
        return None if fields is None else cls(**fields)


def _read_fields(file: Location) -> dict[str, Any] | None:
    try:
        return stored_fields(file.read_json(), FORMAT_VERSION, file.uri)
    except FileNotFoundError:
        return None
