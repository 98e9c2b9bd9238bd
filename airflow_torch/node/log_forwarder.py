"""The agent's voice: events as JSON lines, and the output of torchrun and the ranks among them."""

import json
import os
import selectors
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from airflow_torch.masking import rebuilt, with_masked_keys
from airflow_torch.node.lines import LineSplitter

_BACKLOG = 64
# Advice on a setting that we chose for the user.
_NOISE = "find_unused_parameters=True was specified in DDP constructor"


class EventWriter:
    """`send` never waits, so a parent that does not read cannot keep the agent from stopping the ranks."""

    def __init__(self, descriptor: int, secrets: list[str]) -> None:
        self._descriptor = descriptor
        self._secrets = secrets
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def send(self, kind: str, **fields: Any) -> None:
        masked = rebuilt(fields, self._masked, reshape=self._masked_keys) if self._secrets else fields
        self._queue.put(json.dumps({"type": kind, **masked}).encode() + b"\n")

    @property
    def is_behind(self) -> bool:
        return self._queue.qsize() > _BACKLOG

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(timeout=60)

    def _masked_keys(self, mapping: dict[str, Any], name: str) -> dict[str, Any]:
        """Outside a function's value the keys are ours, and must stay even if a secret spells one."""
        return with_masked_keys(mapping, self._masked) if name.startswith(".result.value") else mapping

    def _masked(self, value: Any, _: str = "") -> Any:
        """Events may pass through the workspace, before Airflow's own masking sees them."""
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, "***")
        return value

    def _write_all(self) -> None:
        while (line := self._queue.get()) is not None:
            # With the parent gone, the ranks still need their output taken while they save.
            with suppress(OSError):
                while line:
                    line = line[os.write(self._descriptor, line) :]


class LogForwarder:
    """Reads torchrun's pipe and each rank's FIFO. While the task's log is behind, their writers wait."""

    def __init__(self, folder: Path, events: EventWriter) -> None:
        self._folder = folder
        self._events = events
        self._selector = selectors.DefaultSelector()
        self._connected: set[Path] = set()
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._forward, daemon=True)

    def start(self, torchrun_output: int, on_torchrun_lines: Callable[[list[str]], None]) -> None:
        self._add(torchrun_output, on_torchrun_lines)
        self._thread.start()

    def finish(self) -> None:
        """Pass on what is left. Call it once the writers are gone."""
        self._finishing.set()
        self._thread.join(timeout=10)

    def _add(self, descriptor: int, deliver: Callable[[list[str]], None]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, (LineSplitter(), deliver))

    def _forward(self) -> None:
        while self._selector.get_map() or not self._finishing.is_set():
            self._connect_new_ranks()
            if self._events.is_behind and not self._finishing.is_set():
                time.sleep(0.01)
                continue
            for key, _ in self._selector.select(timeout=0.02):
                self._read(key)

    def _read(self, key: selectors.SelectorKey) -> None:
        splitter, deliver = key.data
        chunk = os.read(key.fd, 1 << 16)
        if lines := splitter.feed(chunk, time.monotonic()) if chunk else splitter.finish():
            deliver(lines)
        if not chunk:
            self._selector.unregister(key.fd)
            os.close(key.fd)

    def _connect_new_ranks(self) -> None:
        for fifo in set(self._folder.glob("*.out")) - self._connected:
            rank = json.loads(fifo.with_suffix(".json").read_text())["rank"]
            self._add(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), self._sender(rank))
            self._connected.add(fifo)

    def _sender(self, rank: int) -> Callable[[list[str]], None]:
        return lambda lines: self._events.send(
            "output", rank=rank, lines=[line for line in lines if _NOISE not in line]
        )
