"""GPUs as plain data, so that a node can report them to the task, and whether they meet a request."""

from dataclasses import dataclass, field

from airflow_torch.errors import GpusBusyError, TooFewGpusError

HEALTHY = "ok"

_MOST_HOSTS_NAMED = 10


@dataclass(frozen=True)
class Gpu:
    """A GPU, or one MIG instance of a GPU. Memory is in bytes.

    :param host: the name of its host
    :param index: as in nvidia-smi; for a MIG instance, that of its GPU
    :param uuid: empty for a GPU that no longer answers, or that a scheduler tells of
    :param name: its model
    :param total_memory: all that it has; 0 where a scheduler does not tell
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


def counted_inventory(
    host: str, count: int, holders: list[str], *, model: str, memory: int = 0, health: str = HEALTHY
) -> Inventory:
    """From a scheduler, which only counts GPUs. `holders` has a name for each that is taken."""
    held = ((index, tuple(holders[index : index + 1])) for index in range(count))
    gpus = (
        Gpu(host, index, "", model, memory, 0 if by else memory, health, by, bool(by)) for index, by in held
    )
    return Inventory(host, tuple(gpus))


def format_size(size: int) -> str:
    return f"{round(size / 2**30, 1):g} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


@dataclass(frozen=True)
class GpuRequest:
    """`count` healthy GPUs on one host, each with `min_memory` bytes free."""

    count: int
    min_memory: int | None = None

    def __str__(self) -> str:
        memory = f" with {format_size(self.min_memory)} free" if self.min_memory else ""
        return f"{self.count} GPU{'s' * (self.count != 1)}{memory}"

    def choose(self, inventory: Inventory) -> list[Gpu] | None:
        """The GPUs to take now, idle ones first, or None if too few are free."""
        free = sorted(self._free(inventory), key=lambda gpu: bool(gpu.holders))[: self.count]
        return [gpu for gpu in inventory.gpus if gpu in free] if len(free) == self.count else None

    def is_possible(self, inventory: Inventory) -> bool:
        """Whether waiting could help."""
        return sum(self._defect(gpu) is None for gpu in inventory.gpus) >= self.count

    def describe_shortfall(self, inventory: Inventory) -> str:
        """Sentences such as "gpu-3 has 2 (GPU 1 is held by churn.train)." """
        reasons = "; ".join(filter(None, map(self.why_unavailable, inventory.gpus)))
        found = f"{inventory.host} has {len(self._free(inventory)) or 'none'}"
        return f"{found}{f' ({reasons})' if reasons else ''}. {inventory.remark}".rstrip()

    def why_unavailable(self, gpu: Gpu) -> str | None:
        if defect := self._defect(gpu):
            return defect
        held = f"held by {', '.join(gpu.holders)}"
        if gpu.taken:
            return f"{gpu.label} is {held}"
        if gpu.total_memory and gpu.free_memory < (self.min_memory or 0):
            also = f" and is {held}" if gpu.holders else ""
            return f"{gpu.label} has {format_size(gpu.free_memory)} free{also}"
        return None

    def _free(self, inventory: Inventory) -> list[Gpu]:
        return [gpu for gpu in inventory.gpus if self.why_unavailable(gpu) is None]

    def _defect(self, gpu: Gpu) -> str | None:
        if not gpu.healthy:
            return f"{gpu.label} is {gpu.health}"
        if 0 < gpu.total_memory < (self.min_memory or 0):
            return f"{gpu.label} has {format_size(gpu.total_memory)} in all"
        if gpu.is_mig and self.count > 1:
            return f"{gpu.label} is a MIG instance, which NCCL cannot join to other GPUs"
        return None


def require_gpus(demand: GpuRequest, nnodes: int, inventories: list[Inventory]) -> list[Gpu]:
    """GPUs that meet the demand now on `nnodes` of these hosts."""
    choices = [demand.choose(inventory) for inventory in inventories]
    met = [choice for choice in choices if choice]
    if len(met) >= nnodes:
        return [gpu for choice in met[:nnodes] for gpu in choice]
    short = [inventory for inventory, choice in zip(inventories, choices, strict=True) if not choice]
    found = [demand.describe_shortfall(inventory) for inventory in short[:_MOST_HOSTS_NAMED]]
    if nnodes > 1 or len(inventories) > 1:
        found.insert(0, f"{len(met)} of the {len(inventories)} that answered can give that.")
    message = f"The task needs {demand}{f' on each of {nnodes} hosts' * (nnodes > 1)}; {' '.join(found)}"
    if sum(map(demand.is_possible, inventories)) >= nnodes:
        raise GpusBusyError(f"{message} Ask for less, or wait for them, as GpuSensor does.")
    raise TooFewGpusError(f"{message} Ask for less, or use other hosts.")
