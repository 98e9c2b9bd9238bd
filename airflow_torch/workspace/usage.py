"""A task's side: marks what it opens, and keeps the marks fresh until it ends. No mark fails a task."""

import logging
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.entries import changed_at, remove_file, remove_if_empty
from airflow_torch.storage.failures import giving_up
from airflow_torch.storage.location import Location
from airflow_torch.workspace import usage_marks
from airflow_torch.workspace.deletion_notices import wait_for_cleanups
from airflow_torch.workspace.layout import (
    ATTEMPT_NAME,
    ATTEMPT_PATTERN,
    DATASETS,
    OWNER_NAME,
    REMOVED_NAME,
    RUNS,
)
from airflow_torch.workspace.usage_marks import Home, Use

log = logging.getLogger(__name__)

_SUCCESS_SECONDS = 30.0
_FAILURE_SECONDS = 2.0  # Airflow kills a task 5 s after it has told it to stop

_DATASET = rf"{DATASETS}/[^/]+/{ATTEMPT_PATTERN}"
_TASK = rf"{RUNS}/[^/]+/[^/]+/[^/]+"
_HOME = re.compile(rf"(.*)/({_DATASET}|{_TASK})", re.DOTALL)
_DATASET_OR_RUN = re.compile(rf".*/(?:(?P<dataset>{_DATASET})|{_TASK}/\d+)", re.DOTALL)


class Holder:
    """The marks of one try."""

    def __init__(self, user: Use) -> None:
        self._user = user
        self._name = f"{uuid.uuid4().hex}.json"
        self._uses: dict[Home, Use] = {}
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="airflow-torch-marks", daemon=True)

    def hold(self, home: Home) -> None:
        if home in self._uses:
            return
        self._uses[home] = replace(self._user, path=home.path, began=time.time())
        if self._heart.ident is None:
            self._heart.start()
        try:
            self._write(home, self._uses[home])
            now = changed_at(home.marks / self._name)
            self._uses[home] = replace(self._uses[home], began=now)
            wait_for_cleanups(home, now)
        except Exception as error:
            log.warning("Cannot mark %s as in use, so a cleanup there may remove it: %s", home.folder, error)

    def succeed(self, result_uri: str, *, is_published: bool) -> None:
        ended = {}
        for home, use in self._uses.items():
            is_result = f"{result_uri}/".startswith(f"{home.folder.uri}/")
            ended[home] = replace(
                use, state="succeeded", is_result=is_result, is_published=is_result and is_published
            )
        self._end_all(ended, _SUCCESS_SECONDS, retries=True)

    def close(self) -> None:
        failed = {home: replace(use, state="failed") for home, use in self._uses.items()}
        self._end_all(failed, _FAILURE_SECONDS, retries=False)

    def _end_all(self, uses: dict[Home, Use], seconds: float, *, retries: bool) -> None:
        """In a thread, since a call to a silent store cannot be cut short."""
        self._ended.set()
        self._uses = {}
        if not uses:
            return
        deadline = time.monotonic() + seconds

        def write() -> None:
            if self._heart.is_alive():  # a beat on its way would overwrite the last mark
                self._heart.join(seconds / 3)
            with giving_up(lambda: not retries or time.monotonic() > deadline):
                for home, use in uses.items():
                    self._end(home, use)

        writer = threading.Thread(target=write, name="airflow-torch-last-marks", daemon=True)
        writer.start()
        writer.join(seconds)
        if writer.is_alive():
            log.warning("The store has not taken the task's last marks in %.0f s. It ends without.", seconds)

    def _end(self, home: Home, use: Use) -> None:
        with suppress(Exception):  # the running mark then goes silent, and still counts as a use
            if home.folder.exists():
                self._write(home, use)
            else:
                remove_file(home.marks / self._name)
                remove_if_empty(home.marks)

    def _write(self, home: Home, use: Use) -> None:
        try:
            use.write(home.marks / self._name)
        except FileNotFoundError:  # the folder was empty, and has just been cleared away
            use.write(home.marks / self._name)

    def _beat(self) -> None:
        while not self._ended.wait(usage_marks.BEAT_SECONDS):
            for home, use in list(self._uses.items()):
                with suppress(Exception), giving_up(self._ended.is_set):
                    self._write(home, use)


_holder: ContextVar[Holder | None] = ContextVar("holder", default=None)


@contextmanager
def holding(user: Use) -> Iterator[Holder]:
    """Outside this block, `hold` and `hold_around` do nothing."""
    holder = Holder(user)
    token = _holder.set(holder)
    try:
        yield holder
    finally:
        _holder.reset(token)
        holder.close()


def hold(folder: Location) -> None:
    """Keep cleanup off a dataset's or a training task's folder, which need not exist yet.

    Only what the caller finds there afterwards is safe: see `is_removed`.
    """
    if (holder := _holder.get()) and (match := _HOME.fullmatch(folder.uri)):
        holder.hold(Home(Location(match[1] or "/", folder.options), match[2]))


def hold_around(location: Location) -> None:
    """Hold the dataset or training run that this is, or lies in. Nothing is written beside other files."""
    if _holder.get() is None:
        return
    found = list(ours_around(location))
    if location.is_local and not found:
        with suppress(OSError, RuntimeError, ValueError):  # whoever opens it reports a broken path
            found = list(ours_around(Location(str(Path(location.uri).resolve()))))
    for home, folder in found:
        hold(home)
        if is_removed(folder):
            raise ConfigurationError(
                f"A cleanup has removed {folder}. Run the task that made it again, and keep more in the "
                "cleanup if it is needed for longer."
            )


def workspace_around(location: Location) -> Location | None:
    """That of the dataset or training run in which this lies."""
    homes = (_HOME.fullmatch(home.uri) for home, _ in ours_around(location))
    return next((Location(match[1] or "/", location.options) for match in homes if match), None)


def is_removed(folder: Location) -> bool:
    """Whether a cleanup has begun to delete this dataset or run folder."""
    return (folder / REMOVED_NAME).exists()


def ours_around(location: Location) -> Iterator[tuple[Location, Location]]:
    """Each home, with the dataset or run folder itself."""
    for uri in accumulate(location.uri.split("/"), lambda above, name: f"{above}/{name}"):
        if match := _DATASET_OR_RUN.fullmatch(uri):
            folder = Location(uri, location.options)
            if (folder / (ATTEMPT_NAME if match["dataset"] else OWNER_NAME)).exists():
                yield folder if match["dataset"] else folder.parent, folder
