"""The checkpoints of a `Run`, on any store.

try-<attempt>-<serial>-step-<step>/
    ...                      the files of its format
    rank-<r>-of-<n>.json     a rank's receipt: the format's version, checksums, and the score

A checkpoint is committed once it has all n receipts, so no rank waits for another. A new format is a module
beside format_v1.py, which `write` calls and `_read` chooses by the receipt's version.
"""

import itertools
import re
from functools import cache, partial
from typing import Any

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint import format_v1
from airflow_torch.training.checkpoint.shards import has_stored_shards
from airflow_torch.training.checkpoint.store import Checkpoint, CheckpointStore, read_receipt
from airflow_torch.training.checkpoint.train_state import CapturedState, LoadedState
from airflow_torch.training.distributed import DistributedContext

Score = dict[str, Any]  # metric, mode and value

_NAME = re.compile(r"try-(\d+)-(\d+)-step-(\d+)")
_RECEIPT = re.compile(r"rank-(\d+)-of-(\d+)\.json")


class RunStore(CheckpointStore):
    def __init__(self, folder: Location, context: DistributedContext) -> None:
        super().__init__(folder, context)
        self._serial = 0
        self._scores: dict[Checkpoint, float | None] = {}  # of those known to be committed; lower is better
        self._damaged: set[Checkpoint] = set()

    def location(self, checkpoint: Checkpoint) -> Location:
        return self.folder / f"try-{checkpoint.attempt:04d}-{checkpoint.serial:08d}-step-{checkpoint.step}"

    def is_committed(self, checkpoint: Checkpoint) -> bool:
        return self._saved_world_size(checkpoint) > 0

    def new_checkpoint(self, attempt: int, step: int) -> Checkpoint:
        self._serial += 1
        return Checkpoint(attempt=attempt, serial=self._serial, step=step)

    def write(self, checkpoint: Checkpoint, snapshot: CapturedState) -> dict[str, Any]:
        """Write this rank's files, and return the receipt that `commit` needs."""
        checksums = format_v1.write(self.location(checkpoint), self._context.rank, snapshot)
        return {"version": format_v1.VERSION, "checksums": checksums}

    def commit(self, checkpoint: Checkpoint, receipt: dict[str, Any], score: Score | None) -> None:
        file = self._receipt_file(checkpoint, self._context.rank, self._context.world_size)
        file.write_json({**receipt, "score": score})

    def load_newest(self, *, reshards: bool) -> LoadedState | None:
        """Every rank must call this. None if no checkpoint was ever committed.

        :param reshards: whether another world size needs every old rank's state, even with nothing sharded
        """
        found, has_committed = self.list_for_resume()
        self._serial = max((checkpoint.serial for checkpoint in found), default=0)
        if not has_committed:
            return None
        loaded = self.read_first_intact(found, partial(self._read, reshards=reshards, all_ranks=False))
        self._damaged.update(one for one in found if one > loaded.checkpoint)
        return loaded

    def load_best(self, *, reshards: bool, all_ranks: bool) -> LoadedState | None:
        """As `load_newest`. With `all_ranks`, any world size needs every old rank's state."""
        self._context.barrier()  # every rank's receipt is in
        best = self._context.from_rank_zero(lambda: self._best_of(self._list_committed()))
        read = partial(self._read, reshards=reshards, all_ranks=all_ranks)
        return self.read_on_all_ranks(best, read) if best else None

    def prune(self, keep: int) -> None:
        committed = self._list_committed()
        self.remove_old(committed, keep, self._best_of(committed))

    def _read(self, checkpoint: Checkpoint, *, reshards: bool, all_ranks: bool) -> LoadedState:
        folder, ranks = self.location(checkpoint), self._saved_world_size(checkpoint)
        if not ranks:
            raise DamagedDataError(f"{folder} lacks a rank's receipt.")
        reader = format_v1.FormatV1Reader(folder, ranks, cache(partial(self._receipt, checkpoint, ranks)))
        shared, own = reader.read_shared(), reader.read_rank(self._context.rank % ranks)
        all_ranks |= ranks != self._context.world_size and (reshards or has_stored_shards(own))
        per_rank = [reader.read_rank(rank, mapped=True) for rank in range(ranks)] if all_ranks else []
        return LoadedState(checkpoint, ranks, shared, own, per_rank)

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
            self._ranks_with(later, format_v1.RANK_FILE) - self._ranks_with(earlier, _RECEIPT)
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
        return read_receipt(self._receipt_file(checkpoint, rank, ranks), format_v1.VERSION)

    def _receipt_file(self, checkpoint: Checkpoint, rank: int, ranks: int) -> Location:
        return self.location(checkpoint) / f"rank-{rank}-of-{ranks}.json"
