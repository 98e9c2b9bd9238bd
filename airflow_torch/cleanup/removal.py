"""Deletes one dataset or run folder, in an order that is safe to break off at any point.

1. removed.json is written. From here on no task uses the folder, and any cleanup finishes the job.
2. The pointer and the manifest go, or the model and the checkpoints' receipts; then the other files.
3. If nothing foreign is left, the file that shows the folder to be ours goes, and then removed.json.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from airflow_torch.cleanup.owned_files import OwnedFiles
from airflow_torch.cleanup.scan import ScannedFolder
from airflow_torch.storage.directories import DirEntry, list_entries, remove_file, remove_if_empty
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.deletion_notices import announce_deletion, write_marker
from airflow_torch.workspace.layout import CURRENT_NAME, REMOVED_NAME
from airflow_torch.workspace.usage import is_removed


def remove_folder(item: ScannedFolder, contents: OwnedFiles, check_stop: Callable[[], None]) -> bool:
    """False if a task has come to use it since the scan. Of a published run, only `contents` go."""
    with announce_deletion(item.marked, item.marks) as notice:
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
    elif _holds_only(item.marked.folder, CURRENT_NAME):
        _forget_task(item)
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
    task = item.marked.folder
    with announce_deletion(item.marked, item.marks) as notice, stop_retrying_when(notice.is_late):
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
