"""The checkpoints of a `Run`, on any store.

try-<attempt>-<serial>-step-<step>/
    ...                      the files of its format
    rank-<r>-of-<n>.json     a rank's receipt: the format's version, checksums, and the score
frozen-try-.../              frozen weights, which that checkpoint wrote and later ones may use too

A checkpoint is committed once it has all n receipts, so no rank waits for another.
"""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint import format_v2
from airflow_torch.training.checkpoint.fetching import Fetcher, map_in_threads
from airflow_torch.training.checkpoint.format_v1 import FormatV1Reader
from airflow_torch.training.checkpoint.references import SavedState, with_tensors
from airflow_torch.training.checkpoint.staging import Snapshot
from airflow_torch.training.checkpoint.store import (
    Checkpoint,
    CheckpointStore,
    on_all_ranks,
    read_receipt,
    write_receipt,
)
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.workspace.layout import (
    CHECKPOINT_PATTERN,
    FROZEN_PREFIX,
    RECEIPT_PATTERN,
    checkpoint_name,
    receipt_name,
)

# From the skeletons, the tensors to read into, by key.
Targets = Callable[[SavedState], dict[str, torch.Tensor]]
Score = dict[str, Any]  # metric, mode and value

_NAME = re.compile(CHECKPOINT_PATTERN)
_RANK_FILE = re.compile(r"rank-(\d+)\.pt")  # the first that a rank writes
_RECEIPT = re.compile(RECEIPT_PATTERN)


