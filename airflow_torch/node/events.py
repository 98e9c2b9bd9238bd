"""What an agent tells whoever watches its job. It is appended to and never consumed: a watcher has an offset.

A store cannot append to a file. So each node keeps rewriting its head, which holds its state and its latest
events, and moves those to a numbered segment once they have grown.

The state:
host, job_id, began
ready        when the node was set up, and had its GPUs
beat         changes every few seconds until the agent ends
restart      how often the back end has started the job again
restarts     that, and how often torchrun has restarted the ranks
used         the seconds that the node ran before the job's latest start
ranks        for the tab: each one's stats and use of resources
reported     when those last changed
saved_at     when a script without the training library last wrote in its checkpoint folder
outcome      None until the agent ends; see `outcome`

The events, by "type":
note         text: a line of the agent's own for the log
output       rank, lines
updates      updates: what the ranks have sent for the tab
restart      number, time, ranks, failures: why torchrun has restarted the ranks
job_restart  number, time, ranks, cause, weight: why the back end has started the job again

A restart replaces the state's ranks, so its event keeps the last ones for a watcher that was away.
"""

import json
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from airflow_torch.masking import mask_data, text_masker
from airflow_torch.node.outcome import BEAT_SECONDS
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import stop_retrying_when
from airflow_torch.workspace.heartbeat import Heartbeat
from airflow_torch.workspace.layout import event_head_name, event_segment_name

FORMAT_VERSION = 1
_SEGMENT_BYTES = 32 << 10
# Ranks that print faster wait, as they would for a slow terminal.
_BYTES_PER_SECOND = 1 << 20
_SEGMENTS_PER_READ = 8

Offset = tuple[int, int]  # a segment's number, and a count of its events


def read_head(folder: Location, node: int) -> dict[str, Any] | None:
    file = folder / event_head_name(node)
    try:
        return check_format_version(file.read_json(), FORMAT_VERSION, file.uri)
    except FileNotFoundError:
        return None


class EventWriter:
    """Goes on from what the node has written before. It never waits for the store, but in `close`.

    :param pause: the seconds between two writes
    """

    def __init__(self, folder: Location, node: int, secrets: list[str], pause: float) -> None:
        self._folder = folder
        self._node = node
        self._mask = text_masker(secrets) if secrets else None
        self._most_unwritten = pause * _BYTES_PER_SECOND
        self.state = read_head(folder, node) or {"version": FORMAT_VERSION, "segment": 0, "events": []}
        self._segment: int = self.state.pop("segment")
        self._events = [json.dumps(event) for event in self.state.pop("events")]
        self._written = ""
        self._is_refused = False
        self._unwritten_bytes = 0
        self._count_lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._heartbeat = Heartbeat(self._try_to_write, pause)

    def send(self, kind: str, **fields: Any) -> None:
        if kind == "output" and self._is_refused and self._unwritten_bytes > self._most_unwritten:
            return
        event = json.dumps({"type": kind, **self._masked(fields)})
        with self._count_lock:
            self._events.append(event)
            self._unwritten_bytes += len(event)

    def update(self, **state: Any) -> None:
        masked = self._masked(state)
        with self._count_lock:
            self.state = self.state | masked

    def write_soon(self) -> None:
        self._heartbeat.beat_now()

    @property
    def is_behind(self) -> bool:
        return self._unwritten_bytes > self._most_unwritten and not self._is_refused

    def close(self, outcome: dict[str, Any]) -> None:
        self._heartbeat.stop(timeout=0)
        self.update(outcome={**outcome, "time": time.time()})
        self._write()

    def _masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        # Events lie in the workspace, where Airflow's own masking does not reach.
        # Outside a function's value the keys are ours, and must stay even if a secret spells one.
        return mask_data(fields, self._mask, keys_under=".outcome.result.value") if self._mask else fields

    def _try_to_write(self) -> None:
        """For a store that is away, the ranks wait. A full disk may stay full, so it loses their output."""
        try:
            self._write()
            self._is_refused = False
        except OSError as error:
            self._is_refused = not isinstance(error, ConnectionError)

    def _write(self) -> None:
        with self._write_lock:
            # The state first: an outcome must never be written without the events before it.
            state, size, events = self.state, self._unwritten_bytes, self._events[:]
            if sum(map(len, events)) > _SEGMENT_BYTES:
                segment = self._folder / event_segment_name(self._node, self._segment)
                segment.write_bytes(_document({"version": FORMAT_VERSION}, events).encode(), durable=False)
                del self._events[: len(events)]
                self._segment, events = self._segment + 1, []
            head = _document({**state, "beat": time.time() // BEAT_SECONDS, "segment": self._segment}, events)
            if head != self._written:
                (self._folder / event_head_name(self._node)).write_bytes(head.encode(), durable=False)
                self._written = head
            with self._count_lock:
                self._unwritten_bytes -= size


def _document(fields: dict[str, Any], events: list[str]) -> str:
    return f'{json.dumps(fields)[:-1]}, "events": [{", ".join(events)}]}}'


class EventReader:
    """Reads the events of all nodes, from an offset for each."""

    def __init__(self, folder: Location, offsets: Sequence[Offset]) -> None:
        self._folder = folder
        self._offsets = list(offsets)
        self._threads = ThreadPoolExecutor(min(len(offsets), 16))
        self.states: dict[int, dict[str, Any]] = {}  # of the nodes that have begun
        self.is_current = False  # whether the last read got all that there was
        self.error: OSError | None = None  # of the store, in the last read

    def read(self) -> list[dict[str, Any]]:
        """New events, each with its "node" and the "offset" after it."""
        self.is_current, self.error = True, None
        return [
            event for events in self._threads.map(self._read, range(len(self._offsets))) for event in events
        ]

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _read(self, node: int) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        try:
            with stop_retrying_when(lambda: True):
                if (head := read_head(self._folder, node)) is None:
                    return events
                self.states[node], first = head, self._offsets[node][0]
                for segment in range(first, head["segment"])[:_SEGMENTS_PER_READ]:
                    events += self._take(node, (self._folder / event_segment_name(node, segment)).read_json())
                    self._offsets[node] = (segment + 1, 0)
        except OSError as error:
            self.is_current, self.error = False, error
            return events
        if self._offsets[node][0] == head["segment"]:
            return events + self._take(node, head)
        self.is_current = False
        return events

    def _take(self, node: int, document: dict[str, Any]) -> list[dict[str, Any]]:
        segment, seen = self._offsets[node]
        new = document["events"][seen:]
        self._offsets[node] = (segment, seen + len(new))
        return [{**one, "node": node, "offset": (segment, n)} for n, one in enumerate(new, seen + 1)]
