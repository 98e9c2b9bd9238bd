"""Parameter sharing: the optimizer's updates add up in a residual, and only large ones are sent."""

import math
from collections.abc import Iterable
from statistics import fmean

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from airflow_torch.errors import ConfigurationError, NonFiniteLossError
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies import codec, tensors
from airflow_torch.training.strategies.base import LocalStepStrategy, State, StepInfo
from airflow_torch.training.strategies.threshold import Threshold

_HEADER_BYTES = 16


class SharingStrategy(LocalStepStrategy):
    """A rank takes its own update back, and applies all messages in rank order. So all stay identical."""

    def __init__(
        self, model: nn.Module, context: DistributedContext, settings: State, options: State
    ) -> None:
        super().__init__(model, context, settings, options)
        self._takes_mean = settings["reduce"] == "mean"
        self._threshold = Threshold(settings, settings["update_threshold"])
        self._allocate_residual(tensors.trainable_parameters(model), {})
        self._before = torch.empty(0)

    def before_step(self, optimizers: Iterable[Optimizer]) -> None:
        trained = tensors.trainable_parameters(self._model)
        if trained.keys() != self._trained.keys():  # a parameter was frozen or unfrozen
            self._allocate_residual(trained, self._residuals())
        self._before = tensors.flatten(trained.values())

    def after_step(self, step: StepInfo) -> None:
        context, weights = self._context, self._before
        with context.timer.phase("exchange"):
            if len(weights):
                self._residual += tensors.flatten(self._trained.values()).sub_(weights)
                for message, threshold in self._exchange(self.steps):
                    codec.add_decoded(
                        weights, message, threshold / (context.world_size if self._takes_mean else 1)
                    )
                tensors.unflatten(weights, self._trained.values())
            self._buffers.average_changed(1, context.world_size)
        self._before = torch.empty(0)

    def capture(self) -> tuple[State, State]:
        threshold = self._threshold
        return {}, {"residuals": self._residuals(), "threshold": threshold.value, "waited": threshold.waited}

    def restore(self, shared: State, own: State) -> None:
        self._allocate_residual(tensors.trainable_parameters(self._model), own["residuals"])
        self._threshold.value, self._threshold.waited = own["threshold"], own["waited"]

    def reshard(self, shared: State, ranks: list[State]) -> str:
        """What the old ranks still owed the weights is what the new ones owe."""
        parts = len(ranks) if self._takes_mean else self._context.world_size
        residuals = {name: sum(r["residuals"][name] for r in ranks) / parts for name in ranks[0]["residuals"]}
        threshold = fmean(rank["threshold"] for rank in ranks)
        self.restore(shared, {"residuals": residuals, "threshold": threshold, "waited": ranks[0]["waited"]})
        return (
            f"Merged the residuals of {len(ranks)} ranks, spread evenly so that no update is lost. "
            f"The threshold is their mean, {threshold:.3g}."
        )

    def _exchange(self, step: int) -> list[tuple[torch.Tensor, float]]:
        """Every rank's message, with its threshold."""
        context, threshold = self._context, self._threshold.at(step)
        signs = codec.quantize(self._residual, threshold)
        count = int(signs.count_nonzero())
        message = codec.encode(signs, count)
        self._threshold.observe(step, count / len(signs))
        # A NaN never reaches the threshold, so its weight would stop learning without a word.
        is_finite = bool(self._residual.sum().isfinite())
        headers = context.all_gather_floats([len(message), threshold if is_finite else math.nan])
        sizes, thresholds = [int(size) for size, _ in headers], [value for _, value in headers]
        if broken := [rank for rank, value in enumerate(thresholds) if math.isnan(value)]:
            raise NonFiniteLossError(
                f"The update of step {step} on rank {broken[0]} is not finite: NaN or infinite. "
                "Lower the learning rate, clip the gradients, or check the inputs."
            )
        context.timer.bytes_sent += _HEADER_BYTES + len(message)
        return list(zip(_all_gather_uneven(message, sizes), thresholds, strict=True)) if any(sizes) else []

    def _allocate_residual(
        self, trained: dict[str, nn.Parameter], residuals: dict[str, torch.Tensor]
    ) -> None:
        if narrow := [name for name, parameter in trained.items() if parameter.element_size() < 4]:
            raise ConfigurationError(
                f"Sharing adds thresholds to the weights, which {trained[narrow[0]].dtype} in {narrow[0]!r} "
                "would round away. Keep the weights in float32, and use torch.autocast."
            )
        # A frozen parameter's residual waits until it is unfrozen.
        self._waiting = {name: value.clone() for name, value in residuals.items() if name not in trained}
        self._trained, self._residual = trained, tensors.flatten(trained.values()).zero_()
        for name, view in self._residuals().items():
            if name in residuals and name in trained:
                view.copy_(residuals[name])

    def _residuals(self) -> dict[str, torch.Tensor]:
        views = tensors.views(self._residual, list(self._trained.values()))
        return self._waiting | dict(zip(self._trained, views, strict=True))


def _all_gather_uneven(mine: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    """An all-gather in one hop, which unlike gloo's takes unequal sizes without padding."""
    theirs = mine.new_empty(sum(sizes))
    dist.all_to_all_single(theirs, mine.repeat(len(sizes)), sizes, [len(mine)] * len(sizes))
    return list(theirs.split(sizes))
