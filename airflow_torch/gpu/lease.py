"""Gives concurrent tasks on one host distinct GPUs.

Leases and Spark's allocation do not know of each other. A process with no lease blocks a GPU only if it
leaves less than `min_gpu_memory`, or the GPU is in exclusive mode.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from airflow_torch.errors import ConfigurationError, SignalError
from airflow_torch.gpu import locks
from airflow_torch.gpu.devices import GpuRequest
from airflow_torch.gpu.inventory import take_inventory

_LOOK_SECONDS = 1.0
_REPORT_SECONDS = 60.0


@dataclass(frozen=True)
class Lease:
    """
    :param devices: the entries of CUDA_VISIBLE_DEVICES
    :param descriptors: a process that inherits them holds the lease too
    :param environment: for the ranks: CUDA_VISIBLE_DEVICES, and what `locks.join_lease` reads
    """

    devices: list[str]
    descriptors: list[int]
    environment: dict[str, str]


@contextmanager
def lease_gpus(
    count: int,
    min_memory: int | None,
    *,
    holder: str,
    should_stop: Callable[[], bool],
    on_wait: Callable[[str], None],
) -> Iterator[Lease]:
    """Wait for `count` GPUs and hold them, all or none. A request that can never be met fails at once.

    For the lease to last as long as the ranks do, even if this process and torchrun are killed:
    add `lease.environment` to the ranks' own, start torchrun with `pass_fds=lease.descriptors`, and call
    `locks.join_lease()` first thing in each rank. End an earlier try's ranks first: they hold theirs.

    :param holder: what others are told, such as "churn.train"
    :param on_wait: told who holds the GPUs, at once and then every minute
    """
    lease = _wait(GpuRequest(count, min_memory), holder, should_stop, on_wait)
    try:
        yield lease
    finally:
        for descriptor in lease.descriptors:
            os.close(descriptor)  # unlocking would end it for those who inherited it too


def _wait(
    demand: GpuRequest, holder: str, should_stop: Callable[[], bool], on_wait: Callable[[str], None]
) -> Lease:
    next_look = next_report = time.monotonic()
    while not should_stop():
        if time.monotonic() < next_look:
            time.sleep(0.05)
            continue
        inventory = take_inventory()
        if not demand.is_possible(inventory):
            lower = "Lower gpus_per_node" + " or min_gpu_memory" * bool(demand.min_memory)
            cure = lower if inventory.gpus else "Set gpus_per_node to 0 to use the CPU"
            raise ConfigurationError(
                f"Task {holder!r} needs {demand}; {demand.describe_shortfall(inventory)} "
                f"{cure}, or run the task on another host."
            )
        if chosen := demand.choose(inventory):
            uuids = [gpu.uuid for gpu in chosen]
            if descriptors := locks.lock_gpus(uuids, holder):
                devices = [inventory.device(gpu) for gpu in chosen]
                environment = {
                    "CUDA_VISIBLE_DEVICES": ",".join(devices),
                    locks.LEASE_VARIABLE: json.dumps([str(locks.lock_path(uuid)) for uuid in uuids]),
                }
                return Lease(devices, descriptors, environment)
            continue  # another task was quicker
        if time.monotonic() >= next_report:
            on_wait(f"Waiting for {demand}; {demand.describe_shortfall(inventory)}")
            next_report = time.monotonic() + _REPORT_SECONDS
        next_look = time.monotonic() + _LOOK_SECONDS
    raise SignalError(f"Task {holder!r} was stopped while it waited for {demand}.")
