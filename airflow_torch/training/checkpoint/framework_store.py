"""The checkpoints that a framework writes, in a local folder that may be one node's mirror of a remote one.

checkpoint-<step>/       as the Hugging Face Trainer names it
    ...                  the framework's own files
    receipt.json         their checksums, the world size, the latest metrics and the loader's order

A checkpoint counts only if every rank sees all of its files, and they match.
"""

import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from airflow_torch.errors import ConfigurationError
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.hashing import file_checksum
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint.store import (
    Checkpoint,
    CheckpointStore,
    missing_file_error,
    on_all_ranks,
    read_receipt,
    verify_checksum,
    write_receipt,
)
from airflow_torch.workspace.layout import (
    FRAMEWORK_CHECKPOINT_PATTERN,
    FRAMEWORK_RECEIPT_NAME,
    framework_checkpoint_name,
)

FORMAT_VERSION = 2
_NAME = re.compile(FRAMEWORK_CHECKPOINT_PATTERN)


class FrameworkCheckpoint(NamedTuple):
    step: int
    folder: Path
    metrics: dict[str, Any]
    has_version_1_order: bool  # of a Loader's rows in the epoch under way


class FrameworkStore(CheckpointStore):
    """Every rank makes the same calls."""

    def location(self, checkpoint: Checkpoint) -> Location:
        return self.folder / framework_checkpoint_name(checkpoint.step)

    def path(self, step: int) -> Path:
        return Path(self.location(Checkpoint(step=step)).uri)

    def is_committed(self, checkpoint: Checkpoint) -> bool:
        return (self.location(checkpoint) / FRAMEWORK_RECEIPT_NAME).exists()

    def find_newest(self) -> FrameworkCheckpoint | None:
        """None if no checkpoint was ever committed."""
        found, has_committed = self.list_for_resume()
        if not has_committed:
            # A first save was cut off. Left there, it and a second would look like two lost receipts.
            with rank_status.slow_io():
                for checkpoint in found:
                    self._remove(checkpoint)
            return None
        step, receipt = self.read_first_intact(
            found, lambda one: on_all_ranks(self._context, lambda: self._verify(one))
        )
        if (ranks := receipt["ranks"]) != self._context.world_size:
            raise ConfigurationError(
                f"The checkpoint of step {step} was saved by {ranks} ranks, and this try has "
                f"{self._context.world_size}. The framework finds its place by counting steps, so it would "
                f"lose or repeat rows. Go back to {ranks} ranks, or remove the checkpoints to start afresh."
            )
        return FrameworkCheckpoint(
            step, self.path(step), receipt["metrics"], receipt.get("has_version_1_order", True)
        )

    def commit(self, step: int, metrics: dict[str, Any], *, has_version_1_order: bool = False) -> None:
        """Each file is summed by the first rank that sees it."""
        context, folder = self._context, self.path(step)
        context.barrier()  # all have written their files
        visible = (
            file for file in folder.rglob("*") if file.is_file() and file.name != FRAMEWORK_RECEIPT_NAME
        )
        seen = context.all_gather_object({str(file.relative_to(folder)) for file in visible})
        mine = seen[context.rank].difference(*seen[: context.rank])
        with rank_status.slow_io():
            checksums = {name: file_checksum(folder / name) for name in mine}
        files = {name: value for part in context.all_gather_object(checksums) for name, value in part.items()}
        if context.rank == 0:
            receipt = {"version": FORMAT_VERSION, "ranks": len(seen), "files": files, "metrics": metrics}
            receipt["has_version_1_order"] = has_version_1_order
            write_receipt(Location.parse(folder / FRAMEWORK_RECEIPT_NAME), receipt)
        context.barrier()  # or another node might prune first

    def prune(self, step: int, keep: int, best_step: int | None) -> None:
        """After the commit of `step`. A later one is from an earlier try, and will be written over."""
        committed = self._context.from_rank_zero(  # only its node has the receipts
            lambda: [one for one in self.newest_first() if one.step <= step and self.is_committed(one)]
        )
        with rank_status.slow_io():
            self.remove_old(committed, keep, None if best_step is None else Checkpoint(step=best_step))

    def _parse_name(self, name: str) -> Checkpoint | None:
        return Checkpoint(step=int(match[1])) if (match := _NAME.fullmatch(name)) else None

    def _never_committed(self, checkpoints: list[Checkpoint]) -> bool:
        return len(checkpoints) <= 1 and not any(map(self.is_committed, checkpoints))

    def _remove(self, checkpoint: Checkpoint) -> None:
        """Each node tidies its own view. Where they share the folder, several remove the same files."""
        if os.environ.get("LOCAL_RANK", "0") == "0":
            shutil.rmtree(self.path(checkpoint.step), ignore_errors=True)

    def _verify(self, checkpoint: Checkpoint) -> tuple[int, dict[str, Any]]:
        """The ranks share out the checksums."""
        folder = self.location(checkpoint)
        receipt = read_receipt(folder / FRAMEWORK_RECEIPT_NAME, FORMAT_VERSION)
        for number, (name, checksum) in enumerate(sorted(receipt["files"].items())):
            if not (file := folder / name).exists():
                raise missing_file_error(file)
            if number % self._context.world_size == self._context.rank:
                verify_checksum(file, Path(file.uri), checksum)
        return checkpoint.step, receipt
