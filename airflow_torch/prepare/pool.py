"""Runs a job's tasks on this machine: in the calling process while the job is small, else in workers."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol

from airflow_torch.host.cgroups import machine_limits
from airflow_torch.host.process_group import guarded_process_group
from airflow_torch.packaging import pickling
from airflow_torch.prepare.worker import TOKENIZER_THREADS, Worker

# Starting workers takes about half a second, which a job below both limits would not win back.
SMALL_BYTES = 32 << 20
SMALL_SECONDS = 1.0
_MAX_WORKERS = 32


class Work(Protocol):
    @property
    def size(self) -> int: ...  # in stored bytes


class Task(Protocol):
    @property
    def is_tokenizing(self) -> bool: ...

    def __call__(self, chunk: Any, check_stop: Callable[[], None] = ..., /) -> Any: ...


class LocalPool:
    """Use it inside `importable(code)`, and close it.

    :param check_stop: called often; it ends the work by raising
    """

    def __init__(self, code: Path | None, check_stop: Callable[[], None]) -> None:
        self._code = code
        self.check_stop = check_stop
        self._workers: list[Worker] = []
        self._cores = usable_cores()
        self._stack = ExitStack()

    def map(self, task: Task, chunks: Sequence[Work]) -> Iterator[Any]:
        # Even for work done here, so that code which cannot travel fails on small data too.
        shipped = pickling.dumps(task, code=self._code)
        waiting = deque(chunks)
        is_small = not self._workers and sum(chunk.size for chunk in chunks) < SMALL_BYTES
        deadline = time.monotonic() + (SMALL_SECONDS if is_small else 0)
        at_once = -(-self._cores // TOKENIZER_THREADS) if task.is_tokenizing else self._cores
        while waiting and (time.monotonic() < deadline or min(len(waiting), at_once) == 1):
            yield task(waiting.popleft(), self.check_stop)
        if waiting:
            yield from self._in_workers(shipped, waiting, at_once)

    def close(self) -> None:
        self._stack.close()
        while self._workers:
            self._workers.pop().close()

    def _in_workers(self, shipped: bytes, chunks: deque[Work], at_once: int) -> Iterator[Any]:
        if not self._workers:
            self._group = self._stack.enter_context(guarded_process_group())
        while len(self._workers) < min(len(chunks), at_once):
            self._workers.append(Worker(self._group))
        idle, busy, done = self._workers[:at_once], dict[Worker, int](), {}
        count = len(chunks)
        for number in range(count):
            while number not in done:
                self.check_stop()
                while idle and chunks:
                    busy[idle[-1]] = count - len(chunks)
                    idle.pop().send(shipped, chunks.popleft())
                ready = wait([worker.connection for worker in busy], timeout=0.1)
                for worker in [worker for worker in busy if worker.connection in ready]:
                    done[busy.pop(worker)] = worker.receive()
                    idle.append(worker)
            yield done.pop(number)


def usable_cores() -> int:
    return min(machine_limits()[0], _MAX_WORKERS)
