"""How one rank's threshold moves from step to step under parameter sharing."""

from dataclasses import dataclass

from airflow_torch.training.strategies.base import State

_SHAKE = 3
# In one step a steered threshold falls by 3.5% at most, and rises by 30%.
_GAIN = 0.035
_STEEPEST_RISE = 1.3


@dataclass
class Threshold:
    settings: State
    value: float
    waited: int = 0  # steps since the last decrease

    def at(self, step: int) -> float:
        return self.value / _SHAKE if self._shakes(step) else self.value

    def observe(self, step: int, density: float) -> None:
        """`density` is the fraction of the weights that this step sent."""
        settings = self.settings
        self.waited += 1
        if self._shakes(step):
            return
        if target := settings["target_density"]:
            # In proportion to the miss, which holds the mean density, and so the bytes, at the target.
            self.value *= min(1 + _GAIN * (density / target - 1), _STEEPEST_RISE)
        elif 100 * density < settings["step_trigger"] and self.waited >= settings["step_delay"]:
            self.value -= settings["threshold_step"]
            self.waited = 0
        self.value = max(self.value, settings["min_threshold"])

    def _shakes(self, step: int) -> bool:
        every = self.settings["shake_frequency"]
        return every > 0 and step % every == 0
