"""What goes around the user's model, and the way back to it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from airflow_torch.rank.torch_internals import COMPILED_CHILD


class Wrapped(nn.Module):
    """Holds the user's model as `module`, as DDP does, so that a script suits every strategy."""

    def __init__(self, module: nn.Module, no_sync: Callable[[], Any] = nullcontext) -> None:
        super().__init__()
        self.module = module
        self.no_sync = no_sync

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own module, inside what `run.wrap` and `torch.compile` put around it."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | Wrapped):
            model = model.module
        elif (inner := dict(model.named_children()).get(COMPILED_CHILD)) is not None:
            model = inner
        else:
            return model


def uncompiled_name(name: str) -> str:
    """A key of a `state_dict`, as it would be if `torch.compile` had wrapped no part of the model."""
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)
