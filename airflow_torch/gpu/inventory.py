"""Lists the GPUs that this process may use, through NVML. That makes no CUDA context, so takes no memory."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import psutil

from airflow_torch.errors import ConfigurationError
from airflow_torch.gpu import locks
from airflow_torch.gpu.devices import HEALTHY, Gpu, Inventory, format_size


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


def read_gpus(host: str) -> list[Gpu]:
    """Every GPU of this host, whatever CUDA_VISIBLE_DEVICES says. One in MIG mode gives its instances."""
    with _open_nvml(host) as nvml:
        reader = _NvmlReader(nvml, host)
        return [gpu for index in range(nvml.nvmlDeviceGetCount()) for gpu in reader.at(index)]


@contextmanager
def _open_nvml(host: str) -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        raise ConfigurationError(
            f"The Python on {host} cannot check GPUs. Run there: pip install nvidia-ml-py"
        ) from None
    try:
        pynvml.nvmlInit()
        yield pynvml
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise ConfigurationError(
                f"The NVIDIA driver on {host} differs from its library, as after an upgrade. Reboot the host."
            ) from None
        raise ConfigurationError(
            f"No working NVIDIA driver was found on {host} ({error}). "
            "Install or load it until nvidia-smi works; a container must be started with --gpus."
        ) from None
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


class _NvmlReader:
    def __init__(self, nvml: Any, host: str) -> None:
        self._nvml = nvml
        self._host = host
        self._faults = {
            nvml.NVML_ERROR_GPU_IS_LOST: "lost: it has fallen off the bus",
            nvml.NVML_ERROR_RESET_REQUIRED: "in need of a reset",
        }

    def at(self, index: int) -> list[Gpu]:
        nvml, uuid = self._nvml, ""
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            health = self._health(handle)
            if not self._optional(nvml.nvmlDeviceGetMigMode, handle, default=[0])[0]:
                return [self._describe(index, handle, health)]
            if instances := self._instances(handle):
                return [self._describe(index, instance, health) for instance in instances]
            health = "in MIG mode, with no instance"
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_NO_PERMISSION and not uuid:
                return []  # a cgroup keeps it from us, and from CUDA
            health = self._faults.get(error.value) or f"not answering ({error})"
        return [Gpu(self._host, index, uuid, health=health)]

    def _describe(self, index: int, handle: Any, health: str) -> Gpu:
        nvml = self._nvml
        total, free = self._memory(handle)
        processes = self._optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle, default=[])
        mode = self._optional(nvml.nvmlDeviceGetComputeMode, handle)
        rates = self._optional(nvml.nvmlDeviceGetUtilizationRates, handle)
        return Gpu(
            host=self._host,
            index=index,
            uuid=nvml.nvmlDeviceGetUUID(handle),
            name=self._optional(nvml.nvmlDeviceGetName, handle, default="unknown"),
            total_memory=total,
            free_memory=free,
            health="closed to compute work" if mode == nvml.NVML_COMPUTEMODE_PROHIBITED else health,
            holders=tuple(_process(process.pid, process.usedGpuMemory) for process in processes),
            taken=bool(processes) and mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
            utilization=None if rates is None else rates.gpu,
        )

    def _memory(self, handle: Any) -> tuple[int, int]:
        try:
            memory = self._nvml.nvmlDeviceGetMemoryInfo(handle)
        except self._nvml.NVMLError_NotSupported:  # it has none of its own, and uses the host's
            shared = psutil.virtual_memory()
            return shared.total, shared.available
        return memory.total, memory.free

    def _health(self, handle: Any) -> str:
        # Counts of ECC errors are left aside: a GPU that has contained one trains on correctly.
        *_, failed = self._optional(self._nvml.nvmlDeviceGetRemappedRows, handle, default=[0])
        return "faulty: it could not replace a bad row of its memory" if failed else HEALTHY

    def _instances(self, handle: Any) -> list[Any]:
        slots = range(self._nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        found = [self._optional(self._nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, i) for i in slots]
        return [instance for instance in found if instance is not None]

    def _optional(self, query: Callable[..., Any], *arguments: Any, default: Any = None) -> Any:
        """Older drivers, consumer cards and containers each leave some questions unanswered."""
        try:
            return query(*arguments)
        except self._nvml.NVMLError as error:
            if error.value in self._faults:
                raise
            return default


def _process(pid: int, memory: int | None) -> str:
    details = []
    with suppress(psutil.Error):  # never its command line, which may hold a secret
        process = psutil.Process(pid)
        details.append(f"{process.name()} of {process.username()}")
    if memory:
        details.append(format_size(memory))
    return f"process {pid} ({', '.join(details)})" if details else f"process {pid}"
