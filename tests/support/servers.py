"""Real servers as children of the test, on loopback."""

import os
import random
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import cycle

import psutil

# In turn, since a port is not taken until its server has started.
_PLACES = cycle(random.SystemRandom().sample(range(1000), 1000))


def free_port():
    """From below the kernel's own range, so that no bind to port 0 takes it while its server starts."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 8
    while True:
        port = 20_000 + 8 * next(_PLACES) + worker
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def eventually(condition, what, seconds=180, pause=0.2):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(pause)
    return value


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextmanager
def server(command, log, *, port=None, host="127.0.0.1", **popen):
    """Runs for the length of the block. Its descendants end with it."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, **popen
        )
    try:
        if port:
            eventually(lambda: process.poll() is not None or listens(port, host), log.read_text)
            assert process.poll() is None, log.read_text()
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [
                psutil.Process(process.pid),
                *psutil.Process(process.pid).children(recursive=True),
            ]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
        process.wait()
