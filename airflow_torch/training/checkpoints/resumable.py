"""The objects given to `run.resume`, with the generators and the metrics, as one state."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.loader import Loader
from airflow_torch.training import randomness
from airflow_torch.training.checkpoints.keeper import Loaded, Snapshot
from airflow_torch.training.checkpoints.objects import check_stateful, get_state, set_state
from airflow_torch.training.world import World


class Resumable:
    def __init__(self, objects: dict[str, Any], world: World, seed: int) -> None:
        for name, value in objects.items():
            check_stateful(name, value)
        self.loaders = [value for value in objects.values() if isinstance(value, Loader)]
        self._objects = objects
        self._world = world
        self._seed = seed
        self._generators_due: dict[str, Any] | None = None

    def capture(self, metrics: dict[str, Any], *, mid_epoch: bool) -> Snapshot:
        shared: dict[str, Any] = {"weights": {}, "objects": {}, "metrics": metrics, "mid_epoch": mid_epoch}
        generators = self._generators_due or randomness.capture(self._world.device)
        own: dict[str, Any] = {"objects": {}, "generators": generators}
        for name, value in self._objects.items():
            if isinstance(value, nn.Module):
                shared["weights"][name] = get_state(value)
            else:
                (shared if isinstance(value, Optimizer) else own)["objects"][name] = get_state(value)
        return Snapshot(shared, own)

    def restore(self, loaded: Loaded) -> None:
        states = {**loaded.shared["weights"], **loaded.shared["objects"], **loaded.own["objects"]}
        if states.keys() != self._objects.keys():
            raise ConfigurationError(
                f"The checkpoint of step {loaded.step} holds {sorted(states)}, and run.resume was given "
                f"{sorted(self._objects)}. Pass the same names, or remove the checkpoints to start afresh."
            )
        for name, value in self._objects.items():
            set_state(value, states[name])
        if self._world.rank < loaded.ranks:
            randomness.restore(loaded.own["generators"], self._world.device)
        else:
            randomness.seed_apart(self._seed, self._world.rank, loaded.step)
        if loaded.shared["mid_epoch"]:
            self._generators_due = randomness.capture(self._world.device)

    def restore_weights(self, loaded: Loaded) -> None:
        for name, weights in loaded.shared["weights"].items():
            set_state(self._objects[name], weights)

    def enter_loop(self) -> None:
        """The code at the top of an epoch has run a second time, and may have drawn numbers."""
        if self._generators_due:
            randomness.restore(self._generators_due, self._world.device)
            self._generators_due = None
