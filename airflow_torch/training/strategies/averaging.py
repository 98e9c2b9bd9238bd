"""Parameter averaging: each rank takes some steps alone, then all take the mean, weighted by rows.

The ranks also average at an epoch's end, and before `evaluate` and `save_model`, but never for a checkpoint.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies import tensors
from airflow_torch.training.strategies.base import LocalStepStrategy, State, StepInfo


class AveragingStrategy(LocalStepStrategy):
    """It averages how far the weights have moved, so one that no rank has touched stays as it is."""

    weighs_loss = False  # the average is weighted instead
    weights_may_differ = True

    def __init__(
        self, model: nn.Module, context: DistributedContext, settings: State, options: State
    ) -> None:
        super().__init__(model, context, settings, options)
        self._frequency = settings["averaging_frequency"]
        self._with_optimizers = settings["average_optimizer_state"]
        self._optimizers: dict[Optimizer, None] = {}
        # Since the last average:
        self._trained: dict[str, nn.Parameter] = {}
        self._origin: torch.Tensor | None = None
        self._rows = 0

    def before_step(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers |= dict.fromkeys(optimizers)
        trained = tensors.trainable_parameters(self._model)
        if trained.keys() - self._trained.keys():  # a parameter was unfrozen
            self.synchronize()
        if self._origin is None:
            self._trained, self._origin = trained, tensors.flatten(trained.values())

    def after_step(self, step: StepInfo) -> None:
        self._rows += step.rows
        if self.steps % self._frequency == 0 or step.ends_epoch:
            self.synchronize()

    def synchronize(self) -> None:
        if self._origin is None:
            return
        context, trained = self._context, self._trained.values()
        with context.timer.phase("exchange"):
            moved = tensors.flatten(trained).sub_(self._origin).mul_(self._rows)
            # The rows ride along, which saves a collective.
            total = tensors.all_reduce_sum(torch.cat([moved, moved.new_full((1,), self._rows)]), context)
            tensors.unflatten(self._origin.addcdiv_(total[:-1], total[-1]), trained)
            all_rows = total[-1].double()
            self._buffers.average_changed(self._rows, all_rows)
            if self._with_optimizers:
                self._average_optimizers(self._rows / all_rows.item())
        self._origin, self._rows = None, 0

    def capture(self) -> tuple[State, State]:
        if self._origin is None:
            return {}, {}
        own = {"rows": self._rows, "moving": tensors.flatten(self._trained.values())}
        shared = {"names": list(self._trained), "origin": self._origin}
        return shared, {**own, "buffers": self._buffers.persistent()}

    def restore(self, shared: State, own: State) -> None:
        if shared:
            self._load_weights(shared["names"], own["moving"], own["buffers"])
            self._origin, self._rows = shared["origin"].to(self._context.device), own["rows"]

    def reshard(self, shared: State, ranks: list[State]) -> str:
        if not shared:
            return f"The weights of {len(ranks)} ranks had just been averaged, so there was nothing to merge."
        rows, origin = sum(rank["rows"] for rank in ranks), shared["origin"]
        moved = sum((rank["moving"] - origin) * (rank["rows"] / rows) for rank in ranks)
        buffers: State = {
            name: sum(rank["buffers"][name].double() * (rank["rows"] / rows) for rank in ranks)
            for name, buffer in ranks[0]["buffers"].items()
            if buffer.is_floating_point()
        }
        self._load_weights(shared["names"], origin + moved, buffers)
        return f"Merged the weights of {len(ranks)} ranks, averaged over their last {rows:,} rows."

    def _load_weights(
        self, names: list[str], weights: torch.Tensor, buffers: dict[str, torch.Tensor]
    ) -> None:
        self._trained = {name: self._model.get_parameter(name) for name in names}
        tensors.unflatten(weights, self._trained.values())
        own = self._buffers.persistent()
        for name, value in buffers.items():
            own[name].copy_(value)

    def _average_optimizers(self, share: float) -> None:
        states = {
            (number, name, key): value
            for number, optimizer in enumerate(self._optimizers)
            for name, parameter in self._trained.items()
            for key, value in optimizer.state.get(parameter, {}).items()
            if key != "step" and isinstance(value, torch.Tensor) and value.is_floating_point()
        }
        # A parameter that some rank has never used has no state there.
        everywhere = sorted(set.intersection(*self._context.all_gather_object(set(states))))
        chosen = [states[key] for key in everywhere]
        tensors.unflatten(tensors.all_reduce_sum(tensors.flatten(chosen).mul_(share), self._context), chosen)
