"""Saves checkpoints behind training, and finds the newest whole one to resume from."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from airflow_torch.errors import DamagedDataError, SignalError
from airflow_torch.inference.weights import refuse_nan
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint.objects import frozen_copy
from airflow_torch.training.checkpoint.recovery import first_whole, read_together
from airflow_torch.training.checkpoint.retention import Retention
from airflow_torch.training.checkpoint.shards import has_stored_shards, sharded_in
from airflow_torch.training.checkpoint.store import SHARED, Checkpoint, Store, own_file
from airflow_torch.training.disk_full import needing_room
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.workspace.layout import OWNER_NAME


@dataclass
class Snapshot:
    """One rank's part. `shared` counts only on rank 0. Either may hold "weights": a state for each model."""

    shared: dict[str, Any]
    own: dict[str, Any]


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    ranks: int  # the world size that saved it
    shared: dict[str, Any]
    own: dict[str, Any]  # a rank that is new gets an old rank's
    everyone: list[dict[str, Any]]  # each old rank's own, where they must be folded

    @property
    def step(self) -> int:
        return self.checkpoint.step


class Keeper:
    def __init__(
        self,
        folder: Location,
        run_folder: Location,
        attempt: int,
        world: DistributedContext,
        background: Executor,
    ) -> None:
        self.keep = 3
        self._store = Store(folder)
        self._retention = Retention(self._store)
        self._owner = run_folder / OWNER_NAME
        self._attempt = attempt
        self._world = world
        self._background = background
        self._serial = 0
        self._saving: Future[None] | None = None

    def load_newest(self, *, folds: bool) -> Loaded | None:
        """None if no checkpoint was ever committed."""
        found, is_fresh = self._world.from_all(self._survey() if self._world.rank == 0 else ([], True))[0]
        self._serial = max((checkpoint.serial for checkpoint in found), default=0)
        if is_fresh:
            return None
        candidates = [(one.step, partial(self._read, one, folds, of_everyone=False)) for one in found]
        loaded = first_whole(self._world, self._store.folder, candidates)
        self._retention.damaged.update(one for one in found if one > loaded.checkpoint)
        return loaded

    def load(self, checkpoint: Checkpoint, *, folds: bool, of_everyone: bool = False) -> Loaded:
        """All ranks get it, or all get the error.

        :param folds: whether another world size needs every old rank's state, even where nothing is sharded
        :param of_everyone: whether any world size does
        """
        return read_together(self._world, lambda: self._read(checkpoint, folds, of_everyone))

    def best(self) -> Checkpoint | None:
        self.wait()
        self._world.from_all(None)  # every rank's receipt is in
        return self._world.from_all(self._retention.best() if self._world.rank == 0 else None)[0]

    def save(self, step: int, snapshot: Snapshot, score: dict[str, Any] | None, after: Future[None]) -> None:
        """Copy the state now and write it later. One save is in flight at most, which bounds the memory.

        :param after: what must be stored first, since a resume from this checkpoint counts on it
        """
        self.wait()
        self._serial += 1
        files = {own_file(self._world.rank): snapshot.own}
        if self._world.rank == 0:
            files[SHARED] = snapshot.shared
        with rank_status.saving():
            files = frozen_copy(files)
        checkpoint = Checkpoint(self._attempt, self._serial, step)
        self._saving = self._background.submit(self._write, checkpoint, files, score, after)

    def wait(self) -> None:
        """Raise the error of the save in flight, if it has one."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def prune(self) -> None:
        if self._world.rank == 0 and self._is_owner():
            self._retention.prune(self.keep)

    def _survey(self) -> tuple[list[Checkpoint], bool]:
        found = self._store.newest_first()
        return found, self._store.were_never_committed(found)

    def _read(self, checkpoint: Checkpoint, folds: bool, of_everyone: bool) -> Loaded:
        ranks = self._store.committed_ranks(checkpoint)
        if not ranks:
            raise DamagedDataError(f"{self._store.folder / checkpoint.name} lacks a rank's receipt.")
        twin = self._world.rank % ranks
        shared = self._store.read(checkpoint, SHARED, 0, ranks)
        own = self._store.read(checkpoint, own_file(twin), twin, ranks)
        if ranks > 1 and sharded_in(shared):
            raise DamagedDataError(f"{self._store.folder / checkpoint.name} holds only rank 0's shards.")
        must_fold = ranks != self._world.size and (folds or has_stored_shards(own))
        folded = range(ranks if must_fold or of_everyone else 0)
        # Mapped, so that only what a rank takes from them is ever in its memory.
        everyone = [self._store.read(checkpoint, own_file(rank), rank, ranks, mapped=True) for rank in folded]
        return Loaded(checkpoint, ranks, shared, own, everyone)

    def _write(
        self,
        checkpoint: Checkpoint,
        files: dict[str, Any],
        score: dict[str, Any] | None,
        after: Future[None],
    ) -> None:
        with (
            rank_status.saving(),
            needing_room(f"the checkpoint of step {checkpoint.step}", self._store.folder),
        ):
            after.result()
            for content in files.values():
                for weights in content.get("weights", {}).values():
                    refuse_nan(weights, f"the checkpoint of step {checkpoint.step}")
            checksums = self._store.write(checkpoint, files)
            if not self._is_owner():
                raise SignalError("A newer try of this task has taken over, so this one saves nothing more.")
            self._store.commit(
                checkpoint, self._world.rank, self._world.size, {"checksums": checksums, "score": score}
            )
            if self._world.rank == 0:
                rank_status.post("checkpoint", step=checkpoint.step)
            self.prune()

    def _is_owner(self) -> bool:
        return not self._attempt or self._owner.read_json()["attempt"] == self._attempt
