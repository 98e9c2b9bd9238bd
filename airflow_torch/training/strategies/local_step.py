"""What averaging and sharing have in common: each rank steps alone, and the exchange comes after."""

from torch import nn

from airflow_torch.inference.wrapping import Wrapped
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies import tensors
from airflow_torch.training.strategies.base import Replica, State
from airflow_torch.training.strategies.buffers import Buffers


class Solo(Replica):
    has_own_optimizer = True
    exchanges_in_step = True

    def __init__(self, model: nn.Module, world: DistributedContext, settings: State, options: State) -> None:
        self.wrapped = Wrapped(model.to(world.device))
        tensors.take_rank_zeros(model, world.device)
        self._buffers = Buffers(model, world)
        self._model = model
        self._world = world
