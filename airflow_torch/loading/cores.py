"""How many threads a loader may keep busy. More than there are cores only slow each other down."""

import os

from airflow_torch.host.cgroups import machine_limits


def rank_cores() -> int:
    return max(1, machine_limits()[0] // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def reader_threads() -> int:
    """With none, the thread that fills windows reads the blocks too."""
    return 2 if rank_cores() > 2 else 0


def gather_threads() -> int:
    return 2 if rank_cores() > 2 else 1
