"""FSDP within each node, and a copy of the model on every node. Only gradients cross the network."""

import os

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from airflow_torch.errors import ConfigurationError
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.fsdp import FsdpStrategy


class HsdpStrategy(FsdpStrategy):
    @staticmethod
    def _mesh(context: DistributedContext) -> DeviceMesh:
        sizes = set(context.all_gather_object(int(os.environ.get("LOCAL_WORLD_SIZE", context.world_size))))
        if len(sizes) > 1:
            raise ConfigurationError(
                f'Strategy "hsdp" needs as many ranks on each node, not {sorted(sizes)}. Use "fsdp".'
            )
        [size] = sizes
        shape = (context.world_size // size, size)
        return init_device_mesh(context.device.type, shape, mesh_dim_names=("replicate", "shard"))
