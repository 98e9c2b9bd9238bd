"""This rank among the others: its device, its process groups, and the collectives that the library needs."""

import itertools
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from airflow_torch.errors import ConfigurationError
from airflow_torch.training.console import info
from airflow_torch.training.phase_timer import PhaseTimer

T = TypeVar("T")

# A collective that times out blames a healthy rank, so under the operator only hang_timeout does.
_NO_TIMEOUT = timedelta(days=7)
_group_numbers = itertools.count()


class DistributedContext:
    def __init__(self, use_gpus: bool | None, *, supervised: bool, creates_group: bool = True) -> None:
        """With `creates_group=False` a framework makes it. Where there is none, the rank is alone."""
        self.device = _select_device(use_gpus)
        self.timer = PhaseTimer()
        self.timer.use_device(self.device)
        timeout = _NO_TIMEOUT if supervised else None
        self._owns_group = creates_group and not dist.is_initialized()
        if self._owns_group:
            _init_process_group(self.device, timeout)
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        # Our own messages stay on the CPU, and out of the order of the model's.
        self._control = dist.new_group(backend="gloo", timeout=timeout) if self.world_size > 1 else None

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()
        elif self._control:
            dist.destroy_process_group(self._control)

    def enter_thread(self) -> None:
        """For a thread that may touch CUDA, which would otherwise take memory on the node's first GPU."""
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)

    def info_once(self, message: str) -> None:
        """For what every rank would say."""
        if self.rank == 0:
            info(message)

    def all_reduce_max(self, values: list[float]) -> list[float]:
        return self.start_all_reduce_max(values)()

    def start_all_reduce_max(self, values: list[float]) -> Callable[[], list[float]]:
        """Returns at once, with a function that waits for the result."""
        if self.world_size == 1:
            return lambda: values
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._control, async_op=True)

        def result() -> list[float]:
            with self.timer.phase("exchange"):
                work.wait()
            return tensor.tolist()

        return result

    def all_gather_floats(self, values: list[float]) -> list[list[float]]:
        """As `all_gather_object`, in one hop and with no pickle."""
        if self.world_size == 1:
            return [values]
        mine = torch.tensor([values] * self.world_size, dtype=torch.float64, device="cpu")
        with self.timer.phase("exchange"):
            dist.all_to_all_single(theirs := torch.empty_like(mine), mine, group=self._control)
        return theirs.tolist()

    def all_gather_object(self, value: T) -> list[T]:
        """Each rank's value, in the order of the ranks."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with self.timer.phase("exchange"):
                dist.all_gather_object(values, value, group=self._control)
        return values

    def share_out(self, value: T, decide: Callable[[list[T]], list[T]]) -> T:
        """Rank 0 alone sees every rank's value, and `decide`s what each gets back."""
        if self.world_size == 1:
            return decide([value])[0]
        values: Any = None if self.rank else [value] * self.world_size
        with self.timer.phase("exchange"):
            dist.gather_object(value, values, dst=0, group=self._control)
            dist.scatter_object_list(mine := [value], values and decide(values), src=0, group=self._control)
        return mine[0]

    def from_rank_zero(self, compute: Callable[[], T]) -> T:
        """Only rank 0 calls `compute`, and every rank gets its result."""
        return cast(T, self.all_gather_object(compute() if self.rank == 0 else None)[0])

    def barrier(self) -> None:
        self.all_gather_object(None)

    def all_gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """All ranks' tensors, joined along the first dimension, where their lengths may differ."""
        tensor = torch.atleast_1d(tensor.detach())
        forms = self.all_gather_object((tuple(tensor.shape), tensor.dtype))
        kinds = {(shape[1:], dtype) for shape, dtype in forms if shape[0]}
        if len(kinds) > 1:
            raise ConfigurationError(
                "gather needs one dtype, and one shape past the first dimension, but the ranks have "
                f"{forms}. Pad or flatten the tensors first."
            )
        if self.world_size == 1 or not kinds:
            return tensor
        [(inner, dtype)] = kinds
        # The collectives refuse unequal sizes, and gloo refuses some dtypes.
        padded = torch.zeros((max(shape[0] for shape, _ in forms), *inner), dtype=dtype, device=self.device)
        if len(tensor):
            padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in forms]
        with self.timer.phase("exchange"):
            dist.all_gather([part.view(torch.uint8) for part in parts], padded.view(torch.uint8))
        joined = torch.cat([part[: shape[0]] for part, (shape, _) in zip(parts, forms, strict=True)])
        return joined.to(tensor.device)


def _select_device(use_gpus: bool | None) -> torch.device:
    if use_gpus is False or (use_gpus is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise ConfigurationError(
            f"Local rank {index} needs a GPU, and torch {torch.__version__} sees "
            f"{torch.cuda.device_count()}. Install a CUDA build of torch that suits the driver, or run "
            "fewer ranks on each node."
        )
    torch.accelerator.set_device_index(index)
    return torch.device("cuda", index)


@cache
def _rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Kept: where rank 0 serves the store, it must not close it as another rank joins the next group."""
    return next(dist.rendezvous("env://", timeout=timeout))


def _init_process_group(device: torch.device, timeout: timedelta | None) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        store, rank, size = _rendezvous(timeout or default_pg_timeout)
        # Under the same keys, a later group would read the addresses of the one before, and hang.
        prefixed = dist.PrefixStore(f"airflow-torch-{next(_group_numbers)}", store)
        dist.init_process_group(backend, store=prefixed, rank=rank, world_size=size, timeout=timeout)
    else:
        # Plain `python train.py`. gloo would look up the host's name, which may not resolve.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
