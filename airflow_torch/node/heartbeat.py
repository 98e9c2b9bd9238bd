"""An agent's heartbeat in its try's folder, and what it learns there: to stop, or that the job hangs."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import psutil

from airflow_torch.node.control import TIMED_OUT, Stop, Watcher
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.processes import find_process, is_alive, wait_until
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.host_locks import boot_id
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.layout import HEARTBEATS, heartbeat_name

log = logging.getLogger(__name__)

_VERSION = 1
_BEAT_SECONDS = 2.0
_STOP_CHECK_SECONDS = 1.0
_SILENCE_SECONDS = 15.0
_UPLOAD_SECONDS = 900.0
# While the store itself is away, the watcher may well be alive.
_OUTAGE_SECONDS = 300.0
_CLOCK_SKEW_SECONDS = 300.0

Phase = Literal["starting", "running", "stalled", "stopping"]


class AgentHeartbeat:
    """Calls `stop` when the workspace gives a reason. A short outage of the store is none."""

    def __init__(self, job: JobSpec, node: NodeSpec, stop: Callable[[Stop], None]) -> None:
        self._job = job
        self._node = node
        self._stop = stop
        self._folder = locate(job.try_folder, job.storage)
        self._process = {"machine": _machine(), "pid": os.getpid(), "born": psutil.Process().create_time()}
        self._phase: Phase = "starting"
        self._hang_timeout = 0.0
        self._peers: dict[int, tuple[float, float]] = {}  # each one's last beat, and when we first saw it
        self._watcher: Watcher | None = None
        self._heard_at = self._reached_at = time.monotonic()

    def __enter__(self) -> "AgentHeartbeat":
        if not self._node.is_on_worker:  # the job may have waited in a queue for long
            self._check_stop()
            self._check_watcher()
        self._beats = Heartbeat(self._beat, _BEAT_SECONDS, last_beat=lambda: self._write(ended=True))
        self._beats.beat_now()
        self._checks = [Heartbeat(self._check_stop, _STOP_CHECK_SECONDS)]
        self._checks.append(Heartbeat(self._check_watcher, _BEAT_SECONDS))
        return self

    def __exit__(self, *_: object) -> None:
        for check in self._checks:
            check.stop(timeout=0)
        self._beats.stop(timeout=10)

    def set_phase(self, phase: Phase, hang_timeout: float = 0) -> None:
        if phase != self._phase:
            self._phase, self._hang_timeout = phase, hang_timeout
            if phase == "stalled" and self._job.nnodes == 1:
                self._stop(self._hang())
            self._beats.beat_now()

    def stop_peers(self, stop: Stop) -> None:
        """Unless they have been told already."""
        with suppress(Exception), stop_retrying_when(lambda: True):
            if not self._node.is_on_worker and not self._read_stop():
                stop.write(self._folder)

    def wait_for_peers_to_stop(self, seconds: float) -> None:
        with suppress(Exception), stop_retrying_when(lambda: True):
            wait_until(lambda: set(self._peer_phases()) <= {"stopping"}, seconds)

    def _write(self, *, ended: bool) -> None:
        state = {"time": time.time(), "ended": ended, "phase": self._phase, "restart": self._node.restart}
        file = self._folder / HEARTBEATS / heartbeat_name(self._node.index)
        file.write_json({"version": _VERSION, **self._process, **state}, durable=False)

    def _beat(self) -> None:
        self._write(ended=False)
        # The job is alive while any node makes progress: the others may be waiting for it.
        if self._phase == "stalled" and set(self._peer_phases()) <= {"stalled", "stopping"}:
            self.stop_peers(self._hang())

    def _hang(self) -> Stop:
        return Stop("it hung", self._node.restart, self._hang_timeout)

    def _peer_phases(self) -> list[Phase]:
        return [self._peer_phase(index) for index in range(self._job.nnodes) if index != self._node.index]

    def _peer_phase(self, index: int) -> Phase:
        """One that has gone silent counts as stalled."""
        state = (self._folder / HEARTBEATS / heartbeat_name(index)).read_json()
        if index not in self._peers or self._peers[index][0] != state["time"]:
            self._peers[index] = (state["time"], time.monotonic())
        if time.monotonic() - self._peers[index][1] > _SILENCE_SECONDS and not state["ended"]:
            return "stalled"
        return state["phase"] if state["restart"] == self._node.restart else "starting"

    def _read_stop(self) -> Stop | None:
        stop = Stop.read(self._folder)
        return stop if stop and stop.restart in (None, self._node.restart) else None

    def _check_stop(self) -> None:
        if stop := self._read_stop():
            self._stop(stop)

    def _check_watcher(self) -> None:
        """Silence is timed on our own clock, since the watcher's may differ."""
        if (timeout := self._job.orphan_timeout) is None:
            return
        asked_at, last = time.monotonic(), self._watcher
        try:
            with stop_retrying_when(lambda: True):
                self._watcher = Watcher.read(self._folder) or last
            self._reached_at = time.monotonic()
        except Exception:
            self._heard_at = time.monotonic()
        now, watcher = time.monotonic(), self._watcher
        if watcher and last is None:
            self._heard_at = now - max(time.time() - watcher.time - _CLOCK_SKEW_SECONDS, 0)
        elif watcher != last:
            self._heard_at = now
        elif now - asked_at > _BEAT_SECONDS:  # the store held the watcher up too
            self._heard_at = min(self._heard_at + now - asked_at, now)
        if watcher and watcher.deadline and time.time() > watcher.deadline:
            self._stop(Stop(TIMED_OUT))
        elif now - self._heard_at > timeout or now - self._reached_at > max(timeout, _OUTAGE_SECONDS):
            self._stop(Stop(f"no task has watched it for {timeout:g} s"))


def stop_and_wait(try_folder: Location, grace_period: float) -> None:
    """Ask a try's agents to stop, and wait until each has ended or gone silent."""
    Stop().write(try_folder)
    deadline = time.monotonic() + grace_period + _UPLOAD_SECONDS
    seen, changed_at = _running_agents(try_folder), time.monotonic()
    if seen:
        log.info("Waiting for the ranks of the last try to save and stop.")
    # Silence is timed on our own clock, since the nodes' clocks may differ.
    while seen and time.monotonic() < min(deadline, changed_at + _SILENCE_SECONDS):
        time.sleep(0.25)
        if (now := _running_agents(try_folder)) != seen:
            seen, changed_at = now, time.monotonic()


def may_still_run(try_folder: Location) -> bool:
    """Whether one of a try's agents has neither said that it has ended, nor is known to be dead."""
    return bool(_running_agents(try_folder))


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
