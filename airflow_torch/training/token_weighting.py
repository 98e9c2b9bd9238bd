"""`run.backward(loss, tokens=...)`: a step's gradient is the mean over the tokens of all ranks and batches.

Their number is not known when a backward pass begins, and to ask for it would stall the step. So the pass
is on the sum of the losses, the counts are added up beside it, and `run.step` divides the gradients.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_int
from airflow_torch.training.distributed import DistributedContext

# Keeps the sum's gradients near the size of a mean's, for float16. A power of two, so nothing is rounded.
_TOKENS_PER_UNIT = 1024


class TokenWeighting:
    def __init__(self, context: DistributedContext, *, across_ranks: bool) -> None:
        self._context = context
        self._ranks = context.world_size if across_ranks else 1
        self._counts: list[tuple[torch.Tensor, dist.Work | None]] = []  # of the step under way
        self._guard: RemovableHandle | None = None

    @property
    def is_in_step(self) -> bool:
        return bool(self._counts)

    def weigh(self, loss: torch.Tensor, tokens: Any) -> torch.Tensor:
        """The loss to back-propagate, from the mean over this many tokens."""
        count = self._on_device(tokens)
        total = count.clone()
        # In the model's group, so that on a GPU the stream waits for the result, and the host does not.
        self._counts.append((total, dist.all_reduce(total, async_op=True) if self._ranks > 1 else None))
        self._guard = self._guard or register_optimizer_step_pre_hook(self._check_step)
        # The mean over no tokens is NaN.
        return (
            torch.where(count > 0, loss.float() if loss.itemsize < 4 else loss, 0) * count / _TOKENS_PER_UNIT
        )

    def divide_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """The counts set out before the gradients did, so they have arrived."""
        counts, self._counts = self._counts, []
        for _, work in counts:
            if work is not None:
                work.wait()
        total = torch.stack([count for count, _ in counts]).sum().clamp(min=1)
        # The strategies take the mean over the ranks.
        factor = self._ranks * _TOKENS_PER_UNIT / total.double()
        for parameter in dict.fromkeys(parameters):
            if (gradient := parameter.grad) is not None:
                gradient.mul_(factor.to(gradient.device))

    def close(self) -> None:
        if self._guard:
            self._guard.remove()

    def _on_device(self, tokens: Any) -> torch.Tensor:
        device = self._context.device
        if isinstance(tokens, torch.Tensor):
            if tokens.numel() != 1:
                raise ConfigurationError(
                    f"tokens must be one number, and has the shape {tuple(tokens.shape)}. Pass its sum()."
                )
            if tokens.device.type != "cpu":
                return tokens.detach().reshape(()).to(device, torch.int64)
            tokens = tokens.item()
        # A copy from the host would wait for the device.
        return torch.full((), as_int("tokens", tokens, minimum=0), dtype=torch.int64, device=device)

    def _check_step(self, *_: Any) -> None:
        if self._counts:
            raise ConfigurationError(
                "After run.backward(loss, tokens=...), run.step divides the gradients by the step's tokens. "
                "Call run.step(optimizer) in place of optimizer.step()."
            )
