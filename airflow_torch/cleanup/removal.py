"""Deletes our own files in one dataset or run folder, in an order that is safe to break off at any point.

1. removed.json is written. From here on no task uses the folder, and any cleanup finishes the job.
2. The pointer and the manifest go, or the model and the checkpoints' receipts; then the other files.
3. If nothing foreign is left, the file that shows the folder to be ours goes, and then removed.json.

A part needs no removed.json: part.json goes first, and no task uses a part without one.
"""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from airflow_torch.cleanup.scan import ScannedFolder
from airflow_torch.datasets.attachments import ATTACHMENT_NAME
from airflow_torch.datasets.copying import own_paths
from airflow_torch.datasets.manifest import (
    BAD_ROWS_NAME,
    FORMAT_VERSION,
    MANIFEST_NAME,
    SUSPECT_NAME,
    Manifest,
)
from airflow_torch.datasets.parts import Part
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.directories import DirEntry, list_entries, remove_file, remove_if_empty, walk
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.layout import (
    ANY_RECEIPT,
    CURRENT_NAME,
    IN_OUTPUT,
    MODEL_INDEX_NAME,
    MODEL_NAME,
    ONLY_FOR_RESUMING,
    PART_NAME,
    PARTS,
    REMOVED_NAME,
    RUN_FILE,
    RUN_SUBFOLDER,
    WRITTEN_BY_SCRIPT,
)
from airflow_torch.workspace.usage import is_removed
from airflow_torch.workspace.usage_marks import announce_deletion, write_marker

# A dataset that was never finished has no manifest to list them.
_SHARD = re.compile(r"[^/]+/part-\d{5,}-[0-9a-f]{8}\.(parquet|arrow)|counts/[0-9a-f]{32}\.arrows")
_MODEL_NAMES = (MODEL_NAME, MODEL_INDEX_NAME)
_MODEL = re.compile(rf"{IN_OUTPUT.pattern}({'|'.join(map(re.escape, _MODEL_NAMES))})")


@dataclass
class OwnedFiles:
    """Without the owner file, which goes last."""

    commit_files: list[DirEntry] = field(default_factory=list)  # the files that make the rest look whole
    files: list[DirEntry] = field(default_factory=list)
    folders: list[Location] = field(default_factory=list)  # each before those inside it
    shards: list[str] | None = None  # as the manifest listed them
    parts: tuple[str, ...] = ()  # likewise; they are not its own to delete

    @property
    def count(self) -> int:
        return len(self.commit_files) + len(self.files)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in (*self.commit_files, *self.files))


def list_removable(item: ScannedFolder) -> OwnedFiles:
    """A newer format raises ConfigurationError."""
    if item.kind == "dataset":
        contents = OwnedFiles(_pointers_to(item.folder))
        contents.shards, contents.parts = _listed_shards_and_parts(item.folder)
        return _add_data_files(contents, item.folder, MANIFEST_NAME)
    if item.kind == "part":
        with suppress(FileNotFoundError, DamagedDataError):
            Part.read(item.folder)
        return _add_data_files(OwnedFiles(), item.folder, PART_NAME)
    found = {entry.location.relative_to(item.folder): entry for entry in walk(item.folder)}
    if item.is_published:
        output = {path: entry for path, entry in found.items() if IN_OUTPUT.match(path)}
        has_model = any(_MODEL.fullmatch(path) and entry.kind == "file" for path, entry in output.items())
        # Otherwise, the weights may well lie among the checkpoints.
        stands_alone = has_model and all(entry.kind in ("file", "folder") for entry in output.values())
        found = {p: entry for p, entry in found.items() if stands_alone and ONLY_FOR_RESUMING.match(p)}
    return _run_files(found)


def _add_data_files(contents: OwnedFiles, folder: Location, commit_name: str) -> OwnedFiles:
    listed = set(contents.shards or ())
    splits = {path.rpartition("/")[0] for path in listed}
    for entry in walk(folder):
        path, is_unlisted = entry.location.relative_to(folder), contents.shards is None
        if entry.kind == "folder" and (path in {*splits, "counts"} or (is_unlisted and "/" not in path)):
            contents.folders.append(entry.location)
        elif entry.kind == "file" and path == commit_name:
            contents.commit_files.append(entry)
        elif entry.kind == "file" or _is_link_to_part(entry):
            is_shard = _SHARD.fullmatch(path) if is_unlisted else path in listed
            is_known = path in (BAD_ROWS_NAME, SUSPECT_NAME) or ATTACHMENT_NAME.fullmatch(path)
            if is_shard or entry.is_draft or is_known:
                contents.files.append(entry)
    return contents


