"""Follows the user's loop, by what the loaders report and by the calls of `backward` and `step`."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from airflow_torch.loading.protocol import BatchInfo, ResumableLoader
from airflow_torch.rank.status import rank_status
from airflow_torch.training.core import RunCore
from airflow_torch.training.strategies.base import StepInfo
from airflow_torch.training.strategies.wrapped_models import WrappedModels


class _Delivery(NamedTuple):
    loader: ResumableLoader
    batch: BatchInfo


class LoopTracker:
    """The run's `LoaderListener`. A batch counts as trained on once a `backward` or a `step` follows it."""

    def __init__(self, core: RunCore, models: WrappedModels) -> None:
        self.has_gradients = False  # between a backward and its step, where no state is whole
        self.between_batches: Callable[[ResumableLoader, bool], None] | None = None
        self._core = core
        self._models = models
        self._latest: _Delivery | None = None
        self._trained: _Delivery | None = None
        self._rows = 0  # in the step under way
        self._last_step_rows = 1

    def before_batch(self, loader: ResumableLoader, *, at_end: bool) -> None:
        rank_status.progress_count += 1
        if self.between_batches:
            self.between_batches(loader, at_end)
        self._core.context.timer.mark("data")

    def after_batch(self, loader: ResumableLoader, batch: BatchInfo) -> None:
        context = self._core.context
        context.timer.add_since("data", perf_counter() - batch.wait_seconds)
        self._latest = _Delivery(loader, batch)
        begins_validation = batch.step == 1 and self._trained and loader is not self._trained.loader
        if begins_validation and batch.world_size == context.world_size:  # else the other ranks are not here
            self._models.synchronize()

    def train_on_latest(self) -> float:
        """Count the latest batch as trained on, and return the weight of this rank's mean loss on it."""
        self._core.context.timer.begin()
        if self._latest and self._latest is not self._trained:
            self._trained = self._latest
            self._rows += self._trained.batch.rows
            self._core.progress.count(self._trained.batch)
        if self._trained is None:
            return 1.0
        batch = self._trained.batch
        return batch.rows * batch.world_size / batch.global_rows

    def end_step(self) -> StepInfo:
        """Where no loader reports, every rank's step counts as one row."""
        self.train_on_latest()
        # A second model's step on the same batch has the same rows.
        self._last_step_rows, self._rows = self._rows or self._last_step_rows, 0
        self.has_gradients = False
        self._core.step += 1
        return StepInfo(self._last_step_rows, ends_epoch=self.batches_left == 0)

    def forget_untrained(self) -> None:
        self._latest = self._trained

    @property
    def trained_loader(self) -> ResumableLoader | None:
        """The source of the latest batch that was trained on."""
        return self._trained.loader if self._trained else None

    @property
    def batches_left(self) -> int | None:
        """In that batch's epoch."""
        return self._trained.batch.steps - self._trained.batch.step if self._trained else None

    @property
    def is_mid_epoch(self) -> bool:
        return self._trained is not None and self._trained.loader.is_in_epoch(self._trained.batch.epoch)
