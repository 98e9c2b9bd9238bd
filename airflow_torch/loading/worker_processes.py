"""The processes in which a loader does its work on batches.

Each is a fresh interpreter: a rank has CUDA, threads and file locks, none of which survives a fork well.
Batches travel over a socket, so there is no shared memory to run out of or to leave behind.
"""

import io
import os
import pickle
import signal
import socket
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import numpy as np
import torch

from airflow_torch.errors import SignalError, UserCodeError, format_traceback
from airflow_torch.host.process_group import guarded_process_group
from airflow_torch.host.worker_process import start_worker
from airflow_torch.packaging import pickling

# A loop that is left early keeps its workers for the next, unless they take longer than this to finish.
_FINISH_SECONDS = 2.0


class WorkerProcesses:
    """A thread that calls gets an idle process, or starts one. They last as long as this object."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, object] = {}  # with the caller of each
        self._started = ExitStack()
        self._group = self._started.enter_context(guarded_process_group())
        self.owner = os.getpid()
        weakref.finalize(self, _close_in_owner, self._started, self.owner)

    def call(self, caller: object, function: bytes, *arguments: Any) -> Any:
        """`function` is from `pickling.dumps`. What it raises is raised here."""
        with self._changed:
            if not self._idle:
                self._idle.append(worker := _Worker(self._group))
                self._started.callback(worker.close)
            self._busy[worker := self._idle.pop()] = caller
        is_usable = False
        try:
            result, error = worker.call(function, arguments)
            is_usable = True
        finally:
            with self._changed:
                if self._busy.pop(worker, None) and is_usable:
                    self._idle.append(worker)
                else:
                    worker.close()
                self._changed.notify_all()
        if error is not None:
            raise _rebuilt(*error)
        return result

    def interrupt(self, caller: object) -> None:
        """End this caller's calls."""
        with self._changed:
            self._changed.wait_for(lambda: caller not in self._busy.values(), _FINISH_SECONDS)
            for worker in [worker for worker, its in self._busy.items() if its is caller]:
                del self._busy[worker]
                worker.kill()


def _close_in_owner(started: ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        started.close()


class _Worker:
    def __init__(self, group: int) -> None:
        self._socket, theirs = socket.socketpair()
        self._function: bytes | None = None
        environment = {
            "TOKENIZERS_PARALLELISM": "false",
            **os.environ,
            "OMP_NUM_THREADS": "1",  # the workers fill the cores already
            "CUDA_VISIBLE_DEVICES": "",
            # Or the order of a set would depend on which worker had the batch.
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
        }
        with theirs:
            self._process = start_worker(__name__, theirs.fileno(), group, environment)

    def call(self, function: bytes, arguments: tuple[Any, ...]) -> Any:
        """The function goes only when it has changed: it may hold a tokenizer, or a model."""
        try:
            _send(self._socket, _packed((None if function == self._function else function, arguments)))
            self._function = function
            return _receive(self._socket)
        except (EOFError, ConnectionError):
            code = self._process.wait()
        if code >= 0:
            raise UserCodeError(f"A worker of the loader exited with {code}. The log above may tell why.")
        raise SignalError(
            f"A worker of the loader was ended by signal {-code} ({signal.strsignal(-code)}). The usual "
            "causes are too little memory, for which lower workers=, and a crash in a library that the "
            "transform calls."
        )

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._socket.close()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor goes as an array, whose bytes are sent from where they lie."""
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # numpy has no bfloat16, and nothing sparse
                return _tensor, (value.detach().contiguous().numpy(),)
        return super().reducer_override(value)


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


def _packed(value: Any) -> list[memoryview]:
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(stream := io.BytesIO(), 5, buffer_callback=buffers.append).dump(value)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


def _send(channel: socket.socket, parts: list[memoryview]) -> None:
    channel.sendall(np.array([len(parts), *map(len, parts)], np.int64).tobytes())
    for part in parts:
        channel.sendall(part)


def _receive(channel: socket.socket) -> Any:
    [count] = _read(channel, 8).view(np.int64)
    first, *buffers = (_read(channel, size) for size in _read(channel, 8 * count).view(np.int64))
    return pickle.loads(first.data, buffers=buffers)


def _read(channel: socket.socket, size: int) -> np.ndarray:
    left = (content := np.empty(size, np.uint8)).data
    while len(left):
        if not (count := channel.recv_into(left, 0, socket.MSG_WAITALL)):
            raise EOFError
        left = left[count:]
    return content


def _rebuilt(pickled: bytes, text: str) -> BaseException:
    """Of its own type where it can travel, so that the loop can catch it."""
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = UserCodeError("The loader's transform failed.")
    error.add_note(f"In a worker of the loader:\n{text}")
    return error


def _serve(channel: socket.socket) -> None:
    function, pickled = None, b""
    while True:
        changed, arguments = _receive(channel)
        if changed is not None:
            function, pickled = None, changed
        try:
            function = function or pickling.loads(pickled)
            reply = _packed((function(*arguments), None))
        except Exception as error:
            copy = b""
            with suppress(Exception):
                copy = cloudpickle.dumps(error)
            reply = _packed((None, (copy, format_traceback(error, error.__traceback__))))
        _send(channel, reply)


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the rank needs batches until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    # A child of the transform that held the socket would hide this process's death.
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
