"""Settles the race between a task that starts to use a folder and a cleanup that starts to delete it.

The task writes its mark, then looks for a notice, and waits while there is one. The cleanup writes its
notice, then looks for new marks, and gives way if there is one. So at least one of them sees the other.
"""

import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from airflow_torch.storage.entries import Entry, entries, remove_file
from airflow_torch.storage.location import Location
from airflow_torch.workspace.usage_marks import FORMAT_VERSION, Home, Mark, mark_files

log = logging.getLogger(__name__)

# They lie in the workspace itself, since a full disk may have no room for a new folder.
NOTICE_NAME = re.compile(r"\.cleanup-[0-9a-f]{32}-[0-9a-f]{32}")
# A task heeds a notice for this long, so a killed cleanup holds nobody up. A cleanup acts well within it.
HEEDED_SECONDS = 60.0
_ACTING_SECONDS = 20.0


class Notice:
    def __init__(self, home: Home, known: list[Mark]) -> None:
        self.file = home.workspace / f".cleanup-{home.name}-{uuid.uuid4().hex}"
        self._home = home
        self._known = {mark.file for mark in known}
        self._given_at = time.monotonic()

    def is_late(self) -> bool:
        return time.monotonic() - self._given_at > _ACTING_SECONDS

    def is_unopposed(self) -> bool:
        """No task has come since the known marks were read, and one that comes now will wait."""
        return set(mark_files(self._home.marks)) <= self._known and not self.is_late()

    def is_the_only_one(self) -> bool:
        return all(entry.location == self.file for entry in _notices(self._home))


@contextmanager
def notice_given(home: Home, known: list[Mark]) -> Iterator[Notice]:
    notice = Notice(home, known)
    try:
        write_sign(notice.file)
        yield notice
    finally:
        with suppress(OSError):
            remove_file(notice.file)


def wait_for_cleanups(home: Home, now: float) -> None:
    """The task's side, once its mark is written. `now` is by the store's clock."""
    if not (notices := _notices(home)):
        return
    log.info("A cleanup is looking at %s.", home.folder)
    left = HEEDED_SECONDS - max(now - max(entry.changed for entry in notices), 0)
    deadline = time.monotonic() + left
    while time.monotonic() < deadline and set(notices) & set(_notices(home)):
        time.sleep(0.2)


def write_sign(file: Location, **fields: Any) -> None:
    """A file that says most by being there. Where the disk is full, an empty one does."""
    try:
        file.write_json({"version": FORMAT_VERSION, **fields}, durable=bool(fields))
    except ConnectionError:
        raise
    except OSError:
        file.write_bytes(b"", durable=False)


def _notices(home: Home) -> list[Entry]:
    return [entry for entry in entries(home.workspace) if entry.name.startswith(f".cleanup-{home.name}-")]
