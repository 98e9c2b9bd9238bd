"""Starts an agent as a child of this process, and speaks to it."""

import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import airflow_torch
from airflow_torch.errors import NodeLostError, serialize_error
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.processes import kill_leftovers, process_tag_variable
from airflow_torch.storage.scratch import remove_abandoned_scratch

# The package may be here only on this process's path, as on a Spark executor.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import airflow_torch; del sys.path[0]; "
    "from airflow_torch.node.agent import main; main()"
)


class AgentProcess:
    """The local launcher's `JobHandle`. Each of Spark's barrier tasks has one too."""

    def __init__(self, job: JobSpec, node: NodeSpec) -> None:
        self._job = job
        self._index = node.index
        self._unread = b""
        self._stray: list[str] = []
        self._ended = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(Path(airflow_torch.__file__).parents[1])],
            env={**os.environ, **process_tag_variable(job.process_tag, job.settings.attempt)},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Airflow waits for whoever holds the task's own stderr.
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.send(json.dumps({"job": asdict(job), "node": asdict(node)}))

    def send(self, command: str) -> None:
        """Safe in a signal handler, and after the agent has gone."""
        assert self._process.stdin
        rest = command.encode() + b"\n"
        with suppress(OSError, ValueError):
            while rest:
                rest = rest[os.write(self._process.stdin.fileno(), rest) :]

    def poll(self, timeout: float) -> list[dict[str, Any]]:
        """New events. The last is always "ended"."""
        assert self._process.stdout
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        if self._ended or not waiting.poll(timeout * 1000):
            return []
        if chunk := os.read(self._process.stdout.fileno(), 1 << 20):
            *lines, self._unread = (self._unread + chunk).split(b"\n")
            events = [event for event in map(self._parse, lines) if event]
        else:
            events = [self._report_loss()]
        self._ended = any(event["type"] == "ended" for event in events)
        return [{**event, "node": self._index} for event in events]

    def close(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            pipe.close()
        if self._ended:
            self._process.wait()

    def _parse(self, line: bytes) -> dict[str, Any] | None:
        with suppress(ValueError):
            if line.startswith(b'{"type"'):
                return json.loads(line)
        self._stray = [*self._stray[-30:], line.decode(errors="replace")]
        return None

    def _report_loss(self) -> dict[str, Any]:
        code = self._process.wait()
        kill_leftovers(self._job.process_tag, self._job.settings.attempt + 1, self._job.grace_period)
        remove_abandoned_scratch()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        message = "\n".join([f"The agent of node {self._index} {how}; its ranks were ended.", *self._stray])
        return {"type": "ended", "error": serialize_error(NodeLostError(message))}
