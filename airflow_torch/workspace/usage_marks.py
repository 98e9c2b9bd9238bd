"""The marks that tasks leave on the datasets and training folders that they use, and cleanups' notices.

usage/<digest of the folder's path>/<try's id>.json

They lie beside what they are about, never inside. Their ages come from the store, so no host's clock counts.

A task may start to use a folder just as a cleanup starts to delete it.
The task writes its mark, then looks for a notice, and waits while there is one. The cleanup writes its
notice, then looks for new marks, and gives way if there is one. So at least one of them sees the other.
"""

import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.directories import DirEntry, list_entries, remove_file
from airflow_torch.storage.format_version import stored_fields
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import NOTICE_PREFIX, USAGE

log = logging.getLogger(__name__)

NOTICE_NAME = re.compile(re.escape(NOTICE_PREFIX) + "[0-9a-f]{32}-[0-9a-f]{32}")
# A task respects a notice for this long, so a killed cleanup holds nobody up. A cleanup acts well within it.
_VALID_SECONDS = 60.0
_ACTING_SECONDS = 20.0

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
    extra_seconds: float = 0  # for a job that may go on so long with nobody to renew the mark

    @property
    def task(self) -> tuple[str, str, int]:
        return self.dag_id, self.task_id, self.map_index

    def write(self, file: Location) -> None:
        fields = {name: value for name, value in asdict(self).items() if value or name != "extra_seconds"}
        file.write_json({"version": FORMAT_VERSION, **fields}, durable=False)


class UsageMark(NamedTuple):
    file: DirEntry
    usage: Usage

    def is_live(self, now: float) -> bool:
        silence = now - self.file.modified
        return self.usage.state == "running" and silence < SILENCE_SECONDS + self.usage.extra_seconds


def _mark_files(folder: Location) -> list[DirEntry]:
    return [
        entry for entry in list_entries(folder) if entry.kind == "file" and _MARK_NAME.fullmatch(entry.name)
    ]


def read_marks(folder: Location) -> list[UsageMark]:
    """A newer format raises ConfigurationError."""
    marks = []
    for file in _mark_files(folder):
        with suppress(FileNotFoundError):
            marks.append(UsageMark(file, _read(file.location)))
    return marks


def _read(file: Location) -> Usage:
    try:
        fields = stored_fields(file.read_json(), FORMAT_VERSION, file.uri)
        return Usage(**fields)
    except (DamagedDataError, TypeError):
        return Usage()  # someone used it, and may still


class DeletionNotice:
    def __init__(self, marked: MarkedFolder, known: list[UsageMark]) -> None:
        self.file = marked.workspace / f"{NOTICE_PREFIX}{marked.name}-{uuid.uuid4().hex}"
        self._marked = marked
        self._known = {mark.file for mark in known}
        self._written_at = time.monotonic()

    def is_late(self) -> bool:
        return time.monotonic() - self._written_at > _ACTING_SECONDS

    def may_delete(self) -> bool:
        """No task has come since the known marks were read, and one that comes now will wait."""
        return set(_mark_files(self._marked.marks)) <= self._known and not self.is_late()

    def is_the_only_one(self) -> bool:
        return all(entry.location == self.file for entry in _notices(self._marked))


@contextmanager
def announce_deletion(marked: MarkedFolder, known: list[UsageMark]) -> Iterator[DeletionNotice]:
    notice = DeletionNotice(marked, known)
    try:
        write_marker(notice.file)
        yield notice
    finally:
        with suppress(OSError):
            remove_file(notice.file)


def wait_for_cleanups(marked: MarkedFolder, now: float) -> None:
    """The task's side, once its mark is written. `now` is by the store's clock."""
    if not (notices := _notices(marked)):
        return
    log.info("A cleanup is looking at %s.", marked.folder)
    left = _VALID_SECONDS - max(now - max(entry.modified for entry in notices), 0)
    deadline = time.monotonic() + left
    while time.monotonic() < deadline and set(notices) & set(_notices(marked)):
        time.sleep(0.2)


def write_marker(file: Location, **fields: Any) -> None:
    """A file that says most by being there. Where the disk is full, an empty one does."""
    try:
        file.write_json({"version": FORMAT_VERSION, **fields}, durable=bool(fields))
    except ConnectionError:
        raise
    except OSError:
        file.write_bytes(b"", durable=False)


def _notices(marked: MarkedFolder) -> list[DirEntry]:
    prefix = f"{NOTICE_PREFIX}{marked.name}-"
    return [entry for entry in list_entries(marked.workspace) if entry.name.startswith(prefix)]
