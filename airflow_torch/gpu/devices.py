"""GPUs as plain data, so that a node can report them to the task."""

from dataclasses import dataclass, field

HEALTHY = "ok"


@dataclass(frozen=True)
class Gpu:
    """A GPU, or one MIG instance of a GPU. Memory is in bytes.

    :param host: the name of its host
    :param index: as in nvidia-smi; for a MIG instance, that of its GPU
    :param uuid: empty for a GPU that no longer answers
    :param name: its model
    :param total_memory: all that it has
    :param free_memory: what no process has taken
    :param health: "ok", or what is wrong
    :param holders: the task that leases it, and the processes that compute on it
    :param taken: it is leased, or is in exclusive mode and has a process
    :param utilization: the percentage of the last moment in which it computed, if the driver tells
    """

    host: str
    index: int
    uuid: str = ""
    name: str = "unknown"
    total_memory: int = 0
    free_memory: int = 0
    health: str = HEALTHY
    holders: tuple[str, ...] = ()
    taken: bool = False
    utilization: int | None = field(default=None, compare=False)

    @property
    def healthy(self) -> bool:
        return self.health == HEALTHY

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def label(self) -> str:
        return f"{self.uuid} of GPU {self.index}" if self.is_mig else f"GPU {self.index}"


@dataclass(frozen=True)
class Inventory:
    """The GPUs that a process on `host` may use.

    :param remark: why there are none, or fewer than the host has
    :param numbered: CUDA_VISIBLE_DEVICES chose them by index, and CUDA is sure to count as NVML does
    """

    host: str
    gpus: tuple[Gpu, ...] = ()
    remark: str = ""
    numbered: bool = False

    def device(self, gpu: Gpu) -> str:
        """What to call it in CUDA_VISIBLE_DEVICES."""
        return str(gpu.index) if self.numbered else gpu.uuid


def format_size(size: int) -> str:
    return f"{round(size / 2**30, 1):g} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
