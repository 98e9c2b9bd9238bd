"""Where the user's loop stands, as far as the loaders and the run's own calls tell."""

from collections.abc import Callable
from time import perf_counter

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from airflow_torch.loading.loader import Loader, was_left
from airflow_torch.loading.observers import Handout
from airflow_torch.rank.status import rank_status
from airflow_torch.training.phase_timer import Clock
from airflow_torch.training.strategies.base import Step


class Loop:
    def __init__(
        self, clock: Clock, on_trained: Callable[[Handout], None], on_validation: Callable[[Handout], None]
    ) -> None:
        self.step = 0
        self.has_gradients = False  # between a backward and its step, where no state is whole
        self.has_optimized = False  # whether a watched optimizer has stepped, through the run or not
        self._hooks: list[RemovableHandle] = []
        self.between_batches: Callable[[object], None] | None = None
        self._clock = clock
        self._on_trained = on_trained
        self._on_validation = on_validation
        self._handed: tuple[object, Handout] | None = None
        self._trained: tuple[object, Handout] | None = None
        self._rows = 0  # in the step under way
        self._step_rows = 1

    def watch(self, optimizers: list[Optimizer]) -> None:
        def note(*_: object) -> None:
            self.has_optimized = True

        # A subclass that only wraps another, as Accelerate's does, takes no hook.
        hooked = [one for one in optimizers if hasattr(one, "_optimizer_step_post_hooks")]
        self._hooks += [one.register_step_post_hook(note) for one in hooked]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def before_batch(self, loader: object) -> None:
        rank_status.beats += 1
        if self.between_batches:
            self.between_batches(loader)

    def on_batch(self, loader: object, handout: Handout) -> None:
        self._clock.ended("data", perf_counter() - handout.waited)
        self._handed = loader, handout
        is_other = self._trained is not None and loader is not self._trained[0]
        if is_other and handout.step == 1:
            self._on_validation(handout)

    def train_on_latest(self) -> float:
        """Count the latest batch as trained on, and give the weight of this rank's mean loss on it."""
        self._clock.begin()
        if self._handed and self._handed is not self._trained:
            self._trained = self._handed
            self._rows += self._trained[1].rows
            self._on_trained(self._trained[1])
        if self._trained is None:
            return 1.0
        handout = self._trained[1]
        return handout.rows * handout.world_size / handout.global_rows

    def end_step(self) -> Step:
        """Without our loader, every rank's step counts as one row."""
        self.train_on_latest()
        # A second model's step on the same batch has the same rows.
        self._step_rows, self._rows = self._rows or self._step_rows, 0
        self.has_gradients = False
        self.step += 1
        return Step(self._step_rows, bool(self._trained and self._trained[1].step == self._trained[1].steps))

    def forget_untrained(self) -> None:
        self._handed = self._trained

    @property
    def trained_loader(self) -> object:
        """The source of the latest batch that was trained on, or None."""
        return self._trained[0] if self._trained else None

    @property
    def is_mid_epoch(self) -> bool:
        if self._trained is None or not isinstance(loader := self._trained[0], Loader):
            return False
        return self._trained[1].epoch == loader.epoch and not was_left(loader)

    @property
    def is_before_last_batch(self) -> bool:
        return self._trained is not None and self._trained[1].step == self._trained[1].steps - 1
