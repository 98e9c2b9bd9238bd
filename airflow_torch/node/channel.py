"""Carries events and commands between the task and agents on other hosts, through the try's folder.

The task keeps rewriting one file with its heartbeat and every command so far. Each node writes its events in
numbered batches, which the task removes once it has read them.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from typing import Any

from airflow_torch.node.agent_process import AgentProcess
from airflow_torch.node.job import JobSpec
from airflow_torch.node.processes import find_process, is_alive
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.layout import CONTROL_NAME, EVENTS_FOLDER, event_batch_name

_VERSION = 1
_BEAT_SECONDS = 2.0
_BATCH_SECONDS = 0.5
# Without a new heartbeat the task is dead. While the store itself is away, it may well be alive.
_STALE_SECONDS = 20.0
_OUTAGE_SECONDS = 300.0
_MOST_EVENTS = 200


class EventChannel:
    """The task's side."""

    def __init__(self, try_folder: Location, nodes: int, supervisor_pid: int | None) -> None:
        self._folder = try_folder / EVENTS_FOLDER
        self._next = [0] * nodes
        self._commands: list[str] = []
        self._supervisor = find_process(supervisor_pid) if supervisor_pid else None
        self._beats = count()
        self._readers = ThreadPoolExecutor(min(nodes, 16))
        self._heartbeat = Heartbeat(self._beat, _BEAT_SECONDS)
        self._heartbeat.beat_now()

    @property
    def is_stopping(self) -> bool:
        return "stop" in self._commands

    def send(self, command: str) -> None:
        """Safe in a signal handler."""
        self._commands.append(command)
        self._heartbeat.beat_now()

    def receive(self) -> list[dict[str, Any]]:
        self._check_supervisor()
        batches = self._readers.map(self._read_batch, range(len(self._next)))
        return [event for batch in batches for event in batch]

    def close(self) -> None:
        self._heartbeat.stop(timeout=10)
        self._readers.shutdown(wait=False)
        with suppress(OSError):
            self._folder.remove()

    def _read_batch(self, node: int) -> list[dict[str, Any]]:
        file = self._folder / event_batch_name(node, self._next[node])
        try:
            events = file.read_json()["events"]
        except FileNotFoundError:
            return []
        self._next[node] += 1
        file.remove()
        return events

    def _check_supervisor(self) -> None:
        if self._supervisor and not self.is_stopping and not is_alive(self._supervisor):
            self.send("stop")

    def _beat(self) -> None:
        self._check_supervisor()  # here too, since the task may be stuck on its log
        state = {"version": _VERSION, "beat": next(self._beats), "commands": list(self._commands)}
        with stop_retrying_when(lambda: True):  # a retry would hold back a newer command
            (self._folder / CONTROL_NAME).write_json(state, durable=False)


def forward_events(agent: AgentProcess, job: JobSpec, node: int) -> None:
    """A node's side. Returns once the agent has ended and its last event is posted."""
    folder, ended = locate(job.try_folder, job.storage) / EVENTS_FOLDER, threading.Event()
    threading.Thread(target=_pass_commands, args=(folder / CONTROL_NAME, agent, ended), daemon=True).start()
    try:
        with closing(agent):
            for number in count():
                events = _collect_batch(agent)
                (folder / event_batch_name(node, number)).write_json(
                    {"version": _VERSION, "events": events}, durable=False
                )
                if events[-1]["type"] == "ended":
                    return
    finally:
        ended.set()


def _collect_batch(agent: AgentProcess) -> list[dict[str, Any]]:
    events: list[dict[str, Any]] = []
    due = time.monotonic() + _BATCH_SECONDS
    while not events or (
        time.monotonic() < due and len(events) < _MOST_EVENTS and events[-1]["type"] != "ended"
    ):
        events += agent.poll(0.1)
    return events


def _pass_commands(control: Location, agent: AgentProcess, ended: threading.Event) -> None:
    passed, beat = 0, None
    heard_at = reached_at = time.monotonic()
    while not ended.wait(_BATCH_SECONDS):
        asked_at = time.monotonic()
        try:
            with stop_retrying_when(lambda: True):
                state = control.read_json()
        except FileNotFoundError:
            state = {"beat": beat, "commands": []}
        except Exception:
            state = None
        now = time.monotonic()
        if state is not None:
            for command in state["commands"][passed:]:
                agent.send(command)
            passed, reached_at = max(passed, len(state["commands"])), now
        if state is None or state["beat"] != beat or now - asked_at > _BEAT_SECONDS:
            beat, heard_at = state["beat"] if state else beat, now
        if now - heard_at > _STALE_SECONDS or now - reached_at > _OUTAGE_SECONDS:
            agent.send("stop")
