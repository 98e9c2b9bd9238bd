"""Format 1 of the files in a `Run`'s checkpoint: `torch.save`, read with `weights_only=True`.

shared.pt      what is the same on every rank, written by rank 0
rank-<r>.pt    what is this rank's own
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.hashing import file_checksum
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint import safe_load
from airflow_torch.training.checkpoint.shards import find_dtensors
from airflow_torch.training.checkpoint.store import missing_file_error, verify_checksum
from airflow_torch.training.checkpoint.train_state import CapturedState

VERSION = 1
RANK_FILE = re.compile(r"rank-(\d+)\.pt")
_SHARED_FILE = "shared.pt"


def write(folder: Location, rank: int, snapshot: CapturedState) -> dict[str, str]:
    """Write this rank's files, and return their checksums by name."""
    files = {f"rank-{rank}.pt": snapshot.own} | ({_SHARED_FILE: snapshot.shared} if rank == 0 else {})
    checksums = {}
    for name, state in files.items():
        with (folder / name).atomic_write(durable=True) as draft:
            with draft.open("wb") as stream:
                torch.save(state, stream)
            checksums[name] = file_checksum(draft)
    return checksums


class FormatV1Reader:
    """`receipt_of` gives the receipt of one of the `ranks` that saved it."""

    def __init__(self, folder: Location, ranks: int, receipt_of: Callable[[int], dict[str, Any]]) -> None:
        self._folder, self._ranks, self._receipt_of = folder, ranks, receipt_of

    def read_shared(self) -> dict[str, Any]:
        shared = self._read(_SHARED_FILE, 0, mapped=False)
        if self._ranks > 1 and find_dtensors(shared):
            raise DamagedDataError(f"{self._folder} holds only rank 0's shards.")
        return shared

    def read_rank(self, rank: int, *, mapped: bool = False) -> dict[str, Any]:
        """If it is `mapped`, only what is taken from it is ever in memory."""
        return self._read(f"rank-{rank}.pt", rank, mapped=mapped)

    def _read(self, name: str, rank: int, *, mapped: bool) -> Any:
        file, checksum = self._folder / name, self._receipt_of(rank).get("checksums", {}).get(name)
        try:
            with file.local_copy() as path:
                verify_checksum(file, path, checksum)
                read = partial(torch.load, path, map_location="cpu", weights_only=True, mmap=mapped)
                return safe_load.load(path, read=read)
        except safe_load.UnloadableError as error:
            raise safe_load.UnloadableError(file, error.found) from None
        except FileNotFoundError:
            raise missing_file_error(file) from None
