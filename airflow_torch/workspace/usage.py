"""Marks what a task opens as in use, so that cleanup keeps it. Trouble with a mark fails no task."""

import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.credentials import Credentials, locate
from airflow_torch.storage.directories import modified_time, remove_file, remove_if_empty
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace import usage_marks
from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.layout import (
    DATASET_PATTERN,
    FAMILY_PATTERN,
    OWNER_NAME,
    PART_NAME,
    PART_PATTERN,
    REMOVED_NAME,
    TASK_PATTERN,
    UNFINISHED_MARKER,
)
from airflow_torch.workspace.path_references import paths_in
from airflow_torch.workspace.usage_marks import MarkedFolder, Usage, wait_for_cleanups

log = logging.getLogger(__name__)

_SUCCESS_SECONDS = 30.0
_FAILURE_SECONDS = 2.0  # Airflow kills a task 5 s after it has told it to stop

_MARKED_FOLDER = re.compile(rf"(.*)/({DATASET_PATTERN}|{FAMILY_PATTERN}|{TASK_PATTERN})", re.DOTALL)
_ENCLOSING = re.compile(
    rf".*/(?:(?P<dataset>{DATASET_PATTERN})|(?P<part>{FAMILY_PATTERN}/{PART_PATTERN})|{TASK_PATTERN}/\d+)",
    re.DOTALL,
)


class UsageTracker:
    """The marks of one try."""

    def __init__(self, user: Usage) -> None:
        self.user = user
        self._name = f"{uuid.uuid4().hex}.json"
        self.uses: dict[MarkedFolder, Usage] = {}
        self._heartbeat: Heartbeat | None = None

    def hold(self, marked: MarkedFolder) -> None:
        if marked in self.uses:
            return
        self.uses[marked] = replace(self.user, path=marked.path, began=time.time())
        self._heartbeat = self._heartbeat or Heartbeat(self._refresh, usage_marks.BEAT_SECONDS)
        try:
            self._write(marked, self.uses[marked])
            now = modified_time(marked.marks / self._name)
            self.uses[marked] = replace(self.uses[marked], began=now)
            wait_for_cleanups(marked, now)
        except Exception as error:
            log.warning(
                "Cannot mark %s as in use, so a cleanup there may remove it: %s", marked.folder, error
            )

    def succeed(self, result_uri: str, *, is_published: bool) -> None:
        ended = {}
        for marked, use in self.uses.items():
            is_result = f"{result_uri}/".startswith(f"{marked.folder.uri}/")
            ended[marked] = replace(
                use, state="succeeded", is_result=is_result, is_published=is_result and is_published
            )
        self._end_all(ended, _SUCCESS_SECONDS, retries=True)

    def close(self) -> None:
        failed = {marked: replace(use, state="failed") for marked, use in self.uses.items()}
        self._end_all(failed, _FAILURE_SECONDS, retries=False)

    def _end_all(self, uses: dict[MarkedFolder, Usage], seconds: float, *, retries: bool) -> None:
        """In a thread, since a call to a silent store cannot be cut short."""
        heartbeat, self._heartbeat, self.uses = self._heartbeat, None, {}
        if heartbeat is None:
            return
        deadline = time.monotonic() + seconds

        def write() -> None:
            heartbeat.stop(seconds / 3)  # a beat on its way would overwrite the last mark
            with stop_retrying_when(lambda: not retries or time.monotonic() > deadline):
                for marked, use in uses.items():
                    self._end(marked, use)

        writer = threading.Thread(target=write, name="airflow-torch-last-marks", daemon=True)
        writer.start()
        writer.join(seconds)
        if writer.is_alive():
            log.warning("The store has not taken the task's last marks in %.0f s. It ends without.", seconds)

    def _end(self, marked: MarkedFolder, use: Usage) -> None:
        with suppress(Exception):  # the running mark then goes silent, and still counts as a use
            if marked.folder.exists():
                self._write(marked, use)
            else:
                remove_file(marked.marks / self._name)
                remove_if_empty(marked.marks)

    def _write(self, marked: MarkedFolder, use: Usage) -> None:
        try:
            use.write(marked.marks / self._name)
        except FileNotFoundError:  # the folder was empty, and has just been cleared away
            use.write(marked.marks / self._name)

    def _refresh(self) -> None:
        for marked, use in list(self.uses.items()):
            with suppress(Exception):  # the others may lie on another store
                self._write(marked, use)


