"""Removes the small things that pile up: obsolete marks, and what killed tasks and cleanups left."""

import re
from collections.abc import Callable
from contextlib import suppress

from airflow_torch.cleanup.retention import RetentionPolicy
from airflow_torch.cleanup.scan import ScannedFolder
from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.directories import list_entries, remove_file, remove_if_empty, subfolders
from airflow_torch.storage.location import Location
from airflow_torch.workspace.deletion_notices import NOTICE_NAME
from airflow_torch.workspace.layout import DATASETS, USAGE
from airflow_torch.workspace.usage_marks import read_marks

_DIGEST = re.compile(r"[0-9a-f]{32}")
_PROBE = re.compile(r"\.probe-[0-9a-f]{32}")
_STALE_SECONDS = 24 * 3600


def remove_stale_markers(workspace: Location, now: float) -> None:
    for entry in list_entries(workspace):
        is_marker = entry.is_draft or _PROBE.fullmatch(entry.name) or NOTICE_NAME.fullmatch(entry.name)
        if is_marker and entry.kind == "file" and now - entry.modified > _STALE_SECONDS:
            with suppress(PermissionError):
                remove_file(entry.location)


def remove_obsolete_marks(
    workspace: Location,
    kept: list[ScannedFolder],
    policy: RetentionPolicy,
    now: float,
    check_stop: Callable[[], None],
) -> None:
    scanned = {item.marked.name: item.marks for item in kept}
    for folder in _named_by_digest(workspace, USAGE):
        check_stop()
        with suppress(PermissionError, ConfigurationError):
            if folder.name not in scanned:
                _remove_orphans(workspace, folder, now)
            for mark in policy.obsolete_marks(scanned.get(folder.name, [])):
                remove_file(mark.file.location)
    filled = {item.folder.parent for item in kept}
    for key in set(_named_by_digest(workspace, DATASETS)) - filled:
        remove_if_empty(key)


def _remove_orphans(workspace: Location, folder: Location, now: float) -> None:
    marks = read_marks(folder)
    if any(mark.is_live(now) for mark in marks):
        return
    paths = {mark.use.path for mark in marks} - {""}
    if paths and not any((workspace / path).exists() for path in paths):
        for mark in marks:
            remove_file(mark.file.location)
    remove_if_empty(folder)


def _named_by_digest(workspace: Location, name: str) -> list[Location]:
    tops = [folder for folder in subfolders(workspace) if folder.name == name]
    return [folder for top in tops for folder in subfolders(top) if _DIGEST.fullmatch(folder.name)]
