"""The checkpoints that a framework writes, in a local folder that may be one node's mirror of a remote one.

checkpoint-<step>/
    ...                  the framework's own files
    receipt.json         written last: the checksum of each of them

A checkpoint counts only if every rank sees all of its files, and they match.
"""

import os
import re
import shutil
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.checksums import file_checksum
from airflow_torch.storage.location import Location
from airflow_torch.storage.versions import check_version
from airflow_torch.training.checkpoint.recovery import first_whole
from airflow_torch.training.distributed import DistributedContext

FORMAT_VERSION = 1
RECEIPT_NAME = "receipt.json"
_NAME = re.compile(r"checkpoint-(\d+)")


class Saved(NamedTuple):
    step: int
    folder: Path
    metrics: dict[str, Any]


class Shelf:
    """Every rank makes the same calls."""

    def __init__(self, root: Path, world: DistributedContext) -> None:
        self.root = root
        self._world = world

    def folder(self, step: int) -> Path:
        """As the Hugging Face Trainer names it."""
        return self.root / f"checkpoint-{step}"

    def newest(self) -> Saved | None:
        """None if no checkpoint was ever committed."""
        steps = self._world.from_all(self._steps())[0]
        is_unfinished = len(steps) == 1 and not (self.folder(steps[0]) / RECEIPT_NAME).exists()
        if self._world.from_all(is_unfinished or not steps)[0]:
            # A first save was cut off. Left there, it and a second would look like two lost receipts.
            self.prune((), max(steps, default=0) + 1)
            return None
        candidates = [(step, partial(self._verified, step)) for step in steps]
        step, receipt = first_whole(self._world, self.root, candidates)
        self._check_ranks(step, receipt["ranks"])
        return Saved(step, self.folder(step), receipt["metrics"])

    def commit(self, step: int, metrics: dict[str, Any]) -> None:
        world, folder = self._world, self.folder(step)
        world.from_all(None)  # all have written their files
        seen = world.from_all(set(_files(folder)))
        mine = seen[world.rank].difference(*seen[: world.rank])
        with rank_status.saving():
            checksums = {name: file_checksum(folder / name) for name in mine}
        files = {name: value for part in world.from_all(checksums) for name, value in part.items()}
        if world.rank == 0:
            receipt = {"version": FORMAT_VERSION, "ranks": world.size, "files": files, "metrics": metrics}
            Location.parse(folder / RECEIPT_NAME).write_json(receipt)
        world.from_all(None)  # or another node might prune first

    def prune(self, spared: Container[int | None], newest: int) -> None:
        """Each node tidies its own view. A later step is from an earlier try, and will be written over."""
        if os.environ.get("LOCAL_RANK", "0") == "0":
            with rank_status.saving():
                for step in self._steps():
                    if step < newest and step not in spared:
                        shutil.rmtree(self.folder(step), ignore_errors=True)

    def committed(self, newest: int) -> list[int]:
        """The steps up to this one that have a receipt, newest first. Only rank 0's node sees them all."""
        steps = [s for s in self._steps() if s <= newest and (self.folder(s) / RECEIPT_NAME).exists()]
        return self._world.from_all(steps)[0]

    def _steps(self) -> list[int]:
        matches = (_NAME.fullmatch(folder.name) for folder in self.root.glob("checkpoint-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _verified(self, step: int) -> tuple[int, dict[str, Any]]:
        """The ranks share out the checksums."""
        file = self.folder(step) / RECEIPT_NAME
        if not file.exists():
            raise DamagedDataError(f"{file} is missing.")
        receipt = check_version(Location.parse(file).read_json(), FORMAT_VERSION, str(file))
        for number, (name, checksum) in enumerate(sorted(receipt["files"].items())):
            if not (path := file.parent / name).exists():
                raise DamagedDataError(f"{path} is missing.")
            if number % self._world.size == self._world.rank and file_checksum(path) != checksum:
                raise DamagedDataError(f"{path} does not match its checksum.")
        return step, receipt

    def _check_ranks(self, step: int, ranks: int) -> None:
        if ranks != self._world.size:
            raise ConfigurationError(
                f"The checkpoint of step {step} was saved by {ranks} ranks, and this try has "
                f"{self._world.size}. The framework finds its place by counting steps, so it would lose or "
                f"repeat rows. Go back to {ranks} ranks, or remove the checkpoints to start afresh."
            )


def _files(folder: Path) -> Iterator[str]:
    return (str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file() and f.name != RECEIPT_NAME)
