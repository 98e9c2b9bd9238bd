"""The run's wrapped models, all under its one strategy."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import nearest
from airflow_torch.training.checkpoint.shards import sharded_in
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies import powersgd
from airflow_torch.training.strategies.base import Replica, State, Step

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


def _kind_of(name: str) -> type[Replica]:
    return getattr(import_module(f"{__package__}.{name}"), _CLASSES[name])


class Replicas:
    def __init__(self, strategy: State, world: DistributedContext) -> None:
        self.name: str = strategy["name"]
        self.kind = _kind_of(self.name)
        self._settings = strategy
        self._world = world
        self._all: list[Replica] = []
        self._is_stepping = False
        self._guard = (
            register_optimizer_step_pre_hook(self._check_step) if self.kind.exchanges_in_step else None
        )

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
        self._all.append(self._kind_for(model)(model, self._world, self._settings, own))
        return self._all[-1].wrapped

    def settle(self) -> None:
        for replica in self._all:
            replica.settle()

    @contextmanager
    def stepping(self, optimizers: Sequence[Optimizer], end_step: Callable[[], Step]) -> Iterator[None]:
        """Around the optimizers' steps. Another model is left alone: its graph may still be needed."""
        for replica in self._all:
            replica.after_backward()  # for a loop that calls loss.backward() itself
        stepped = [replica for replica in self._all if any(map(replica.is_trained_by, optimizers))]
        for replica in stepped:
            replica.steps += 1
            replica.before_step(optimizers)
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False
        step = end_step()
        for replica in stepped:
            replica.after_step(step)

    def close(self) -> None:
        self._all.clear()
        if self._guard:
            self._guard.remove()

    def _kind_for(self, model: nn.Module) -> type[Replica]:
        if not sharded_in(list(model.parameters())):
            return self.kind
        from torch.distributed.fsdp import FSDPModule

        if self.name in ("ddp", "fsdp") and any(isinstance(one, FSDPModule) for one in model.modules()):
            return _kind_of("fsdp")
        raise ConfigurationError(
            f"This model is sharded already, and strategy {self.name!r} needs a whole one on each rank. Give "
            "it to run.wrap unsharded, or leave run.wrap out."
        )

    def _check_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_stepping and any(replica.is_trained_by(optimizer) for replica in self._all):
            raise ConfigurationError(
                f"Under strategy {self.name!r} the ranks exchange in run.step, so with optimizer.step() each "
                "would train a model of its own. Call run.step(optimizer) in its place."
            )
