"""The marks that tasks leave on the datasets and training folders that they use.

usage/<digest of the folder's path>/<try's id>.json

They lie beside what they are about, never inside. Their ages come from the store, so no host's clock counts.
"""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.directories import DirEntry, list_entries
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import USAGE

FORMAT_VERSION = 1
BEAT_SECONDS = 60.0
# Without a beat for this long, the task is taken for dead. Its ranks have then had time to save and stop.
SILENCE_SECONDS = 1200.0
_MARK_NAME = re.compile(r"[0-9a-f]{32}\.json")


@dataclass(frozen=True)
class MarkedFolder:
    """What gets marks: a dataset's folder, or a training task's with all its run folders."""

    workspace: Location
    path: str

    @property
    def folder(self) -> Location:
        return self.workspace / self.path

    @property
    def name(self) -> str:
        return digest(self.path)

    @property
    def marks(self) -> Location:
        return self.workspace / USAGE / self.name


@dataclass(frozen=True)
class Usage:
    """What a mark says."""

    dag_id: str = ""
    run_id: str = ""
    task_id: str = ""
    map_index: int = -1
    path: str = ""  # of the marked folder
    state: Literal["running", "succeeded", "failed"] = "running"
    began: float = 0  # by the store's clock. Unlike the file's time, it survives a copy
    is_result: bool = False  # the task made or reused it, and returned it
    is_published: bool = False  # and sent it out as an asset event

    @property
    def task(self) -> tuple[str, str, int]:
        return self.dag_id, self.task_id, self.map_index

    def write(self, file: Location) -> None:
        file.write_json({"version": FORMAT_VERSION, **asdict(self)}, durable=False)


class UsageMark(NamedTuple):
    file: DirEntry
    use: Usage

    def is_live(self, now: float) -> bool:
        return self.use.state == "running" and now - self.file.modified < SILENCE_SECONDS


def mark_files(folder: Location) -> list[DirEntry]:
    return [
        entry for entry in list_entries(folder) if entry.kind == "file" and _MARK_NAME.fullmatch(entry.name)
    ]


def read_marks(folder: Location) -> list[UsageMark]:
    """A newer format raises ConfigurationError."""
    marks = []
    for file in mark_files(folder):
        with suppress(FileNotFoundError):
            marks.append(UsageMark(file, _read(file.location)))
    return marks


def _read(file: Location) -> Usage:
    try:
        fields = check_format_version(file.read_json(), FORMAT_VERSION, file.uri)
        return Usage(**{name: value for name, value in fields.items() if name != "version"})
    except (DamagedDataError, TypeError):
        return Usage()  # someone used it, and may still
