"""Decides when a checkpoint is taken. Every rank decides alike, from the step and from what they agreed."""

from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.loader import Loader, leave_empty_loops
from airflow_torch.training.checkpoint.manager import Keeper
from airflow_torch.training.checkpoint.train_state import Resumable
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.loop import Loop
from airflow_torch.training.metrics import Metrics
from airflow_torch.training.stop_sync import Agreement

# A stop during validation cannot save, so the end of an epoch does if the last checkpoint is this old.
# It leaves one batch to go, for code after the loop that expects the loop to have run.
_EPOCH_END_SECONDS = 300


def no_best() -> ConfigurationError:
    return ConfigurationError(
        "run.restore_best found no checkpoint with a score. Call run.checkpoint(best=NAME) right after "
        "run.log has logged a finite NAME."
    )


class Checkpointer:
    def __init__(
        self,
        state: Resumable,
        keeper: Keeper,
        agreement: Agreement,
        loop: Loop,
        metrics: Metrics,
        world: DistributedContext,
    ) -> None:
        self.resumed_from: int | None = None
        self._state = state
        self._keeper = keeper
        self._agreement = agreement
        self._loop = loop
        self._metrics = metrics
        self._world = world
        self._saved_step = self._periodic_step = 0
        self._saved_at: float | None = None
        self._is_due = False
        self._best: tuple[str, str] | None = None

    def resume(self) -> None:
        self._agreement.catch_sigterm()
        if loaded := self._keeper.load_newest(folds=self._state.kind.has_state):
            folded = self._state.restore(loaded)
            self._loop.step = self._saved_step = self._periodic_step = self.resumed_from = loaded.step
            self._metrics.resume(loaded.step, loaded.shared["metrics"])
            self._world.say_once(
                f"Resumed from the checkpoint of step {loaded.step}, saved by {loaded.ranks} ranks."
            )
            for sentence in folded:
                self._world.say_once(sentence)
        self._agreement.confer()
        self._saved_at = self._agreement.now
        self._loop.between_batches = self._between_batches
        self._loop.watch(self._state.optimizers)

    def request(self, every: int | None, keep: int | None, best: tuple[str, str] | None) -> None:
        self._keeper.keep = keep or self._keeper.keep
        self._best = best or self._best
        if self._loop.has_optimized and not self._loop.step and (every or self._loop.has_gradients):
            raise ConfigurationError(
                "The loop calls optimizer.step() and never run.step, so no checkpoint would ever be saved. "
                "Call run.step(optimizer) in its place."
            )
        if every is None and best and self._loop.has_gradients:
            raise ConfigurationError(
                f"Between run.backward and run.step no checkpoint can be saved, so this {best[0]} could "
                "never count as the best. Call run.step before validating, also after an epoch's last batch."
            )
        if every is None:
            self._is_due = True
        elif self._loop.step // every > self._periodic_step // every:
            self._is_due, self._periodic_step = True, self._loop.step
        self._save_if_due()

    def restore_best(self) -> None:
        if not (best := self._keeper.best()):
            raise no_best()
        kind = self._state.kind
        loaded = self._keeper.load(best, folds=kind.has_state, of_everyone=kind.weights_may_differ)
        self._state.restore_weights(loaded)
        self._metrics.go_back_to(best.step)
        self._world.say_once(f"Restored the weights of the best checkpoint, of step {best.step}.")

    def _between_batches(self, loader: object) -> None:
        if not isinstance(loader, Loader) or loader not in self._state.loaders:
            return
        self._state.enter_loop()
        leave_empty_loops(loader, self._state.loaders)
        self._keeper.raise_if_failed()
        if self._loop.is_before_last_batch:
            self._agreement.confer()
            is_stale = self._agreement.now - (self._saved_at or 0) > _EPOCH_END_SECONDS
            self._is_due |= is_stale and self._loop.step != self._saved_step
        self._save_if_due()

    def _save_if_due(self) -> None:
        if self._loop.has_gradients or not (self._is_due or self._agreement.must_stop):
            return
        self._agreement.confer()
        step = self._loop.step
        if self._is_due or step != self._saved_step:
            with self._world.clock.phase("checkpoint"):
                self._keeper.wait()
                metrics_stored = self._metrics.flush()
                snapshot = self._state.capture(self._metrics.latest(), mid_epoch=self._loop.is_mid_epoch)
                self._keeper.save(step, snapshot, self._score(step), after=metrics_stored)
        self._is_due, self._saved_step, self._saved_at = False, step, self._agreement.now
        if self._agreement.must_stop:
            self._keeper.wait()
            self._agreement.exit_after_saving(step)

    def _score(self, step: int) -> dict[str, Any] | None:
        if self._best is None:
            return None
        metric, mode = self._best
        value = self._metrics.value_at(step, metric)
        return None if value is None else {"metric": metric, "mode": mode, "value": value}
