"""The objects given to `run.resume`, with the generators and the metrics, as one state."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.loader import Loader, state_past_spent_loop
from airflow_torch.training import randomness
from airflow_torch.training.checkpoint.manager import Loaded, Snapshot
from airflow_torch.training.checkpoint.objects import check_stateful, get_state, set_state
from airflow_torch.training.checkpoint.safe_load import refuse_unloadable
from airflow_torch.training.checkpoint.shards import from_plain, has_stored_shards, sharded_in, to_plain
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.wrapped_models import Replicas


class Resumable:
    def __init__(
        self, objects: dict[str, Any], replicas: Replicas, world: DistributedContext, seed: int
    ) -> None:
        for name, value in objects.items():
            check_stateful(name, value)
        self.loaders = [value for value in objects.values() if isinstance(value, Loader)]
        self.optimizers = [value for value in objects.values() if isinstance(value, Optimizer)]
        self._objects = objects
        self.kind = replicas.kind
        self._replicas = replicas
        self._world = world
        self._seed = seed
        self._generators_due: dict[str, Any] | None = None

    def capture(self, metrics: dict[str, Any], *, mid_epoch: bool) -> Snapshot:
        shared: dict[str, Any] = {"weights": {}, "objects": {}, "metrics": metrics, "mid_epoch": mid_epoch}
        generators = self._generators_due or randomness.capture(self._world.device)
        own: dict[str, Any] = {"weights": {}, "objects": {}, "generators": generators}
        for name, value in self._objects.items():
            state = (isinstance(value, Loader) and state_past_spent_loop(value)) or get_state(value)
            is_model = isinstance(value, nn.Module)
            is_shared = is_model or (isinstance(value, Optimizer) and not self.kind.has_own_optimizer)
            if sharded_in(state):
                state, is_shared = to_plain(state), False
            refuse_unloadable(name, state)
            (shared if is_shared else own)["weights" if is_model else "objects"][name] = state
        states = [replica.capture() for replica in self._replicas]
        shared |= {"strategy": self._replicas.name, "replicas": [state for state, _ in states]}
        shared["replica_steps"] = [replica.steps for replica in self._replicas]
        own["replicas"] = [state for _, state in states]
        return Snapshot(shared, own)

    def restore(self, loaded: Loaded) -> list[str]:
        """Gives sentences on what another world size has changed."""
        if (strategy := loaded.shared.get("strategy", "ddp")) != self._replicas.name:
            raise ConfigurationError(
                f"The checkpoint of step {loaded.step} was saved under strategy {strategy!r}, and this run "
                f"uses {self._replicas.name!r}. Go back to that, or remove the checkpoints to start afresh."
            )
        states = self._states(loaded, "weights") | self._states(loaded, "objects")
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
        return self._restore_replicas(loaded) if self.kind.has_state else []

    def restore_weights(self, loaded: Loaded) -> None:
        self._replicas.settle()
        for name, weights in self._states(loaded, "weights").items():
            set_state(self._objects[name], weights)
        for index, replica in enumerate(self._replicas if self.kind.weights_may_differ else ()):
            replica.fold(
                loaded.shared["replicas"][index], [rank["replicas"][index] for rank in loaded.everyone]
            )

    def enter_loop(self) -> None:
        """The code at the top of an epoch has run a second time, and may have drawn numbers."""
        if self._generators_due:
            randomness.restore(self._generators_due, self._world.device)
            self._generators_due = None

    def _states(self, loaded: Loaded, part: str) -> dict[str, Any]:
        own = dict(loaded.own.get(part, {}))
        sharded = [name for name, state in own.items() if has_stored_shards(state)]
        live = self._sharded_now() if sharded else []
        for name in sharded:
            parts = [rank[part][name] for rank in loaded.everyone or [loaded.own]]
            own[name] = from_plain(own[name], parts, live)
        return loaded.shared[part] | own

    def _sharded_now(self) -> list[Any]:
        holders = [value for value in self._objects.values() if isinstance(value, nn.Module | dict)]
        return sharded_in([*map(get_state, holders), *(one.param_groups for one in self.optimizers)])

    def _restore_replicas(self, loaded: Loaded) -> list[str]:
        sentences = []
        for index, (replica, shared) in enumerate(
            zip(self._replicas, loaded.shared["replicas"], strict=True)
        ):
            replica.steps = loaded.shared["replica_steps"][index]
            if loaded.everyone:
                sentences.append(replica.fold(shared, [rank["replicas"][index] for rank in loaded.everyone]))
            else:
                replica.restore(shared, loaded.own["replicas"][index])
        if sentences and self.kind.has_own_optimizer and not self.kind.is_sharded:
            sentences.append(f"Rank r goes on with the optimizer state of the old rank r mod {loaded.ranks}.")
        return list(dict.fromkeys(filter(None, sentences)))
