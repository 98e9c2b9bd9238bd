"""Reads the limits and counters of this process's container."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath


def machine_limits(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> tuple[int, int]:
    """The cores and bytes that this process may use: the machine's, or less inside a container."""
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _own_cgroups(cgroups, membership):
        memory += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
        quota = _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores.append(math.ceil(quota[0] / quota[1]))
    return min(cores), min(memory)


def count_oom_kills() -> int:
    """The kernel's count for this container, else for the host."""
    for file in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat"):
        with suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", Path(file).read_text(), re.MULTILINE):
                return int(match[1])
    return 0


def _own_cgroups(root: Path, membership: Path) -> set[Path]:
    """Those of version 1 and 2, with their parents, whose limits hold too."""
    folders = {root}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = PurePosixPath(path.lstrip("/"))
            folders.update(root / controllers / part for part in (group, *group.parents))
    return folders


def _numbers(*files: Path) -> list[int]:
    """No limit is spelt "max" or -1, and gives no number."""
    words = []
    for file in files:
        with suppress(OSError):
            words += file.read_text().split()
    return [int(word) for word in words if word.isdigit()]
