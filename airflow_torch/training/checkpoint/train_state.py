"""The objects given to `run.resume`, with the generators, the metrics and the strategy, as one state."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.loading.protocol import ResumableLoader
from airflow_torch.training import randomness
from airflow_torch.training.checkpoint.safe_load import refuse_unloadable
from airflow_torch.training.checkpoint.shards import find_dtensors, from_plain, has_stored_shards, to_plain
from airflow_torch.training.checkpoint.store import Checkpoint
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.wrapped_models import WrappedModels


class CapturedState(NamedTuple):
    """What one rank saves. Either part may hold "weights": a state for each model."""

    shared: dict[str, Any]  # the same on every rank
    own: dict[str, Any]


@dataclass(frozen=True)
class LoadedState:
    """What one rank has read."""

    checkpoint: Checkpoint
    world_size: int  # of the run that saved it
    shared_state: dict[str, Any]  # what is the same on all ranks
    own: dict[str, Any]  # a rank that is new gets an old rank's
    per_rank: list[dict[str, Any]]  # each old rank's own, where they must be resharded

    @property
    def step(self) -> int:
        return self.checkpoint.step


class TrainState:
    def __init__(
        self, objects: dict[str, Any], models: WrappedModels, context: DistributedContext, seed: int
    ) -> None:
        for name, value in objects.items():
            _check_stateful(name, value)
        self.modules = [value for value in objects.values() if isinstance(value, nn.Module)]
        self.optimizers = [value for value in objects.values() if isinstance(value, Optimizer)]
        self._loaders = {name: value for name, value in objects.items() if isinstance(value, ResumableLoader)}
        self.loaders = list(self._loaders.values())
        self.strategy_class = models.strategy_class
        self._objects = objects
        self._models = models
        self._context = context
        self._seed = seed
        self._pending_generators: dict[str, Any] | None = None  # until `enter_loop`

    def capture(self, metrics: dict[str, Any], *, mid_epoch: bool) -> CapturedState:
        shared: dict[str, Any] = {"weights": {}, "objects": {}, "metrics": metrics, "mid_epoch": mid_epoch}
        generators = self._pending_generators or randomness.capture(self._context.device)
        own: dict[str, Any] = {"weights": {}, "objects": {}, "generators": generators}
        shares_optimizers = not self.strategy_class.has_own_optimizer
        for name, value in self._objects.items():
            state = value.checkpoint_state() if name in self._loaders else _get_state(value)
            is_model = isinstance(value, nn.Module)
            is_shared = is_model or (isinstance(value, Optimizer) and shares_optimizers)
            if find_dtensors(state):
                state, is_shared = to_plain(state), False
            refuse_unloadable(name, state)
            (shared if is_shared else own)["weights" if is_model else "objects"][name] = state
        # "replicas" has an entry for each wrapped model.
        states = [strategy.capture() for strategy in self._models]
        shared |= {"strategy": self._models.strategy_name, "replicas": [state for state, _ in states]}
        shared["replica_steps"] = [strategy.steps for strategy in self._models]
        own["replicas"] = [state for _, state in states]
        return CapturedState(shared, own)

    def restore(self, loaded: LoadedState) -> list[str]:
        """Returns notes for the log, on what another world size has changed."""
        if (saved := loaded.shared_state.get("strategy", "ddp")) != (now := self._models.strategy_name):
            raise ConfigurationError(
                f"The checkpoint of step {loaded.step} was saved under strategy {saved!r}, and this run "
                f"uses {now!r}. Go back to that, or remove the checkpoints to start afresh."
            )
        states = self._states_in(loaded, "weights") | self._states_in(loaded, "objects")
        if states.keys() != self._objects.keys():
            raise ConfigurationError(
                f"The checkpoint of step {loaded.step} holds {sorted(states)}, and run.resume was given "
                f"{sorted(self._objects)}. Pass the same names, or remove the checkpoints to start afresh."
            )
        for name, value in self._objects.items():
            _set_state(value, states[name])
        if self._context.rank < loaded.world_size:
            randomness.restore(loaded.own["generators"], self._context.device)
        else:
            randomness.seed_rank(self._seed, self._context.rank, loaded.step)
        if loaded.shared_state["mid_epoch"]:
            self._pending_generators = randomness.capture(self._context.device)
        return self._restore_strategies(loaded) if self.strategy_class.has_own_state else []

    def restore_weights(self, loaded: LoadedState) -> None:
        self._models.synchronize()
        for name, weights in self._states_in(loaded, "weights").items():
            _set_state(self._objects[name], weights)
        for index, strategy in enumerate(self._models if self.strategy_class.weights_may_differ else ()):
            strategy.reshard(loaded.shared_state["replicas"][index], _strategy_states(loaded, index))

    def enter_loop(self) -> None:
        """After a resume in mid-epoch, the epoch's first lines have run again and drawn numbers."""
        if self._pending_generators:
            randomness.restore(self._pending_generators, self._context.device)
            self._pending_generators = None

    def _states_in(self, loaded: LoadedState, part: str) -> dict[str, Any]:
        own = dict(loaded.own.get(part, {}))
        sharded = [name for name, state in own.items() if has_stored_shards(state)]
        live = self._live_dtensors() if sharded else []
        for name in sharded:
            parts = [rank[part][name] for rank in loaded.per_rank or [loaded.own]]
            own[name] = from_plain(own[name], parts, live)
        return loaded.shared_state[part] | own

    def _live_dtensors(self) -> list[Any]:
        holders = [value for value in self._objects.values() if isinstance(value, nn.Module | dict)]
        return find_dtensors([*map(_get_state, holders), *(one.param_groups for one in self.optimizers)])

    def _restore_strategies(self, loaded: LoadedState) -> list[str]:
        notes = []
        for index, (strategy, shared) in enumerate(
            zip(self._models, loaded.shared_state["replicas"], strict=True)
        ):
            strategy.steps = loaded.shared_state["replica_steps"][index]
            if loaded.per_rank:
                notes.append(strategy.reshard(shared, _strategy_states(loaded, index)))
            else:
                strategy.restore(shared, loaded.own["replicas"][index])
        if notes and self.strategy_class.has_own_optimizer and not self.strategy_class.is_sharded:
            notes.append(
                f"Rank r goes on with the optimizer state of the old rank r mod {loaded.world_size}."
            )
        return list(dict.fromkeys(filter(None, notes)))


def _strategy_states(loaded: LoadedState, index: int) -> list[dict[str, Any]]:
    return [rank["replicas"][index] for rank in loaded.per_rank]


def _check_stateful(name: str, value: Any) -> None:
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not has_state and not isinstance(value, dict | torch.Generator):
        raise ConfigurationError(
            f"run.resume cannot restore {name}, a {type(value).__name__}. Pass objects that have state_dict "
            "and load_state_dict, or a torch.Generator. Keep plain values in a dict, and pass that."
        )


def _get_state(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, torch.Generator):
        return value.get_state()
    return (unwrap(value) if isinstance(value, nn.Module) else value).state_dict()


def _set_state(value: Any, state: Any) -> None:
    if isinstance(value, dict):
        value.clear()
        value.update(state)
    elif isinstance(value, torch.Generator):
        value.set_state(state)
    else:
        (unwrap(value) if isinstance(value, nn.Module) else value).load_state_dict(state)
