"""Checks GPUs that a back end has allocated. They take no lease: it keeps its own jobs apart."""

import os
import socket

from airflow_torch.errors import ConfigurationError, OutOfMemoryError
from airflow_torch.gpu.devices import Gpu, GpuRequest, Inventory
from airflow_torch.gpu.inventory import match_gpus, numbers_agree, read_gpus


def check_allocated_gpus(addresses: list[str], min_memory: int | None) -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES for these addresses, which are nvidia-smi's indices or UUIDs.

    Memory that is in use now raises OutOfMemoryError, so that the task is tried again.
    """
    if not addresses:
        return []
    host = socket.gethostname()
    present = read_gpus(host)
    gpus = [_resolve(address, present, host) for address in addresses]
    if len(set(gpus)) < len(gpus):
        raise ConfigurationError(
            f"Spark allocated the GPUs {addresses} on {host}, which name one GPU twice. "
            "Mend the worker's discovery script."
        )
    numbered = all(map(str.isdecimal, addresses)) and numbers_agree(present)
    demand, inventory = GpuRequest(len(gpus), min_memory), Inventory(host, tuple(gpus), numbered=numbered)
    _check_mask(gpus, present, host)
    found = f"The task needs {demand}; of those allocated to it, {demand.describe_shortfall(inventory)}"
    if not demand.is_possible(inventory):
        raise ConfigurationError(f"{found} Lower min_gpu_memory, or take that GPU out of the cluster.")
    if demand.choose(inventory) is None:
        raise OutOfMemoryError(f"{found} End what holds them, or lower min_gpu_memory.")
    return [inventory.device(gpu) for gpu in gpus]


def _resolve(address: str, present: list[Gpu], host: str) -> Gpu:
    found = match_gpus(address.strip(), present)
    if len(found) != 1:
        known = ", ".join(gpu.label for gpu in present) or "none"
        raise ConfigurationError(
            f"The GPU {address!r} was allocated on {host}, and is not one of its devices ({known}). Spark's "
            "discovery script, or Slurm's gres.conf, must follow nvidia-smi's indices, or UUIDs for MIG."
        )
    return found[0]


def _check_mask(gpus: list[Gpu], present: list[Gpu], host: str) -> None:
    """Spark's own discovery script asks nvidia-smi, which ignores the worker's mask."""
    if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return
    allowed = {gpu for entry in mask.split(",") for gpu in match_gpus(entry.strip(), present)}
    if outside := [gpu for gpu in gpus if gpu not in allowed]:
        raise ConfigurationError(
            f"Spark allocated {outside[0].label} on {host}, where CUDA_VISIBLE_DEVICES is {mask!r}. "
            "Have the worker's discovery script print only the GPUs that it may use."
        )
