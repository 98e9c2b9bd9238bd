"""Lets the copies of a loader in a DataLoader's workers agree on where each loop begins."""

import fcntl
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context, reduction
from typing import Any

State = dict[str, Any]

# The workers of an abandoned loop may still be starting when those of later ones have.
_LOOPS_REMEMBERED = 16


class WorkerCoordinator:
    """A file with no name, shared with forked and spawned processes. Any other copy starts empty.

    A DataLoader tells its dataset nothing in the main process, so the first worker of a loop opens it here.
    """

    def __init__(self, inherited: Any = None) -> None:
        self._descriptor = _unnamed_file() if inherited is None else inherited.detach()
        weakref.finalize(self, os.close, self._descriptor)
        self._loops_begun = 0  # the loops of this copy, since persistent workers keep their seed

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return WorkerCoordinator, (reduction.DupFd(self._descriptor),) if context.get_spawning_popen() else ()

    def state_after_workers(self) -> State | None:
        """Where the next loop begins, if the latest one was the workers'."""
        if not self._has_had_workers():
            return None
        with self._locked_record() as record:
            return record["next"] if record.get("by_workers") else None

    def set_next_state(self, state: State | None) -> None:
        """Where the workers' next loop begins. With None, it is where their copies stand."""
        if not self._has_had_workers():  # the first ones get it with their copies
            return
        with self._locked_record() as record:
            record.update(next=state, by_workers=False)

    def join(self, worker: Any, own: State, following: Callable[[State], State]) -> State:
        """Where this worker's loop begins. `worker` is torch's `WorkerInfo`."""
        self._loops_begun += 1
        key = [worker.seed - worker.id, self._loops_begun]
        with self._locked_record() as record:
            loops = record.get("loops", [])
            loop = next((loop for loop in loops if loop["key"] == key), None)
            if loop is None or worker.id in loop["joined"]:  # a script may seed each epoch alike
                loop = {"key": key, "joined": [], "start": record.get("next") or own}
                loops = [loop, *loops][:_LOOPS_REMEMBERED]
                record.update(loops=loops, next=following(loop["start"]), by_workers=True)
            loop["joined"].append(worker.id)
            return loop["start"]

    def _has_had_workers(self) -> bool:
        return os.fstat(self._descriptor).st_size > 0

    @contextmanager
    def _locked_record(self) -> Iterator[dict[str, Any]]:
        descriptor = self._descriptor
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        try:
            before = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            yield (record := json.loads(before or "{}"))
            # Padded, not truncated, so that a killed worker leaves it whole.
            if (after := json.dumps(record).encode().ljust(len(before))) != before:
                os.pwrite(descriptor, after, 0)
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)


def _unnamed_file() -> int:
    """In memory where that can be, since a container may have no folder to write to."""
    with suppress(AttributeError, OSError):
        return os.memfd_create("airflow-torch-workers")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
