"""When a `Run` saves and restores. Every rank decides alike, from the step and from `StopSync`."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.utils.hooks import RemovableHandle

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.protocol import ResumableLoader
from airflow_torch.settings.arguments import as_int
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint.manager import CheckpointManager
from airflow_torch.training.checkpoint.run_store import Score
from airflow_torch.training.checkpoint.train_state import TrainState
from airflow_torch.training.core import RunCore
from airflow_torch.training.loop import LoopTracker

# A stop during validation cannot save, so the end of an epoch does if the last checkpoint is this old.
# It leaves one batch to go, for code after the loop that expects the loop to have run.
_EPOCH_END_SECONDS = 300


def as_interval(every: Any) -> int | timedelta | None:
    if every is None or (isinstance(every, timedelta) and every > timedelta(0)):
        return every
    try:
        return as_int("every", every, minimum=1)
    except ConfigurationError as error:
        raise ConfigurationError(f"{error} For a time, pass one such as timedelta(minutes=30).") from None


class CheckpointSchedule:
    def __init__(self, folder: Location, state: TrainState, core: RunCore, loop: LoopTracker) -> None:
        self.manager = CheckpointManager(folder, core)
        self._state = state
        self._core = core
        self._loop = loop
        self._periodic_step = 0  # of the last save that `every` asked for
        self._is_due = False
        self._best: tuple[str, str] | None = None  # the metric and the mode
        self._has_optimizer_stepped = False  # through the run or not
        self._hooks: list[RemovableHandle] = []

    def start(self) -> None:
        """Resume from the newest checkpoint if there is one, and from now on save when asked to stop."""
        core = self._core
        core.stop_sync.catch_sigterm()
        if loaded := self.manager.store.load_newest(
            self._state.targets, merges=self._state.strategy_class.has_own_state
        ):
            notes = self._state.restore(loaded)
            core.resume(loaded.step, loaded.shared["metrics"], loaded.world_size)
            self._periodic_step = loaded.step
            for note in notes:
                core.context.info_once(note)
        core.stop_sync.sync()
        core.mark_saved()
        self._loop.between_batches = self._between_batches
        for optimizer in self._state.optimizers:
            with suppress(AttributeError):  # one that only wraps another, as Accelerate's does, takes no hook
                self._hooks.append(optimizer.register_step_post_hook(self._on_optimizer_step))

    def request(self, every: int | timedelta | None, keep: int | None, best: tuple[str, str] | None) -> None:
        """A call of `run.checkpoint`."""
        step, has_gradients = self._core.step, self._loop.has_gradients
        self.manager.keep = keep or self.manager.keep
        self._best = best or self._best
        if self._has_optimizer_stepped and not step and (every or has_gradients):
            raise ConfigurationError(
                "The loop calls optimizer.step() and never run.step, so no checkpoint would ever be saved. "
                "Call run.step(optimizer) in its place."
            )
        if every is None and best and has_gradients:
            raise ConfigurationError(
                f"Between run.backward and run.step no checkpoint can be saved, so this {best[0]} could "
                "never count as the best. Call run.step before validating, also after an epoch's last batch."
            )
        if every is None:
            self._is_due = True
        elif isinstance(every, timedelta):
            self._is_due |= (
                self._core.seconds_since_save >= every.total_seconds() and step != self._core.saved_step
            )
        elif step // every > self._periodic_step // every:
            self._is_due, self._periodic_step = True, step
        self._save_if_due()

    def restore_best(self) -> bool:
        """Returns whether there is a best checkpoint."""
        self.manager.wait()
        all_ranks = self._state.strategy_class.weights_may_differ
        best = self.manager.store.load_best(self._state.weight_targets, all_ranks=all_ranks)
        if best is None:
            return False
        self._state.restore_weights(best)
        self._core.metrics.rewind_to(best.step)
        self._core.context.info_once(f"Restored the weights of the best checkpoint, of step {best.step}.")
        return True

    def close(self) -> None:
        self.manager.close()
        self._loop.between_batches = None  # or the model would stay until a garbage collection
        for hook in self._hooks:
            hook.remove()

    def _on_optimizer_step(self, *_: object) -> None:
        self._has_optimizer_stepped = True

    def _between_batches(self, loader: ResumableLoader, at_end: bool) -> None:
        core, loaders = self._core, self._state.loaders
        if loader not in loaders:
            return
        self._state.enter_loop()
        for other in loaders if at_end else ():
            other.finish_resumed_epoch()
        self.manager.raise_if_failed()
        if self._loop.batches_left == 1:
            self._is_due |= core.seconds_since_save > _EPOCH_END_SECONDS and core.step != core.saved_step
        self._save_if_due()

    def _save_if_due(self) -> None:
        core = self._core
        if self._loop.has_gradients or not (self._is_due or core.stop_sync.must_stop):
            return
        core.stop_sync.sync()
        if self._is_due or core.step != core.saved_step:
            with core.context.timer.phase("checkpoint"):
                self.manager.wait()
                metrics_stored = core.metrics.flush()
                snapshot = self._state.capture(core.metrics.latest(), mid_epoch=self._loop.is_mid_epoch)
                self.manager.save(core.step, snapshot, self._score(), after=metrics_stored)
        self._is_due = False
        core.mark_saved()
        if core.stop_sync.must_stop:
            self.manager.wait()
        core.exit_if_stopped()

    def _score(self) -> Score | None:
        if self._best is None:
            return None
        metric, mode = self._best
        value = self._core.metrics.value_at(self._core.step, metric)
        return None if value is None else {"metric": metric, "mode": mode, "value": value}