def _is_link_to_part(entry: DirEntry) -> bool:
    is_link = entry.kind == "link" and entry.location.is_local
    return is_link and Path(entry.location.uri).readlink().is_relative_to(f"../../../{PARTS}")


def _pointers_to(folder: Location) -> list[DirEntry]:
    file = folder.parent / CURRENT_NAME
    with suppress(FileNotFoundError, DamagedDataError):
        if check_format_version(file.read_json(), FORMAT_VERSION, file.uri).get("attempt") == folder.name:
            return [entry for entry in list_entries(folder.parent) if entry.location == file]
    return []


def _listed_shards_and_parts(folder: Location) -> tuple[list[str] | None, tuple[str, ...]]:
    with suppress(FileNotFoundError, DamagedDataError):
        manifest = Manifest.read(folder)
        return list(own_paths(manifest)), manifest.parts
    with suppress(FileNotFoundError, DamagedDataError):
        file = folder / REMOVED_NAME
        return check_format_version(file.read_json(), FORMAT_VERSION, file.uri).get("shards"), ()
    return None, ()


def _run_files(found: dict[str, DirEntry]) -> OwnedFiles:
    contents = OwnedFiles()
    for path, entry in found.items():
        by_script = WRITTEN_BY_SCRIPT.match(path)
        if entry.kind == "folder":
            if by_script or RUN_SUBFOLDER.fullmatch(path):
                contents.folders.append(entry.location)
        elif by_script or entry.is_draft or (entry.kind == "file" and RUN_FILE.fullmatch(path)):
            is_commit_file = entry.name in _MODEL_NAMES or ANY_RECEIPT.fullmatch(entry.name)
            (contents.commit_files if is_commit_file else contents.files).append(entry)
    return contents


def remove_folder(item: ScannedFolder, contents: OwnedFiles, check_stop: Callable[[], None]) -> bool:
    """False if a task has come to use it since the scan. Of a published run, only `contents` go."""
    if item.kind == "part":
        return _remove_part(item, contents, check_stop)
    with announce_deletion(item.marked_folder, item.marks) as notice:
        is_marked, is_there = is_removed(item.folder), item.owner_file.exists()
        if not notice.may_delete():
            return False
        if is_there and not is_marked and not item.is_published:
            with stop_retrying_when(notice.is_late):
                write_marker(item.folder / REMOVED_NAME, shards=contents.shards)
        if is_there or is_marked:
            _remove_contents(contents, check_stop)
        if not item.is_published and _holds_only(item.folder, item.owner_file.name, REMOVED_NAME):
            _remove_last(item.folder, item.owner_file.name, REMOVED_NAME)
    if item.kind == "dataset":
        remove_if_empty(item.folder.parent)
    elif _holds_only(item.marked_folder.folder, CURRENT_NAME):
        _forget_task(item)
    return True


def _remove_part(item: ScannedFolder, contents: OwnedFiles, check_stop: Callable[[], None]) -> bool:
    with announce_deletion(item.marked_folder, item.marks) as notice:
        if not notice.may_delete():
            return False
        with stop_retrying_when(notice.is_late):
            remove_file(item.folder / PART_NAME)
        _remove_contents(contents, check_stop)
        remove_if_empty(item.folder)
        remove_if_empty(item.folder.parent)
    return True


def _remove_contents(contents: OwnedFiles, check_stop: Callable[[], None]) -> None:
    def remove_one(entry: DirEntry) -> None:
        check_stop()
        remove_file(entry.location)

    for files in (contents.commit_files, contents.files):
        with ThreadPoolExecutor(16 if files and not files[0].location.is_local else 1) as pool:
            list(pool.map(remove_one, files))
    for folder in reversed(contents.folders):
        remove_if_empty(folder)


def _forget_task(item: ScannedFolder) -> None:
    """Its next try will count from 1 again, so no other cleanup may still be deleting by the old names."""
    task = item.marked_folder.folder
    with announce_deletion(item.marked_folder, item.marks) as notice, stop_retrying_when(notice.is_late):
        if notice.is_the_only_one() and notice.may_delete():
            _remove_last(task, CURRENT_NAME)
    remove_if_empty(task.parent)
    remove_if_empty(task.parent.parent)


def _holds_only(folder: Location, *names: str) -> bool:
    return all(entry.name in names or entry.is_draft for entry in list_entries(folder))


def _remove_last(folder: Location, *names: str) -> None:
    drafts = [entry.location for entry in list_entries(folder) if entry.is_draft]
    for file in (*drafts, *(folder / name for name in names)):
        remove_file(file)
    remove_if_empty(folder)
