"""Finds the datasets and run folders of a workspace, and how each one stands."""

import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from airflow_torch.datasets import manifest
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.storage.directories import DirEntry, list_entries, subfolders, walk
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import (
    ABANDONED_NAME,
    ATTEMPT_PATTERN,
    CURRENT_NAME,
    DATASETS,
    OWNER_NAME,
    PUBLISHED_NAME,
    REMOVED_NAME,
    RUNS,
    UNFINISHED_MARKER,
)
from airflow_torch.workspace.runs import read_state
from airflow_torch.workspace.usage_marks import MarkedFolder, UsageMark, read_marks

log = logging.getLogger(__name__)

# "removed" is what a cleanup has begun to delete.
State = Literal["finished", "unfinished", "removed"]


@dataclass(frozen=True, eq=False)
class ScannedFolder:
    """A dataset, a part or a run folder, as the scan found it."""

    kind: Literal["dataset", "part", "run"]
    folder: Location
    marked_folder: MarkedFolder
    marks: list[UsageMark]
    state: State
    written: float
    is_published: bool = False  # of a run
    attempt: int = 0  # of a run: the last try that worked in it

    @property
    def owner_file(self) -> Location:
        """The file that shows the folder to be ours."""
        return self.folder / (UNFINISHED_MARKER if self.kind == "dataset" else OWNER_NAME)

    @property
    def last_used(self) -> float:
        return max([self.written, *(mark.file.modified for mark in self.marks)])


def scan_workspace(workspace: Location, check_stop: Callable[[], None]) -> tuple[list[ScannedFolder], int]:
    """Also counts the folders that it cannot make out."""

    def scan(folder: Location) -> list[ScannedFolder] | None:
        check_stop()
        marked = MarkedFolder(workspace, folder.relative_to(workspace))
        try:
            # The marks come first: a task that changes anything after this leaves a mark that differs.
            marks = read_marks(marked.marks)
            return (_scan_task if marked.path.startswith(f"{RUNS}/") else _scan_dataset)(marked, marks)
        except FileNotFoundError:  # another cleanup is at it
            return []
        except (ConfigurationError, DamagedDataError, PermissionError) as error:
            log.warning("%s is left alone: %s", folder, error)
            return None

    with ThreadPoolExecutor(1 if workspace.is_local else 8) as pool:

        def below(name: str, levels: int) -> list[Location]:
            found = [folder for folder in subfolders(workspace) if folder.name == name]
            for _ in range(levels):
                found = [folder for inside in pool.map(_open_subfolders, found) for folder in inside]
            return found

        attempts = [folder for folder in below(DATASETS, 2) if re.fullmatch(ATTEMPT_PATTERN, folder.name)]
        seen = list(pool.map(scan, [*attempts, *below(RUNS, 3)]))
    return [item for items in seen for item in items or ()], seen.count(None)


def _open_subfolders(folder: Location) -> list[Location]:
    try:
        return subfolders(folder)
    except PermissionError as error:
        log.warning("%s is left alone: %s", folder, error)
        return []


def _scan_dataset(marked: MarkedFolder, marks: list[UsageMark]) -> list[ScannedFolder]:
    inside = list_entries(marked.folder)
    files = _files(inside)
    if UNFINISHED_MARKER in files:
        file = files[UNFINISHED_MARKER].location
        check_format_version(file.read_json(), manifest.FORMAT_VERSION, file.uri)
    elif REMOVED_NAME not in files and not all(entry.is_draft for entry in inside):
        return []
    state = _state(files, is_finished=any(entry.name == manifest.MANIFEST_NAME for entry in inside))
    written = _last_write(marked.folder, inside, state)
    return [ScannedFolder("dataset", marked.folder, marked, marks, state, written)]


def _scan_task(marked: MarkedFolder, marks: list[UsageMark]) -> list[ScannedFolder]:
    inside = list_entries(marked.folder)
    if not (pointer := _files(inside).get(CURRENT_NAME)):
        return []
    current = read_state(pointer.location)
    if not re.fullmatch("[0-9]+", str(current.get("run"))):
        raise DamagedDataError(f"{pointer.location} names no run folder.")
    if all(entry is pointer or entry.is_draft for entry in inside):
        folder = marked.folder / current["run"]
        return [ScannedFolder("run", folder, marked, marks, "unfinished", pointer.modified)]
    runs = [entry for entry in inside if entry.kind == "folder" and re.fullmatch("[0-9]+", entry.name)]
    return [item for run in runs if (item := _scan_run(run.location, marked, marks, current))]


def _scan_run(
    folder: Location, marked: MarkedFolder, marks: list[UsageMark], current: dict[str, Any]
) -> ScannedFolder | None:
    inside = list_entries(folder)
    files = _files(inside)
    attempt = 0
    if OWNER_NAME in files:
        attempt = read_state(files[OWNER_NAME].location).get("attempt", 0)
    elif REMOVED_NAME not in files and not all(entry.is_draft for entry in inside):
        return None
    is_current = folder.name == current["run"]
    succeeded = bool(current.get("succeeded")) if is_current else ABANDONED_NAME not in files
    state = _state(files, is_finished=succeeded and OWNER_NAME in files)
    is_published = any(entry.name == PUBLISHED_NAME for entry in inside)
    written = _last_write(folder, inside, state)
    return ScannedFolder("run", folder, marked, marks, state, written, is_published, attempt)


def _files(inside: list[DirEntry]) -> dict[str, DirEntry]:
    return {entry.name: entry for entry in inside if entry.kind == "file"}


def _state(files: dict[str, DirEntry], *, is_finished: bool) -> State:
    if REMOVED_NAME in files:
        return "removed"
    return "finished" if is_finished else "unfinished"


def _last_write(folder: Location, inside: list[DirEntry], state: State) -> float:
    """What is unfinished may still be written to, at any depth."""
    seen = walk(folder) if state == "unfinished" else inside
    return max((entry.modified for entry in seen if entry.kind == "file"), default=0)
