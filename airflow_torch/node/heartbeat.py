"""Lets a new try wait for an old one on any host, through small files in the old try's folder.

nodes/<index>.json   rewritten by the node's agent while it lives
stop.json            asks the agents to stop
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from airflow_torch.node.job import JobSpec
from airflow_torch.node.processes import find_process, is_alive
from airflow_torch.storage.failures import giving_up
from airflow_torch.storage.host_locks import boot_id

if TYPE_CHECKING:
    from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_VERSION = 1
_BEAT_SECONDS = 2.0
_SILENCE_SECONDS = 15.0
_UPLOAD_SECONDS = 900.0


class Presence:
    """The agent's side. Storage trouble never stops training from here."""

    def __init__(self, job: JobSpec, index: int, stop: Callable[[str], None]) -> None:
        self._job = job
        self._index = index
        self._stop = stop
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join(timeout=10)

    def _beat(self) -> None:
        # Imported beside the start of torchrun, not before it.
        from airflow_torch.storage.access import locate

        folder = locate(self._job.try_folder, self._job.storage)
        process = {"machine": _machine(), "pid": os.getpid(), "born": psutil.Process().create_time()}
        while True:
            ended = self._ended.is_set()
            with suppress(Exception), giving_up(self._ended.is_set):
                state = {"version": _VERSION, **process, "time": time.time(), "ended": ended}
                (folder / f"nodes/{self._index}.json").write_json(state, durable=False)
                if not ended and (folder / "stop.json").exists():
                    self._stop("a newer try took over")
            if ended:
                return
            self._ended.wait(_BEAT_SECONDS)


def has_begun(try_folder: "Location") -> bool:
    return bool((try_folder / "nodes").children())


def stop_and_wait(try_folder: "Location", grace_period: float) -> None:
    """Ask a try's agents to stop, and wait until each has ended or gone silent."""
    (try_folder / "stop.json").write_json({"version": _VERSION}, durable=False)
    deadline = time.monotonic() + grace_period + _UPLOAD_SECONDS
    seen, changed_at = _running(try_folder), time.monotonic()
    if seen:
        log.info("Waiting for the ranks of the last try to save and stop.")
    # Silence is judged on our own clock, since the nodes' clocks may differ.
    while seen and time.monotonic() < min(deadline, changed_at + _SILENCE_SECONDS):
        time.sleep(0.25)
        if (now := _running(try_folder)) != seen:
            seen, changed_at = now, time.monotonic()


def _running(try_folder: "Location") -> list[dict[str, Any]]:
    states = []
    for file in (try_folder / "nodes").children():
        with suppress(OSError, ValueError):  # caught while it is replaced
            if file.name.endswith(".json"):
                states.append(file.read_json())
    return [state for state in states if not state["ended"] and not _is_known_dead(state)]


def _is_known_dead(state: dict[str, Any]) -> bool:
    if state["machine"] != _machine():
        return False
    process = find_process(state["pid"])
    return process is None or not is_alive(process) or abs(process.create_time() - state["born"]) > 2


def _machine() -> str:
    """The same for processes that can see each other."""
    return f"{boot_id()} {Path('/proc/self/ns/pid').readlink()}"
