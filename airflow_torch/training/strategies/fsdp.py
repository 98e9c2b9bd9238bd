"""FSDP2: each rank holds a slice of every weight, of its gradient and of its optimizer state."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.wrapping import Wrapped
from airflow_torch.rank.torch_internals import (
    default_fsdp_collectives,
    is_view,
    tree_leaves,
    tree_map_only,
)
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.phase_timer import PhaseTimer
from airflow_torch.training.strategies import tensors
from airflow_torch.training.strategies.base import State, StepInfo, Strategy
from airflow_torch.training.strategies.buffers import BufferAverager

# A smaller layer stays with its parent: gathering it alone would cost more time than it saves memory.
BLOCK_PARAMETERS = 1 << 20
_REDUCES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
_replaced = WeakIdKeyDictionary()  # the parameters that models had before they were sharded


class FsdpStrategy(Strategy):
    """A model that the script has sharded itself is taken as it is."""

    has_own_state = False
    is_sharded = True

    def __init__(
        self, model: nn.Module, context: DistributedContext, settings: State, options: State
    ) -> None:
        self._context = context
        self.shard(model, context, options)
        self._units: list[Any] = [unit for unit in model.modules() if isinstance(unit, FSDPModule)][::-1]
        self.synchronize()
        self._buffers = BufferAverager(model, context)
        self.wrapped = Wrapped(model, self.no_sync)
        self._parameter_ids = set(map(id, model.parameters()))  # now: a forward pass swaps in whole ones

    @classmethod
    def shard(cls, model: nn.Module, context: DistributedContext, options: State) -> torch.device:
        if not any(isinstance(unit, FSDPModule) for unit in model.modules()):
            cls._shard(model, context, options)
        elif not isinstance(model, FSDPModule):
            raise ConfigurationError(
                "Only parts of this model are sharded, so its other weights would differ from rank to rank. "
                "Call fully_shard on the whole model too."
            )
        is_offloaded = isinstance(options.get("offload_policy"), CPUOffloadPolicy)
        return torch.device("cpu") if is_offloaded else context.device

    @staticmethod
    def _mesh(context: DistributedContext) -> DeviceMesh:
        return init_device_mesh(context.device.type, (context.world_size,))

    @classmethod
    def _shard(cls, model: nn.Module, context: DistributedContext, options: State) -> None:
        if scalars := [name for name, parameter in model.named_parameters() if not parameter.ndim]:
            raise ConfigurationError(
                f"FSDP cannot shard {scalars[0]!r}, a parameter with no dimension. Give it the shape (1,)."
            )
        for name, table in model.named_modules():
            if (
                isinstance(table, nn.Embedding | nn.EmbeddingBag)
                and table.sparse
                and table.weight.requires_grad
            ):
                raise ConfigurationError(f"FSDP takes no sparse gradient. Make {name!r} with sparse=False.")
        _replaced.update(dict.fromkeys(model.parameters()))
        filled = (one for one in (*model.parameters(), *model.buffers()) if not one.is_meta)
        tensors.broadcast_from_rank_zero(
            nn.ParameterList(nn.Parameter(one, requires_grad=False) for one in filled), context.device
        )
        options = {"mesh": cls._mesh(context), **options}
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        units: list[Any] = [*_blocks(model, uses), model]
        for unit in units:
            unit.register_forward_hook(_without_views)
            if not _REDUCES_UNUSED:
                unit.register_forward_hook(_zero_unused_gradients)
            fully_shard(unit, **options)
            all_gather, reduce_scatter = default_fsdp_collectives()
            unit.set_custom_all_gather(_TimedCollective(all_gather, context.timer))
            unit.set_custom_reduce_scatter(_TimedCollective(reduce_scatter, context.timer))
            if _REDUCES_UNUSED:
                unit.set_reduce_scatter_unused_params(True)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._units[-1].set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self._units[-1].set_requires_gradient_sync(True)

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        groups = optimizer.param_groups
        if _replaced and any(p in _replaced for group in groups for p in group["params"]):
            raise ConfigurationError(
                "FSDP replaces the model's parameters, and this optimizer has the old ones, so it would "
                "train nothing. Make the optimizer after run.wrap."
            )
        return super().is_trained_by(optimizer)

    def before_step(self, optimizers: Iterable[Optimizer]) -> None:
        self.synchronize()

    def after_step(self, step: StepInfo) -> None:
        with self._context.timer.phase("exchange"):
            self._buffers.average(1, self._context.world_size)

    def synchronize(self) -> None:
        """A forward pass with no backward leaves whole weights behind, which a step would not update."""
        for unit in self._units:
            unit.reshard()


def _blocks(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    """The large layers in a ModuleList or Sequential, inner ones first, that share no weight with others."""
    for child in module.children():
        yield from _blocks(child, uses)
        if not isinstance(module, nn.ModuleList | nn.Sequential) or type(child).forward is nn.Module.forward:
            continue
        inside = Counter(id(parameter) for _, parameter in child.named_parameters(remove_duplicate=False))
        is_large = sum(parameter.numel() for parameter in child.parameters()) >= BLOCK_PARAMETERS
        if is_large and all(uses[key] == count for key, count in inside.items()):
            yield child


def _without_views(_: nn.Module, __: Any, output: Any) -> Any:
    """Changing a view in place, as ReLU(inplace=True) may, would drop the hook that FSDP puts on it."""
    views = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and is_view(leaf)]
    return tree_map_only(torch.Tensor, torch.clone, output) if any(v.requires_grad for v in views) else output


def _zero_unused_gradients(unit: nn.Module, _: Any, output: Any) -> None:
    """An older torch reduces only the gradients that a rank has, so ranks that differ would mix them up."""
    gathered = [p for p in unit.parameters() if p.requires_grad and not isinstance(p, DTensor)]

    def before_backward(_: torch.Tensor) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    for tensor in outputs:
        tensor.register_hook(before_backward)


class _TimedCollective:
    """One of FSDP's collectives, timed and counted."""

    def __init__(self, collective: Any, timer: PhaseTimer) -> None:
        self.allocate = collective.allocate
        self._collective = collective
        self._timer = timer

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        self._timer.bytes_sent += input_tensor.nbytes
        with self._timer.phase("exchange"):
            return self._collective(output_tensor, input_tensor, **options)
