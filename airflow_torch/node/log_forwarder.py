"""Reads the output of torchrun and the ranks, and turns it into log lines in bounded memory."""

import json
import os
import re
import selectors
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from airflow_torch.node.events import EventWriter

LONGEST_LINE = 16_384
_REDRAW_SECONDS = 5.0
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")
# Advice on a setting that we chose for the user.
_NOISE = "find_unused_parameters=True was specified in DDP constructor"


class LineSplitter:
    """A line that is redrawn with carriage returns, as a progress bar is, shows every few seconds."""

    def __init__(self) -> None:
        self._open = b""  # since the last line end of either kind
        self._drawn = b""  # the last state of a redrawn line, not yet shown
        self._next_redraw = 0.0

    def feed(self, chunk: bytes, now: float) -> list[str]:
        *ended, rest = chunk.split(b"\n")
        lines = []
        for part in ended:
            self._extend(part)
            lines.append(self._open or self._drawn)
            self._open = self._drawn = b""
        self._extend(rest)
        if self._drawn and now >= self._next_redraw:
            lines.append(self._drawn)
            self._drawn, self._next_redraw = b"", now + _REDRAW_SECONDS
        return [text for text in map(_readable, lines) if text]

    def finish(self) -> list[str]:
        return self.feed(b"\n", 0)

    def _extend(self, part: bytes) -> None:
        drawn, carriage_return, rest = (self._open + part).rpartition(b"\r")
        if carriage_return:
            self._drawn = drawn.rstrip(b"\r").rpartition(b"\r")[2][: LONGEST_LINE + 1] or self._drawn
        self._open = rest[: LONGEST_LINE + 1]


def _readable(line: bytes) -> str:
    text = _TERMINAL_CODES.sub("", line[:LONGEST_LINE].decode(errors="backslashreplace")).rstrip()
    return f"{text} [line cut]" if len(line) > LONGEST_LINE else text


class LogForwarder:
    """Reads torchrun's pipe and each rank's FIFO. While the events are behind, their writers wait."""

    def __init__(self, folder: Path, events: EventWriter, on_output: Callable[[], None]) -> None:
        self._folder = folder
        self._on_output = on_output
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
            self._add(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), partial(self._send, rank))
            self._connected.add(fifo)

    def _send(self, rank: int, lines: list[str]) -> None:
        self._on_output()
        self._events.send("output", rank=rank, lines=[line for line in lines if _NOISE not in line])
