"""Lists the GPUs that this process may use."""

import os
import socket
from dataclasses import replace

from airflow_torch.errors import ConfigurationError
from airflow_torch.gpu import locks
from airflow_torch.gpu.devices import Gpu, Inventory
from airflow_torch.gpu.driver import read_gpus


def list_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves, in its order, unhealthy ones too. No driver is an error."""
    return list(_visible_gpus(socket.gethostname()).gpus)


def take_inventory() -> Inventory:
    """As `list_gpus`, but a host without a driver has no GPUs and a remark that says so."""
    host = socket.gethostname()
    try:
        return _visible_gpus(host)
    except ConfigurationError as error:
        return Inventory(host, remark=str(error))


def match_gpus(entry: str, gpus: list[Gpu]) -> list[Gpu]:
    """What an index, a UUID or the start of one stands for. A GPU in MIG mode stands for its instances."""
    if entry.isdecimal():
        return [gpu for gpu in gpus if gpu.index == int(entry)]
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    if matches := [gpu for gpu in gpus if gpu.uuid.lower().startswith(entry.lower())]:
        return matches if len(matches) == 1 else []
    return [gpu for gpu in gpus if not gpu.uuid][:1]  # a lost GPU cannot tell its UUID


def numbers_agree(gpus: list[Gpu]) -> bool:
    """CUDA counts the fastest GPU first and skips those that it cannot use. NVML counts along the bus."""
    alike = len({gpu.name for gpu in gpus}) == 1
    return alike and all(gpu.healthy and not gpu.is_mig and gpu.index == i for i, gpu in enumerate(gpus))


def _visible_gpus(host: str) -> Inventory:
    gpus = [_with_lease(gpu) for gpu in read_gpus(host)]
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return Inventory(host, tuple(gpus))
    entries = [entry.strip() for entry in mask.split(",")]
    remark = f"CUDA_VISIBLE_DEVICES is {mask!r} there"
    visible: list[Gpu] = []
    for entry in entries:
        found = match_gpus(entry, gpus)
        if not found:  # as CUDA does
            remark += f", and ends at {entry!r}, which names no single GPU" if entry else ""
            break
        visible += [gpu for gpu in found if gpu not in visible]
    numbered = all(map(str.isdecimal, entries)) and numbers_agree(gpus)
    return Inventory(host, tuple(visible), f"{remark}.", numbered)


def _with_lease(gpu: Gpu) -> Gpu:
    holder = locks.holder_of(gpu.uuid) if gpu.uuid else None
    return gpu if holder is None else replace(gpu, holders=(holder, *gpu.holders), taken=True)
