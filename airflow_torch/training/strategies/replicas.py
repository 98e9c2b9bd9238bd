"""The run's wrapped models, all under its one strategy."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from torch import nn

from airflow_torch.contracts.arguments import nearest
from airflow_torch.errors import ConfigurationError
from airflow_torch.training.strategies import powersgd
from airflow_torch.training.strategies.replica import Replica, State
from airflow_torch.training.world import World

# Each in the module of its name, which is imported on use: FSDP's takes a second.
_CLASSES = {
    "ddp": "Ddp",
    "powersgd": "PowerSgd",
    "averaging": "Averaging",
    "sharing": "Sharing",
    "fsdp": "Fsdp",
}
_DDP_OPTIONS = set(inspect.signature(nn.parallel.DistributedDataParallel).parameters) - {"module"}
_OPTIONS = {
    "ddp": _DDP_OPTIONS,
    "powersgd": _DDP_OPTIONS | powersgd.DEFAULTS.keys(),
    "fsdp": {"reshard_after_forward", "mp_policy", "offload_policy"},
}


class Replicas:
    def __init__(self, strategy: State, world: World) -> None:
        self.name: str = strategy["name"]
        self.kind: type[Replica] = getattr(import_module(f"{__package__}.{self.name}"), _CLASSES[self.name])
        self._settings = strategy
        self._world = world
        self._all: list[Replica] = []

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def wrap(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        """Another strategy's options are left out, so that one script serves them all."""
        known = set().union(*_OPTIONS.values())
        for name in options.keys() - known:
            raise ConfigurationError(f"run.wrap has no option {name!r}. {nearest(name, sorted(known))}")
        own = {name: value for name, value in options.items() if name in _OPTIONS.get(self.name, ())}
        self._all.append(self.kind(model, self._world, self._settings, own))
        return self._all[-1].wrapped

    def settle(self) -> None:
        for replica in self._all:
            replica.settle()

    def clear(self) -> None:
        self._all.clear()
