"""Starts a module of ours in a fresh interpreter, as a worker of this process."""

import os
import subprocess
import sys
from collections.abc import Mapping


def start_worker(
    module: str, channel: int, group: int, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """It imports what this process can. Its one argument is the descriptor `channel`, which it inherits."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(channel)],
        stdin=subprocess.DEVNULL,
        pass_fds=[channel],
        # Its output must not wait in a buffer, as it ends by a kill.
        env={**environment, "PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        process_group=group,
    )
