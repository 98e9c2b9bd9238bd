"""Asks the NVIDIA driver, through NVML. This makes no CUDA context, so it takes no GPU memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from airflow_torch.errors import ConfigurationError
from airflow_torch.gpu.devices import HEALTHY, Gpu, format_size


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
