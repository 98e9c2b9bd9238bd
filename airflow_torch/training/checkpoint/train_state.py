"""The objects given to `run.resume`, with the generators, the metrics and the strategy, as one state."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.loading.protocol import ResumableLoader
from airflow_torch.training import randomness
from airflow_torch.training.checkpoint.references import (
    KEY,
    Path,
    SavedState,
    fits_safetensors,
    identity,
    leaves,
    references_in,
)
from airflow_torch.training.checkpoint.safe_load import refuse_unloadable
from airflow_torch.training.checkpoint.shards import EmptyTensors, find_dtensors, is_dtensor
from airflow_torch.training.checkpoint.staging import CapturedState
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.wrapped_models import WrappedModels

# They keep no state of their own, and differ only in where a tensor lies.
_INTERCHANGEABLE = {"ddp", "fsdp", "hsdp"}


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
            # Beside a sharded tensor, a plain one may differ from rank to rank.
            is_shared = is_model or (isinstance(value, Optimizer) and shares_optimizers)
            is_shared = is_shared and not any(is_dtensor(leaf) for _, leaf in leaves(state))
            refuse_unloadable(name, state)
            (shared if is_shared else own)["weights" if is_model else "objects"][name] = state
        # "replicas" has an entry for each wrapped model.
        states = [strategy.capture() for strategy in self._models]
        shared |= {"strategy": self._models.strategy_name, "replicas": [state for state, _ in states]}
        shared["replica_steps"] = [strategy.steps for strategy in self._models]
        own["replicas"] = [state for _, state in states]
        frozen = (one for module in self.modules for one in module.parameters() if not one.requires_grad)
        return CapturedState(shared, own, self._replicated(), set(map(identity, frozen)))

    def targets(self, saved: SavedState) -> dict[str, torch.Tensor]:
        """The tensors to read into, for `restore`."""
        self._check_fits(saved)
        parts = [saved.own["generators"], *_strategy_parts(saved)]
        return _on_host(parts) | self._targets_of(saved, "objects") | self._targets_of(saved, "weights")

    def weight_targets(self, saved: SavedState) -> dict[str, torch.Tensor]:
        """The same, for `restore_weights`."""
        self._models.synchronize()
        parts = _strategy_parts(saved) if self.strategy_class.weights_may_differ else []
        return _on_host(parts) | self._targets_of(saved, "weights")

    def restore(self, saved: SavedState) -> list[str]:
        """Returns notes for the log, on what another world size has changed."""
        states = saved.by_name("weights") | saved.by_name("objects")
        for name, value in self._objects.items():
            _set_state(value, states[name])
        if self._context.rank < saved.world_size:
            randomness.restore(saved.own["generators"], self._context.device)
        else:
            randomness.seed_rank(self._seed, self._context.rank, saved.step)
        if saved.shared["mid_epoch"]:
            self._pending_generators = randomness.capture(self._context.device)
        if self.strategy_class.has_own_state:
            return self._restore_strategies(saved)
        if self.strategy_class.is_sharded and saved.world_size != (size := self._context.world_size):
            return [f"Resharded the state of {saved.world_size} ranks for {size}, with nothing lost."]
        return []

    def restore_weights(self, saved: SavedState) -> None:
        for name, weights in saved.by_name("weights").items():
            _set_state(self._objects[name], weights)
        for index, strategy in enumerate(self._models if self.strategy_class.weights_may_differ else ()):
            strategy.reshard(saved.shared["replicas"][index], _strategy_states(saved, index))

    def enter_loop(self) -> None:
        """After a resume in mid-epoch, the epoch's first lines have run again and drawn numbers."""
        if self._pending_generators:
            randomness.restore(self._pending_generators, self._context.device)
            self._pending_generators = None

    def _replicated(self) -> set[Any]:
        """The parameters that a strategy keeps equal, and their optimizers' states. Buffers may differ."""
        if self.strategy_class.weights_may_differ:
            return set()
        by_script = [one for one in self.modules if isinstance(one, nn.parallel.DistributedDataParallel)]
        parameters = [
            p
            for model in (*(one.wrapped for one in self._models), *by_script)
            for p in model.parameters()
            if not is_dtensor(p)
        ]
        states = [optimizer.state.get(one, {}) for optimizer in self.optimizers for one in parameters]
        return {identity(tensor) for _, tensor in leaves([parameters, states])}

    def _check_fits(self, saved: SavedState) -> None:
        before, now = saved.shared.get("strategy", "ddp"), self._models.strategy_name
        if before != now and not {before, now} <= _INTERCHANGEABLE:
            raise ConfigurationError(
                f"The checkpoint of step {saved.step} was saved under strategy {before!r}, and this run "
                f"uses {now!r}. Go back to that, or remove the checkpoints to start afresh."
            )
        if (names := {*saved.by_name("weights"), *saved.by_name("objects")}) != self._objects.keys():
            raise ConfigurationError(
                f"The checkpoint of step {saved.step} holds {sorted(names)}, and run.resume was given "
                f"{sorted(self._objects)}. Pass the same names, or remove the checkpoints to start afresh."
            )

    def _targets_of(self, saved: SavedState, part: str) -> dict[str, torch.Tensor]:
        """Weights are read in place, since there may be no room for a second copy."""
        sharded = self._live_dtensors()
        empty, targets = EmptyTensors(sharded, self._context.device), {}
        for name, skeleton in saved.by_name(part).items():
            value = self._objects[name]
            # Another object's state_dict may start work, as a DataLoader's does, so it is asked only at need.
            is_asked = sharded or isinstance(value, nn.Module | dict | Optimizer)
            counterparts = _counterparts(value, skeleton) if is_asked else {}
            for path, reference in references_in(skeleton):
                like, form = counterparts.get(path), (reference["shape"], reference["dtype"])
                if part == "weights" and like is not None and (like.shape, like.dtype) == form:
                    targets[reference[KEY]] = like.detach()
                elif reference[KEY] not in targets:
                    targets[reference[KEY]] = empty.make(reference, like)
        return targets

    def _live_dtensors(self) -> list[Any]:
        holders = [value for value in self._objects.values() if isinstance(value, nn.Module | dict)]
        return find_dtensors([*map(_get_state, holders), *(one.param_groups for one in self.optimizers)])

    def _restore_strategies(self, saved: SavedState) -> list[str]:
        notes = []
        for index, (strategy, shared) in enumerate(zip(self._models, saved.shared["replicas"], strict=True)):
            strategy.steps = saved.shared["replica_steps"][index]
            if saved.per_rank:
                notes.append(strategy.reshard(shared, _strategy_states(saved, index)))
            else:
                strategy.restore(shared, saved.own["replicas"][index])
        if notes and self.strategy_class.has_own_optimizer:
            notes.append(f"Rank r goes on with the optimizer state of the old rank r mod {saved.world_size}.")
        return list(dict.fromkeys(filter(None, notes)))


def _strategy_parts(saved: SavedState) -> list[Any]:
    return [part.get("replicas") for part in (saved.shared, saved.own, *saved.per_rank)]


def _strategy_states(saved: SavedState, index: int) -> list[dict[str, Any]]:
    return [rank["replicas"][index] for rank in saved.per_rank]


def _on_host(skeleton: Any) -> dict[str, torch.Tensor]:
    return {
        one[KEY]: torch.empty(one["shape"], dtype=one["dtype"], device="cpu")
        for _, one in references_in(skeleton)
    }


def _counterparts(value: Any, skeleton: Any) -> dict[Path, torch.Tensor]:
    """By the path of a stored tensor, the live one that tells its device and how it is sharded."""
    if isinstance(value, Optimizer):  # a new one has no state yet
        parameters = dict(enumerate(one for group in value.param_groups for one in group["params"]))
        paths = (path for path, _ in references_in(skeleton) if len(path) > 2 and path[0] == "state")
        return {path: parameters[path[1]] for path in paths if path[1] in parameters}
    live = leaves(_get_state(value)) if references_in(skeleton) else ()
    return {path: one for path, one in live if is_dtensor(one) or fits_safetensors(one)}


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
