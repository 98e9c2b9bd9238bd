"""Where the user's loop stands, as far as the loaders and the run's own calls tell."""

from collections.abc import Callable

from airflow_torch.contracts.pulse import pulse
from airflow_torch.loading.handouts import Handout


class Loop:
    def __init__(self, on_trained: Callable[[Handout], None]) -> None:
        self.step = 0
        self.has_gradients = False  # between a backward and its step, where no state is whole
        self.between_batches: Callable[[object], None] | None = None
        self._on_trained = on_trained
        self._handed: tuple[object, Handout] | None = None
        self._trained: tuple[object, Handout] | None = None

    def before_batch(self, loader: object) -> None:
        pulse.beats += 1
        if self.between_batches:
            self.between_batches(loader)

    def on_batch(self, loader: object, handout: Handout) -> None:
        self._handed = loader, handout

    def train_on_latest(self) -> float:
        """Count the latest batch as trained on, and give the weight of this rank's mean loss on it."""
        if self._handed and self._handed is not self._trained:
            self._trained = self._handed
            self._on_trained(self._trained[1])
        if self._trained is None:
            return 1.0
        handout = self._trained[1]
        return handout.rows * handout.world_size / handout.global_rows

    def forget_untrained(self) -> None:
        self._handed = self._trained

    @property
    def is_mid_epoch(self) -> bool:
        return self._trained is not None and self._trained[1].epoch == getattr(
            self._trained[0], "epoch", None
        )

    @property
    def is_before_last_batch(self) -> bool:
        return self._trained is not None and self._trained[1].step == self._trained[1].steps - 1
