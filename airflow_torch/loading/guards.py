"""Refuses the ways of reading a loader that would lose or repeat rows without a word."""

import inspect
import sys
from traceback import walk_stack
from typing import Any

import torch.distributed as dist
from torch.utils.data import ChainDataset

from airflow_torch.errors import ConfigurationError

_ACCELERATE = "accelerate.data_loader"


def refuse_second_sharding(world_size: int) -> None:
    """Accelerate asks no dataset whether it is sharded, so only the stack shows who is reading."""
    if world_size == 1 or _ACCELERATE not in sys.modules:
        return
    callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(inspect.currentframe()))
    if _ACCELERATE in callers:
        raise ConfigurationError(
            f"This Loader is already divided among {world_size} ranks, and Accelerate would divide it again "
            "and lose rows. Give the Trainer airflow_torch.training.huggingface.AirflowCallback, or keep "
            "the loader out of accelerator.prepare."
        )


def refuse_wrapper(loader: object, worker: Any) -> None:
    """Nothing shows whether a dataset around the loader takes a worker's share. `worker` is torch's."""
    if worker.num_workers > 1 and not _reads_directly(worker.dataset, loader):
        raise ConfigurationError(
            f"This Loader is read through a {type(worker.dataset).__name__} in {worker.num_workers} workers, "
            "and cannot tell whether that divides the batches among them, so rows could be lost or repeated. "
            "Give the DataLoader the Loader itself, and do your work in collate_fn. Or make the Loader in "
            "your dataset's __iter__, with a rank= and world_size= that count each worker of each rank."
        )


def _reads_directly(dataset: Any, loader: object) -> bool:
    is_chain = type(dataset) is ChainDataset
    return dataset is loader or (is_chain and any(_reads_directly(part, loader) for part in dataset.datasets))


def refuse_late_group() -> None:
    """For a loader that found itself alone when it was made."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ConfigurationError(
            f"This Loader was made before the {dist.get_world_size()} ranks had joined, so each would read "
            "every row. Make it later, as in Lightning's train_dataloader, or pass rank= and world_size=."
        )
