"""An agent's heartbeat in its try's folder, by which a new try stops an old one on any host."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from airflow_torch.node.job import JobSpec
from airflow_torch.node.processes import find_process, is_alive
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.host_locks import boot_id
from airflow_torch.storage.location import Location
from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.layout import HEARTBEATS, STOP_NAME, heartbeat_name

log = logging.getLogger(__name__)

_VERSION = 1
_BEAT_SECONDS = 2.0
_SILENCE_SECONDS = 15.0
_UPLOAD_SECONDS = 900.0


@contextmanager
def agent_heartbeat(job: JobSpec, node: int, stop: Callable[[str], None]) -> Iterator[None]:
    """Calls `stop` if a newer try asks for it. Storage trouble never stops training from here."""
    folder = locate(job.try_folder, job.storage)
    process = {"machine": _machine(), "pid": os.getpid(), "born": psutil.Process().create_time()}

    def write(*, ended: bool) -> None:
        state = {"version": _VERSION, **process, "time": time.time(), "ended": ended}
        (folder / HEARTBEATS / heartbeat_name(node)).write_json(state, durable=False)

    def beat() -> None:
        write(ended=False)
        if (folder / STOP_NAME).exists():
            stop("a newer try took over")

    heartbeat = Heartbeat(beat, _BEAT_SECONDS, last_beat=lambda: write(ended=True))
    heartbeat.beat_now()
    try:
        yield
    finally:
        heartbeat.stop(timeout=10)


def stop_and_wait(try_folder: Location, grace_period: float) -> None:
    """Ask a try's agents to stop, and wait until each has ended or gone silent."""
    (try_folder / STOP_NAME).write_json({"version": _VERSION}, durable=False)
    deadline = time.monotonic() + grace_period + _UPLOAD_SECONDS
    seen, changed_at = _running_agents(try_folder), time.monotonic()
    if seen:
        log.info("Waiting for the ranks of the last try to save and stop.")
    # Silence is timed on our own clock, since the nodes' clocks may differ.
    while seen and time.monotonic() < min(deadline, changed_at + _SILENCE_SECONDS):
        time.sleep(0.25)
        if (now := _running_agents(try_folder)) != seen:
            seen, changed_at = now, time.monotonic()


def _running_agents(try_folder: Location) -> list[dict[str, Any]]:
    states = []
    for file in (try_folder / HEARTBEATS).children():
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
