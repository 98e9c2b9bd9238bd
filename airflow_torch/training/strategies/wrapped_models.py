"""The run's wrapped models, all under its one strategy."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import suggest
from airflow_torch.training.checkpoint.shards import find_dtensors
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies import powersgd
from airflow_torch.training.strategies.base import State, StepInfo, Strategy

# Each in the module of its name, which is imported on use: FSDP's takes a second.
_CLASSES = {
    "ddp": "DdpStrategy",
    "powersgd": "PowerSgdStrategy",
    "averaging": "AveragingStrategy",
    "sharing": "SharingStrategy",
    "fsdp": "FsdpStrategy",
    "hsdp": "HsdpStrategy",
}
_DDP_OPTIONS = set(inspect.signature(nn.parallel.DistributedDataParallel).parameters) - {"module"}
_OPTIONS = {
    "ddp": _DDP_OPTIONS,
    "powersgd": _DDP_OPTIONS | powersgd.DEFAULTS.keys(),
    **dict.fromkeys(("fsdp", "hsdp"), frozenset({"reshard_after_forward", "mp_policy", "offload_policy"})),
}


def _load_class(name: str) -> type[Strategy]:
    return getattr(import_module(f"{__package__}.{name}"), _CLASSES[name])


class WrappedModels:
    """Iterate over it for the `Strategy` of each."""

    def __init__(self, strategy: State, context: DistributedContext) -> None:
        self.strategy_name: str = strategy["name"]
        self.strategy_class = _load_class(self.strategy_name)
        self._settings = strategy
        self._context = context
        self._strategies: list[Strategy] = []
        self._is_stepping = False
        self._guard = (
            register_optimizer_step_pre_hook(self._check_step)
            if self.strategy_class.exchanges_in_step
            else None
        )

    def __iter__(self) -> Iterator[Strategy]:
        return iter(self._strategies)

    def __len__(self) -> int:
        return len(self._strategies)

    def shard(self, model: nn.Module, options: State) -> torch.device:
        """As `Strategy.shard`, before `wrap`."""
        return self._class_for(model).shard(model, self._context, self._own_options(options))

    def wrap(self, model: nn.Module, options: State) -> nn.Module:
        own = self._own_options(options)
        self._strategies.append(self._class_for(model)(model, self._context, self._settings, own))
        return self._strategies[-1].wrapped

    def synchronize(self) -> None:
        for strategy in self._strategies:
            strategy.synchronize()

    @contextmanager
    def stepping(self, optimizers: Sequence[Optimizer], end_step: Callable[[], StepInfo]) -> Iterator[None]:
        """Around the optimizers' steps. Another model is left alone: its graph may still be needed."""
        for strategy in self._strategies:
            strategy.after_backward()  # for a loop that calls loss.backward() itself
        stepped = [strategy for strategy in self._strategies if any(map(strategy.is_trained_by, optimizers))]
        for strategy in stepped:
            strategy.steps += 1
            strategy.before_step(optimizers)
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False
        step = end_step()
        for strategy in stepped:
            strategy.after_step(step)

    def close(self) -> None:
        while self._strategies:
            # Its hooks lie in DDP's C++ objects, where the garbage collector would never see the cycle.
            del self._strategies.pop().wrapped
        if self._guard:
            self._guard.remove()

    def _own_options(self, options: State) -> State:
        """Another strategy's are left out, so that one script serves them all."""
        known = set().union(*_OPTIONS.values())
        for name in options.keys() - known:
            raise ConfigurationError(f"run.wrap has no option {name!r}. {suggest(name, sorted(known))}")
        return {
            name: value for name, value in options.items() if name in _OPTIONS.get(self.strategy_name, ())
        }

    def _class_for(self, model: nn.Module) -> type[Strategy]:
        if not find_dtensors(list(model.parameters())):
            return self.strategy_class
        from torch.distributed.fsdp import FSDPModule

        if self.strategy_name in ("ddp", "fsdp", "hsdp") and any(
            isinstance(one, FSDPModule) for one in model.modules()
        ):
            return _load_class("fsdp")
        raise ConfigurationError(
            f"This model is sharded already, and strategy {self.strategy_name!r} needs a whole one on each "
            "rank. Give it to run.wrap unsharded, or leave run.wrap out."
        )

    def _check_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_stepping and any(strategy.is_trained_by(optimizer) for strategy in self._strategies):
            raise ConfigurationError(
                f"Under strategy {self.strategy_name!r} the ranks exchange in run.step, so with "
                "optimizer.step() each would train a model of its own. Call run.step(optimizer) in its place."
            )
