"""A folder of checkpoints, whoever writes their files.

A checkpoint is a folder. It is committed by receipts, which are written last and hold a checksum of every
file. A resume takes the newest that every rank finds intact, and deletes nothing if there is none.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from airflow_torch.errors import DamagedDataError
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import checksum, file_checksum
from airflow_torch.storage.location import Location
from airflow_torch.training.console import warn
from airflow_torch.training.distributed import DistributedContext

_Content = TypeVar("_Content")
_OWN_CHECKSUM = "checksum"


@dataclass(frozen=True, order=True, kw_only=True)
class Checkpoint:
    """They sort by try first, so whatever an old try still writes never counts as the newest."""

    attempt: int = 0
    serial: int = 0  # counts the saves, since one step may be saved twice
    step: int


class CheckpointStore(ABC):
    """A subclass says how its checkpoints are named, and which receipts they need."""

    def __init__(self, folder: Location, context: DistributedContext) -> None:
        self.folder = folder
        self._context = context

    @abstractmethod
    def location(self, checkpoint: Checkpoint) -> Location: ...

    @abstractmethod
    def is_committed(self, checkpoint: Checkpoint) -> bool: ...

    @abstractmethod
    def _parse_name(self, name: str) -> Checkpoint | None: ...

    @abstractmethod
    def _never_committed(self, checkpoints: list[Checkpoint]) -> bool:
        """Whether all are first saves that were cut off, as against checkpoints that have lost a receipt."""

    def newest_first(self) -> list[Checkpoint]:
        """Committed or not. Whatever else lies in the folder is the user's, and is left alone."""
        return sorted(filter(None, (self._parse_name(c.name) for c in self.folder.children())), reverse=True)

    def list_for_resume(self) -> tuple[list[Checkpoint], bool]:
        """Every rank gets rank 0's listing, and whether any of it was ever committed."""

        def list_here() -> tuple[list[Checkpoint], bool]:
            found = self.newest_first()
            return found, not self._never_committed(found)

        return self._context.from_rank_zero(list_here)

    def read_first_intact(self, found: list[Checkpoint], read: Callable[[Checkpoint], _Content]) -> _Content:
        """Every rank must call this. `read` raises on all of them or on none, as `on_all_ranks` does."""
        problems: list[tuple[int, DamagedDataError]] = []
        for checkpoint in found:
            try:
                content = read(checkpoint)
            except DamagedDataError as error:
                problems.append((checkpoint.step, error))
                continue
            for step, problem in problems if self._context.rank == 0 else ():
                warn(
                    f"The checkpoint of step {step} is damaged or unfinished: {problem} "
                    "Trying the one before."
                )
            return content
        raise DamagedDataError(
            f"There are checkpoints in {self.folder}, and none of them loads. "
            + "".join(f"Step {step}: {problem} " for step, problem in problems)
            + "Nothing was deleted. Put the files right and run the task again. To start from zero, move "
            'that folder away, or clear the task with resume="never" on its operator.'
        )

    def remove_old(self, committed: list[Checkpoint], keep: int, best: Checkpoint | None) -> None:
        """Keep the first `keep` of `committed`, which has the newest first, and the best."""
        if not committed:
            return
        newest = committed[0]
        reached = [checkpoint for checkpoint in committed if checkpoint.step <= newest.step]
        kept = {*reached[:keep], best}
        # A newer one may be waiting for another rank's receipt. An older one of a later step did not load,
        # and is worth repairing until training has got that far again.
        for checkpoint in self.newest_first():
            if checkpoint < newest and checkpoint.step <= newest.step and checkpoint not in kept:
                self._remove(checkpoint)

    def _remove(self, checkpoint: Checkpoint) -> None:
        self.location(checkpoint).remove()


def on_all_ranks(context: DistributedContext, read: Callable[[], _Content]) -> _Content:
    """Each rank gets what it has read, or all get the first one's DamagedDataError."""
    content, problem = None, None
    try:
        with rank_status.slow_io():
            content = read()
    except DamagedDataError as error:
        problem = str(error)
    if problem := next(filter(None, context.all_gather_object(problem)), None):
        raise DamagedDataError(problem)
    return cast(_Content, content)


def read_receipt(file: Location, newest_version: int) -> dict[str, Any]:
    try:
        receipt = file.read_json()
    except FileNotFoundError:
        raise missing_file_error(file) from None
    # Before the version is believed. Receipts of version 1 have no checksum of their own.
    has_checksum = isinstance(receipt, dict) and (receipt.get("version") != 1 or _OWN_CHECKSUM in receipt)
    if has_checksum and receipt.pop(_OWN_CHECKSUM, None) != _checksum_of(receipt):
        raise DamagedDataError(f"{file} does not match its checksum.")
    return check_format_version(receipt, newest_version, file.uri)


def write_receipt(file: Location, receipt: dict[str, Any]) -> None:
    file.write_json({**receipt, _OWN_CHECKSUM: _checksum_of(receipt)})


def _checksum_of(receipt: dict[str, Any]) -> str:
    return checksum(json.dumps(receipt, sort_keys=True).encode())


def verify_checksum(file: Location, local_copy: Path, expected: str | None) -> None:
    if file_checksum(local_copy) != expected:
        raise DamagedDataError(f"{file} does not match its checksum.")


def missing_file_error(file: Location) -> DamagedDataError:
    return DamagedDataError(f"{file} is missing.")
