"""Ends child processes with this one, however it ends."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def guarded_process_group(delay: int = 0) -> Iterator[int]:
    """A process group that is killed after the block, or `delay` seconds after this process dies.

    A shell waits for our end of its input to close. A thread in the child would not run while native code
    holds the interpreter's lock.
    """
    command = ["/bin/sh", "-c", f"read line; sleep {delay}; kill -s KILL 0"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    ) as guard:
        try:
            yield guard.pid
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(guard.pid, signal.SIGKILL)
