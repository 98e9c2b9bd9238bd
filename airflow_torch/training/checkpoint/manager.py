"""Saves a `Run`'s checkpoints in a thread, so that training waits only for a copy of the state."""

from concurrent.futures import Future, ThreadPoolExecutor

from airflow_torch.errors import SignalError
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint.run_store import RunStore, Score
from airflow_torch.training.checkpoint.staging import CapturedState, Snapshot, Stager
from airflow_torch.training.checkpoint.store import Checkpoint
from airflow_torch.training.core import RunCore
from airflow_torch.training.disk_full import explain_disk_full_in_training
from airflow_torch.workspace.layout import OWNER_NAME

DEFAULT_KEEP = 3


class CheckpointManager:
    """One save is in flight at most, which bounds the memory."""

    def __init__(self, folder: Location, core: RunCore) -> None:
        self.store = RunStore(folder, core.context)
        self.keep = DEFAULT_KEEP
        self._stager = Stager(core.context)
        self._rank = core.context.rank
        self._attempt = core.environment.settings.attempt
        self._owner_file = core.environment.folder / OWNER_NAME
        self._thread = ThreadPoolExecutor(1, "airflow-torch-checkpoint", core.context.enter_thread)
        self._in_flight: Future[None] | None = None

    def save(self, step: int, state: CapturedState, score: Score | None, after: Future[None]) -> None:
        """Copy the state now and write it later. Every rank must call this.

        :param after: what must be stored first, since a resume from this checkpoint counts on it
        """
        self.wait()
        snapshot = self._stager.stage(state)
        checkpoint = self.store.new_checkpoint(self._attempt, step)
        self._in_flight = self._thread.submit(self._write, checkpoint, snapshot, score, after)

    def wait(self) -> None:
        """For the save in flight. Raises its error, if it has one."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.result()

    def raise_if_failed(self) -> None:
        if self._in_flight and self._in_flight.done():
            self.wait()

    def prune(self) -> None:
        if self._rank == 0 and self._is_newest_try():
            self.store.prune(self.keep)

    def close(self) -> None:
        """Lets the save in flight end, and ignores its error."""
        with rank_status.slow_io():
            self._thread.shutdown()
        self._stager.close()

    def _write(
        self, checkpoint: Checkpoint, snapshot: Snapshot, score: Score | None, after: Future[None]
    ) -> None:
        what = f"the checkpoint of step {checkpoint.step}"
        with rank_status.slow_io(), explain_disk_full_in_training(what, self.store.folder):
            after.result()
            receipt = self.store.write(checkpoint, snapshot, what)
            if not self._is_newest_try():
                raise SignalError("A newer try of this task has taken over, so this one saves nothing more.")
            self.store.commit(checkpoint, receipt, score)
            if self._rank == 0:
                rank_status.send_update("checkpoint", step=checkpoint.step)
            self.prune()

    def _is_newest_try(self) -> bool:
        return not self._attempt or self._owner_file.read_json()["attempt"] == self._attempt
