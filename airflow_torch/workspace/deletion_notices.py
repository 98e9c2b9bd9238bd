"""Resolves the race between a task that starts to use a folder and a cleanup that starts to delete it.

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

from airflow_torch.storage.directories import DirEntry, list_entries, remove_file
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import NOTICE_PREFIX
from airflow_torch.workspace.usage_marks import FORMAT_VERSION, MarkedFolder, UsageMark, mark_files

log = logging.getLogger(__name__)

NOTICE_NAME = re.compile(re.escape(NOTICE_PREFIX) + "[0-9a-f]{32}-[0-9a-f]{32}")
# A task respects a notice for this long, so a killed cleanup holds nobody up. A cleanup acts well within it.
_VALID_SECONDS = 60.0
_ACTING_SECONDS = 20.0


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
        return set(mark_files(self._marked.marks)) <= self._known and not self.is_late()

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
    return [
        entry
        for entry in list_entries(marked.workspace)
        if entry.name.startswith(f"{NOTICE_PREFIX}{marked.name}-")
    ]
