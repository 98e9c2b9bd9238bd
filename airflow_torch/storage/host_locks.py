"""File locks among the processes of one host, and the id that tells whether two processes share a host.

Standard library only: ranks load this too, perhaps under an older Python without our dependencies.
"""

import fcntl
from pathlib import Path


def boot_id() -> str:
    """The same for all processes under one running kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def try_lock_exclusive(descriptor: int) -> bool:
    """Lock an open file, unless somebody else has."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
