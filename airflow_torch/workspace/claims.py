"""A lock among tasks, on any store that lists what has been written to it.

<the lock's folder>/<time>-<id>.json

A task writes its claim, then lists the folder, and proceeds only if no other claim counts. So of two tasks,
at least one sees the other. The later one withdraws. A claim that is not withdrawn counts until Airflow says
that its task has ended.
"""

import logging
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.directories import DirEntry, list_entries, remove_file, store_time
from airflow_torch.storage.format_version import stored_fields
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Under `dag.test()` nothing tells Airflow of a task's death, so there a claim also ends with time.
UNSUPERVISED_SECONDS = 60.0
_PAUSE_SECONDS = 1.0
_CLAIM_NAME = re.compile(r"\d{20}-[0-9a-f]{32}\.json")


@dataclass(frozen=True)
class Claimant:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    is_supervised: bool

    def __str__(self) -> str:
        index = f"[{self.map_index}]" if self.map_index >= 0 else ""
        return f"{self.dag_id}.{self.task_id}{index} of the run {self.run_id}"


class Claim:
    def __init__(self, folder: Location, me: Claimant, is_running: Callable[[Claimant], bool]) -> None:
        self._file = folder / f"{time.time_ns():020}-{uuid.uuid4().hex}.json"
        self._me = me
        self._is_running = is_running

    def acquire(
        self, check_stop: Callable[[], None], activity: str, unless: Callable[[], bool] = lambda: False
    ) -> None:
        """Waits until no other claim counts, or `unless` is true. `activity` is what the others do."""
        mine, awaited = self._file, set[Claimant]()
        while not unless():
            check_stop()
            files = {one.name: one for one in list_entries(mine.parent) if _CLAIM_NAME.fullmatch(one.name)}
            is_written = files.pop(mine.name, None) is not None
            others = {name: who for name, file in files.items() if (who := self._live_owner(file))}
            if is_written and not others:
                return
            if any(name < mine.name for name in others):
                if is_written:
                    remove_file(mine)
            elif not is_written:
                mine.write_json({"version": FORMAT_VERSION, **asdict(self._me)})
                continue
            for other in set(others.values()) - awaited:
                log.info("Waiting for %s, which %s.", other, activity)
                awaited.add(other)
            time.sleep(_PAUSE_SECONDS)

    def withdraw(self) -> None:
        with suppress(OSError):
            remove_file(self._file)

    def _live_owner(self, file: DirEntry) -> Claimant | None:
        """None if the claim no longer counts. It is then removed."""
        with suppress(DamagedDataError):
            try:
                fields = stored_fields(file.location.read_json(), FORMAT_VERSION, file.location.uri)
            except FileNotFoundError:  # withdrawn; it may be written again at any moment
                return None
            who = Claimant(**fields)
            is_earlier_try = str(who) == str(self._me) and who.try_number <= self._me.try_number
            if not is_earlier_try and self._is_running(who) and (who.is_supervised or _is_recent(file)):
                return who
        remove_file(file.location)
        return None


def _is_recent(file: DirEntry) -> bool:
    return store_time(file.location.parent) - file.modified < UNSUPERVISED_SECONDS
