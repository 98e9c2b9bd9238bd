"""What an agent and its task say to each other.

The task sends commands: "stop", and "stacks" to ask for that event. The agent sends events as JSON lines,
each with a "type":

started      host
note         text: a line of the agent's own for the log
output       rank, lines
rank_status  ranks: each one's progress, by which a hang is detected
stacks       ranks: each one's Python stack
report       for the tab. ranks: each one's stats and use of resources; updates: what they have sent
restart      failures: why torchrun has restarted the ranks
finishing    the ranks have ended, and the agent may be uploading
ended        the last: exit_code, stopped, failures, torchrun (its last lines) and result; or only an error
"""

import json
import os
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from airflow_torch.masking import mask_data, text_masker

_BACKLOG = 64


class EventWriter:
    """`send` never waits, so a parent that does not read cannot keep the agent from stopping the ranks."""

    def __init__(self, descriptor: int, secrets: list[str]) -> None:
        self._descriptor = descriptor
        self._mask = text_masker(secrets) if secrets else None
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def send(self, kind: str, **fields: Any) -> None:
        # Events may pass through the workspace, before Airflow's own masking sees them.
        # Outside a function's value the keys are ours, and must stay even if a secret spells one.
        masked = mask_data(fields, self._mask, keys_under=".result.value") if self._mask else fields
        self._queue.put(json.dumps({"type": kind, **masked}).encode() + b"\n")

    @property
    def is_behind(self) -> bool:
        return self._queue.qsize() > _BACKLOG

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(timeout=60)

    def _write_all(self) -> None:
        while (line := self._queue.get()) is not None:
            # With the parent gone, the ranks still need their output taken while they save.
            with suppress(OSError):
                while line:
                    line = line[os.write(self._descriptor, line) :]
