"""One process of the local pool.

It is a fresh interpreter, not one from multiprocessing: Airflow's task process may be a daemon, has
threads that make a fork unsafe, and has a main module that must not run again.
"""

import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from airflow_torch.errors import AirflowTorchError
from airflow_torch.host.worker_process import start_worker
from airflow_torch.packaging import pickling

# A tokenizer's own threads are faster than as many processes. More would wait for the one that feeds them.
TOKENIZER_THREADS = 4


class Worker:
    def __init__(self, group: int) -> None:
        self.connection, theirs = Pipe()
        self._task: bytes | None = None
        # The workers fill the cores already.
        environment = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": str(TOKENIZER_THREADS), **os.environ}
        with theirs:
            self._process = start_worker(__name__, theirs.fileno(), group, environment)

    def send(self, task: bytes, item: Any) -> None:
        """The task goes only once: it may hold large vocabularies, or a model."""
        try:
            self.connection.send((None if task is self._task else task, item))
        except ConnectionError:
            raise self._died() from None
        self._task = task

    def receive(self) -> Any:
        try:
            result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            raise self._died() from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()

    def _died(self) -> AirflowTorchError:
        code = self._process.wait()
        how = (
            f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )
        return AirflowTorchError(
            f"A worker process {how}. The usual causes are too little memory, and a crash in a library "
            "that your code calls; the log above may tell which."
        )


def _serve(connection: Connection) -> None:
    while True:
        shipped, item = connection.recv()
        try:
            if shipped is not None:
                task = pickling.loads(shipped)
            reply: tuple[Any, Exception | None] = task(item), None
        except AirflowTorchError as error:
            reply = None, error  # pickled, which keeps a subclass too
        except Exception:
            reply = None, AirflowTorchError(f"A worker process failed:\n{traceback.format_exc()}")
        connection.send(reply)


if __name__ == "__main__":
    # A child of the transform that held the connection would hide this process's death.
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