class RunStore(CheckpointStore):
    def __init__(self, folder: Location, context: DistributedContext) -> None:
        super().__init__(folder, context)
        self._writer = format_v2.FormatV2Writer(context.rank)
        self._serial = 0
        self._scores: dict[Checkpoint, float | None] = {}  # of those known to be committed; lower is better
        self._damaged: set[Checkpoint] = set()

    def location(self, checkpoint: Checkpoint) -> Location:
        return self.folder / checkpoint_name(checkpoint.attempt, checkpoint.serial, checkpoint.step)

    def is_committed(self, checkpoint: Checkpoint) -> bool:
        return self._saved_world_size(checkpoint) > 0

    def new_checkpoint(self, attempt: int, step: int) -> Checkpoint:
        self._serial += 1
        return Checkpoint(attempt=attempt, serial=self._serial, step=step)

    def write(self, checkpoint: Checkpoint, snapshot: Snapshot, what: str) -> dict[str, Any]:
        """Write this rank's files, and return the receipt that `commit` needs."""
        return {
            "version": format_v2.VERSION,
            "files": self._writer.write(self.location(checkpoint), snapshot, what),
        }

    def commit(self, checkpoint: Checkpoint, receipt: dict[str, Any], score: Score | None) -> None:
        file = self._receipt_file(checkpoint, self._context.rank, self._context.world_size)
        write_receipt(file, {**receipt, "score": score})

    def load_newest(self, targets: Targets, *, merges: bool) -> SavedState | None:
        """Every rank must call this. None if no checkpoint was ever committed.

        :param merges: whether another world size needs every old rank's own state
        """
        found, has_committed = self.list_for_resume()
        self._serial = max((checkpoint.serial for checkpoint in found), default=0)
        if not has_committed:
            return None

        def read(checkpoint: Checkpoint) -> SavedState:
            receipts, fetcher = self._receipts(checkpoint), self._fetcher()
            all_ranks = merges and len(receipts) != self._context.world_size
            state = self._read(checkpoint, receipts, fetcher, targets, all_ranks=all_ranks)
            self._writer.carry_on_from(self.location(checkpoint), receipts, fetcher.files_that_lack_a_copy())
            self._damaged.update(one for one in found if one > checkpoint)
            return state

        return self.read_first_intact(found, read)

    def load_best(self, targets: Targets, *, all_ranks: bool) -> SavedState | None:
        """As `load_newest`. With `all_ranks`, any world size needs every old rank's own state."""
        self._context.barrier()  # every rank's receipt is in
        best = self._context.from_rank_zero(lambda: self._best_of(self._list_committed()))
        if best is None:
            return None
        return self._read(best, self._receipts(best), self._fetcher(), targets, all_ranks=all_ranks)

    def prune(self, keep: int) -> None:
        if committed := self._list_committed():
            self.remove_old(committed, keep, self._best_of(committed))
            self._remove_unused_frozen(committed[0])

    def _fetcher(self) -> Fetcher:
        return Fetcher(self._context, is_local=self.folder.is_local)

    def _receipts(self, checkpoint: Checkpoint) -> list[dict[str, Any]]:
        """Rank 0 reads them for all."""

        def read() -> list[dict[str, Any]]:
            if not (ranks := self._saved_world_size(checkpoint)):
                raise DamagedDataError(f"{self.location(checkpoint)} lacks a rank's receipt.")
            return map_in_threads(partial(self._receipt, checkpoint, ranks), range(ranks))

        receipts = on_all_ranks(self._context, read if self._context.rank == 0 else list)
        return self._context.from_rank_zero(lambda: receipts)

    def _read(
        self,
        checkpoint: Checkpoint,
        receipts: list[dict[str, Any]],
        fetcher: Fetcher,
        targets: Targets,
        *,
        all_ranks: bool,
    ) -> SavedState:
        kind = FormatV1Reader if receipts[0]["version"] == 1 else format_v2.FormatV2Reader
        reader, size = kind(self.location(checkpoint), receipts, fetcher), len(receipts)
        mine = self._context.rank % size
        shared, *own = reader.read_skeletons(list(range(size)) if all_ranks else [mine])
        skeletons = SavedState(
            checkpoint.step, size, shared, own[mine if all_ranks else 0], own if all_ranks else []
        )
        reader.fill(tensors := targets(skeletons))
        shared, own_state, per_rank = with_tensors(
            [skeletons.shared, skeletons.own, skeletons.per_rank], tensors
        )
        return replace(skeletons, shared=shared, own=own_state, per_rank=per_rank)

    def _remove_unused_frozen(self, newest: Checkpoint) -> None:
        """A save that is under way uses only its own folder, and those that the one before it used."""
        names = [child.name for child in self.folder.children()]
        remaining = sorted(filter(None, map(self._parse_name, names)), reverse=True)
        writers = {name: self._parse_name(name.removeprefix(FROZEN_PREFIX)) for name in names}
        unused = {name for name, one in writers.items() if one and one < newest and one not in remaining}
        for checkpoint in remaining:
            for match in self._match_files(checkpoint, _RECEIPT) if unused else ():
                with suppress(DamagedDataError):
                    unused -= format_v2.frozen_folders(
                        self._receipt(checkpoint, int(match[2]), int(match[1]))
                    )
                if not unused:
                    return
        for name in unused:
            (self.folder / name).remove()

    def _parse_name(self, name: str) -> Checkpoint | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        return Checkpoint(attempt=int(match[1]), serial=int(match[2]), step=int(match[3]))

    def _never_committed(self, checkpoints: list[Checkpoint]) -> bool:
        was_pruned = min((one.serial for one in checkpoints), default=1) > 1  # which only a commit does
        if was_pruned or any(map(self.is_committed, checkpoints)):
            return False
        # A rank writes its receipt before it begins the next save.
        return not any(
            self._ranks_with(later, _RANK_FILE) - self._ranks_with(earlier, _RECEIPT)
            for later, earlier in itertools.pairwise(checkpoints)
            if later.attempt == earlier.attempt and later.step > earlier.step
        )

    def _remove(self, checkpoint: Checkpoint) -> None:
        super()._remove(checkpoint)
        self._scores.pop(checkpoint, None)

    def _list_committed(self) -> list[Checkpoint]:
        """Newest first, without the damaged ones. Each one's score is read once."""
        checkpoints = self.newest_first()
        for checkpoint in set(checkpoints) - self._scores.keys() - self._damaged:
            if ranks := self._saved_world_size(checkpoint):
                try:
                    score = self._receipt(checkpoint, ranks, 0).get("score")
                except DamagedDataError:
                    self._damaged.add(checkpoint)
                    continue
                self._scores[checkpoint] = score and score["value"] * (1 if score["mode"] == "min" else -1)
        return [one for one in checkpoints if one in self._scores and one not in self._damaged]

    def _best_of(self, committed: list[Checkpoint]) -> Checkpoint | None:
        scored = [(score, one) for one in committed if (score := self._scores[one]) is not None]
        return min(scored)[1] if scored else None

    def _saved_world_size(self, checkpoint: Checkpoint) -> int:
        """0 if a receipt is missing."""
        sizes = [int(match[2]) for match in self._match_files(checkpoint, _RECEIPT)]
        return len(sizes) if sizes and sizes[0] == len(sizes) else 0

    def _ranks_with(self, checkpoint: Checkpoint, pattern: re.Pattern[str]) -> set[str]:
        return {match[1] for match in self._match_files(checkpoint, pattern)}

    def _match_files(self, checkpoint: Checkpoint, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return [match for f in self.location(checkpoint).children() if (match := pattern.fullmatch(f.name))]

    def _receipt(self, checkpoint: Checkpoint, ranks: int, rank: int) -> dict[str, Any]:
        return read_receipt(self._receipt_file(checkpoint, rank, ranks), format_v2.VERSION)

    def _receipt_file(self, checkpoint: Checkpoint, rank: int, ranks: int) -> Location:
        return self.location(checkpoint) / receipt_name(rank, ranks)