class JobMarks:
    """The marks of a job that outlives its task. Each lasts until the job must have ended, unless renewed.

    :param marks: from `describe_for_job`
    """

    def __init__(self, marks: list[Any], credentials: Credentials) -> None:
        self._marks = [
            (MarkedFolder(locate(workspace, credentials), use["path"]), name, Usage(**use))
            for workspace, name, use in marks
        ]

    def write(self) -> None:
        for marked, name, use in self._marks:
            with suppress(Exception):  # the task's own mark has warned of it
                use.write(marked.marks / name)

    def hold_in_task(self) -> None:
        """For a task that has attached to the job, and so has opened none of them."""
        for marked, _, _ in self._marks:
            mark_in_use(marked.folder)

    def remove(self) -> None:
        for marked, name, _ in self._marks:
            with suppress(Exception), stop_retrying_when(lambda: True):
                remove_file(marked.marks / name)
        self._marks = []


def describe_for_job(seconds: float) -> list[Any]:
    """As JSON, marks on all that the task holds now, for a job that may go unwatched for so long."""
    tracker, name = _tracker.get(), f"{uuid.uuid4().hex}.json"
    uses = tracker.uses.items() if tracker else ()
    return [[marked.workspace.uri, name, asdict(replace(use, extra_seconds=seconds))] for marked, use in uses]


_tracker: ContextVar[UsageTracker | None] = ContextVar("tracker", default=None)


@contextmanager
def track_usage(user: Usage) -> Iterator[UsageTracker]:
    """Outside this block, `mark_in_use` and `mark_enclosing_in_use` do nothing."""
    tracker = UsageTracker(user)
    token = _tracker.set(tracker)
    try:
        yield tracker
    finally:
        _tracker.reset(token)
        tracker.close()


def current_task() -> list[str] | None:
    """The ids of the DAG and the task that this runs in."""
    return [tracker.user.dag_id, tracker.user.task_id] if (tracker := _tracker.get()) else None


def mark_in_use(folder: Location) -> None:
    """Keep cleanup off a dataset, a family of parts or a training task's folder. It need not exist yet.

    Only what the caller finds there afterwards is safe: see `is_removed`.
    """
    if (tracker := _tracker.get()) and (match := _MARKED_FOLDER.fullmatch(folder.uri)):
        tracker.hold(MarkedFolder(Location(match[1] or "/", folder.options), match[2]))


def mark_enclosing_in_use(location: Location) -> None:
    """Hold the dataset or training run that this is, or lies in. Nothing is written beside other files."""
    if _tracker.get() is None:
        return
    found = list(find_enclosing_folders(location))
    if location.is_local and not found:
        with suppress(OSError, RuntimeError, ValueError):  # whoever opens it reports a broken path
            found = list(find_enclosing_folders(Location(str(Path(location.uri).resolve()))))
    for marked, folder in found:
        mark_in_use(marked)
        if is_removed(folder):
            raise ConfigurationError(
                f"A cleanup has removed {folder}. Run the task that made it again, and keep more in the "
                "cleanup if it is needed for longer."
            )


def mark_paths_in_use(arguments: Any, workspace: str, get_credentials: Callable[[], Credentials]) -> None:
    """Hold each dataset and training run whose path is anywhere in a task's arguments."""
    paths = paths_in(arguments, workspace)
    credentials = get_credentials() if any("://" in path for path in paths) else {}
    for path in sorted(paths):
        with suppress(PermissionError):  # the script may have credentials of its own
            mark_enclosing_in_use(locate(path, credentials))


def find_enclosing_workspace(location: Location) -> Location | None:
    """That of the dataset or training run in which this lies."""
    matches = (_MARKED_FOLDER.fullmatch(marked.uri) for marked, _ in find_enclosing_folders(location))
    return next((Location(match[1] or "/", location.options) for match in matches if match), None)


def is_removed(folder: Location) -> bool:
    """Whether a cleanup has begun to delete this dataset or run folder."""
    return (folder / REMOVED_NAME).exists()


def find_enclosing_folders(location: Location) -> Iterator[tuple[Location, Location]]:
    """Each dataset, part or run folder that this lies in, after the folder that takes its marks."""
    for uri in accumulate(location.uri.split("/"), lambda above, name: f"{above}/{name}"):
        if match := _ENCLOSING.fullmatch(uri):
            folder = Location(uri, location.options)
            sign = UNFINISHED_MARKER if match["dataset"] else PART_NAME if match["part"] else OWNER_NAME
            if (folder / sign).exists():
                yield folder if match["dataset"] else folder.parent, folder
