"""The stored form of checkpoints.

try-<attempt>-<serial>-step-<step>/
    shared.pt                what is the same on every rank, written by rank 0
    rank-<r>.pt              what is this rank's own
    rank-<r>-of-<n>.json     its receipt: checksums, written last

A checkpoint is committed once it has all n receipts, so no rank waits for another. Names sort by try
first, so whatever an old try still writes never counts as the newest.
"""

import itertools
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.checksums import file_checksum
from airflow_torch.storage.location import Location
from airflow_torch.storage.versions import check_version
from airflow_torch.training.checkpoint import safe_load

FORMAT_VERSION = 1
SHARED = "shared.pt"
_NAME = re.compile(r"try-(\d+)-(\d+)-step-(\d+)")
_RECEIPT = re.compile(r"rank-(\d+)-of-(\d+)\.json")
_OWN = re.compile(r"rank-(\d+)\.pt")


@dataclass(frozen=True, order=True)
class Checkpoint:
    attempt: int
    serial: int
    step: int

    @property
    def name(self) -> str:
        return f"try-{self.attempt:04d}-{self.serial:08d}-step-{self.step}"


def own_file(rank: int) -> str:
    return f"rank-{rank}.pt"


class Store:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def newest_first(self) -> list[Checkpoint]:
        """Committed or not. Whatever else lies in the folder is the user's, and is left alone."""
        matches = (_NAME.fullmatch(child.name) for child in self.folder.children())
        return sorted((Checkpoint(*map(int, match.groups())) for match in matches if match), reverse=True)

    def committed_ranks(self, checkpoint: Checkpoint) -> int:
        """The world size that it was saved at, or 0 if a receipt is missing."""
        matches = (_RECEIPT.fullmatch(file.name) for file in (self.folder / checkpoint.name).children())
        sizes = [int(match[2]) for match in matches if match]
        return len(sizes) if sizes and sizes[0] == len(sizes) else 0

    def were_never_committed(self, checkpoints: list[Checkpoint]) -> bool:
        """Whether all are first saves that were cut off, as against checkpoints that have lost a receipt."""
        # Only a commit prunes.
        if any(map(self.committed_ranks, checkpoints)) or min((c.serial for c in checkpoints), default=1) > 1:
            return False
        # A rank writes its receipt before it begins the next save.
        return not any(
            self._ranks_with(later, _OWN) - self._ranks_with(earlier, _RECEIPT)
            for later, earlier in itertools.pairwise(checkpoints)
            if later.attempt == earlier.attempt and later.step > earlier.step
        )

    def write(self, checkpoint: Checkpoint, files: dict[str, Any]) -> dict[str, str]:
        checksums = {}
        for name, state in files.items():
            with (self.folder / checkpoint.name / name).staged(durable=True) as draft:
                with draft.open("wb") as stream:
                    torch.save(state, stream)
                checksums[name] = file_checksum(draft)
        return checksums

    def commit(self, checkpoint: Checkpoint, rank: int, ranks: int, receipt: dict[str, Any]) -> None:
        self._receipt_file(checkpoint, rank, ranks).write_json({"version": FORMAT_VERSION, **receipt})

    def receipt(self, checkpoint: Checkpoint, rank: int, ranks: int) -> dict[str, Any]:
        file = self._receipt_file(checkpoint, rank, ranks)
        return check_version(file.read_json(), FORMAT_VERSION, file.uri)

    def read(self, checkpoint: Checkpoint, name: str, rank: int, ranks: int, *, mapped: bool = False) -> Any:
        """A file that `rank` wrote."""
        file = self.folder / checkpoint.name / name
        try:
            expected = self.receipt(checkpoint, rank, ranks).get("checksums", {}).get(name)
            with file.local_copy() as path:
                if file_checksum(path) != expected:
                    raise DamagedDataError(f"{file} does not match its checksum.")
                read = partial(torch.load, path, map_location="cpu", weights_only=True, mmap=mapped)
                return safe_load.load(path, read=read)
        except safe_load.UnloadableError as error:
            raise safe_load.UnloadableError(file, error.found) from None
        except FileNotFoundError:
            raise DamagedDataError(f"{file} is missing.") from None

    def remove(self, checkpoint: Checkpoint) -> None:
        (self.folder / checkpoint.name).remove()

    def _ranks_with(self, checkpoint: Checkpoint, pattern: re.Pattern[str]) -> set[str]:
        matches = (pattern.fullmatch(file.name) for file in (self.folder / checkpoint.name).children())
        return {match[1] for match in matches if match}

    def _receipt_file(self, checkpoint: Checkpoint, rank: int, ranks: int) -> Location:
        return self.folder / checkpoint.name / f"rank-{rank}-of-{ranks}.json"
