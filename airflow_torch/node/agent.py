"""The node agent: runs torchrun, reports on it, and outlives every process that it started.

Its parent writes the job as one line on stdin, then commands, and reads events from stdout.
When stdin closes, the ranks are asked to save, and after the grace period are killed.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_torch.errors import AirflowTorchError, NodeLostError, serialize_error
from airflow_torch.node import processes
from airflow_torch.node.events import EventWriter
from airflow_torch.node.heartbeat import agent_heartbeat
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.log_forwarder import LogForwarder
from airflow_torch.node.ranks import RankGroup, RankProcess, ResourceMonitor, signal_name
from airflow_torch.node.setup import TorchrunSpec, prepare_node
from airflow_torch.storage.scratch import scratch_folder

_POLL_SECONDS = 0.05
_STATUS_SECONDS = 0.5


class Agent:
    def __init__(self, job: JobSpec, node: NodeSpec, events: EventWriter) -> None:
        self._job = job
        self._node = node
        self._events = events
        self._supervisor = processes.find_process(node.supervisor_pid) if node.supervisor_pid else None
        self._stop_reason: str | None = None
        self._wants_stacks = False

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason

    def read_commands(self) -> None:
        """Follow the parent's commands until stdin closes."""
        while command := os.read(0, 4096):
            self._wants_stacks |= b"stacks" in command
            if b"stop" in command:
                self.stop("the task asked it to")
        self.stop("the task's process ended")

    def run(self) -> dict[str, Any]:
        job = self._job
        with agent_heartbeat(job, self._node.index, self.stop), scratch_folder() as scratch:
            processes.kill_leftovers(job.process_tag, job.settings.attempt, job.grace_period)
            with prepare_node(job, self._node, scratch, self._should_stop, self._note) as spec:
                return self._train(scratch, spec)

    def _should_stop(self) -> bool:
        if self._node.supervisor_pid and not (self._supervisor and processes.is_alive(self._supervisor)):
            self.stop("the task's supervisor ended")
        return self._stop_reason is not None

    def _note(self, text: str) -> None:
        self._events.send("note", text=text)

    def _train(self, scratch: Path, spec: TorchrunSpec) -> dict[str, Any]:
        ranks = RankGroup(scratch / "status", spec.code_root)
        forwarder = LogForwarder(scratch / "status", self._events)
        reading, writing = os.pipe()
        torchrun = subprocess.Popen(
            spec.command,
            env=spec.env,
            cwd=spec.directory,
            pass_fds=spec.descriptors,
            stdin=subprocess.DEVNULL,
            stdout=writing,
            stderr=writing,
        )
        os.close(writing)
        forwarder.start(reading, ranks.torchrun_lines.extend)
        devices = spec.env["CUDA_VISIBLE_DEVICES"].split(",") if self._job.gpus_per_node else []
        usage = ResourceMonitor(devices)
        try:
            self._watch(torchrun, ranks, usage)
            code, stopped = torchrun.returncode, self._stop_reason
            # What goes wrong once we have begun to stop the ranks is our doing, not a cause.
            early_failures = ranks.failures()
        finally:
            self._stop_ranks(torchrun, ranks)
            usage.close()
            forwarder.finish()
            self._events.send("finishing")
        ranks.refresh()
        self._report(ranks, ranks.current(), usage)
        if code is not None and code < 0:
            stopped = f"torchrun was killed by {signal_name(-code)}"
        return {
            "exit_code": code,
            "stopped": stopped,
            "failures": early_failures if stopped else ranks.failures(),
            "torchrun": list(ranks.torchrun_lines) if code else [],
            "result": ranks.result(),
        }

    def _watch(self, torchrun: subprocess.Popen[bytes], ranks: RankGroup, usage: ResourceMonitor) -> None:
        next_status = 0.0
        while torchrun.poll() is None and not self._should_stop():
            if replaced := ranks.refresh():
                self._report(ranks, replaced, usage)
                self._events.send("restart", failures=ranks.restart_causes(replaced))
            ranks.enforce_grace(self._job.grace_period)
            processes.reap_orphans(spare=torchrun.pid)
            if self._wants_stacks:
                self._wants_stacks = False
                self._events.send("stacks", ranks=ranks.stacks())
            if time.monotonic() > next_status and not self._events.is_behind:
                self._events.send("rank_status", ranks=ranks.statuses())
                self._report(ranks, ranks.current(), usage)
                next_status = time.monotonic() + _STATUS_SECONDS
            time.sleep(_POLL_SECONDS)
        ranks.refresh()

    def _report(self, ranks: RankGroup, chosen: list[RankProcess], usage: ResourceMonitor) -> None:
        with suppress(OSError, ValueError):  # training matters more than its tab
            if chosen:
                self._events.send("report", ranks=usage.read(chosen), updates=ranks.take_updates(chosen))

    def _stop_ranks(self, torchrun: subprocess.Popen[bytes], ranks: RankGroup) -> None:
        try:
            # torchrun would restart the ranks, or cut their grace short once the first has gone.
            torchrun.kill()
            torchrun.wait()
            processes.send_signals(ranks.alive(), signal.SIGTERM, signal.SIGCONT)
            if not processes.wait_until(lambda: not ranks.alive(), self._job.grace_period):
                self._note(f"Killing the ranks still running after {self._job.grace_period:g} s of grace.")
        finally:
            processes.kill_descendants()


def main() -> None:
    processes.become_subreaper()
    # Unbuffered, so that no command is swallowed with the job.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        request = json.loads(stdin.readline())
    job = JobSpec.from_dict(request["job"])
    events = EventWriter(sys.stdout.fileno(), job.secrets)
    agent = Agent(job, NodeSpec(**request["node"]), events)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: agent.stop(f"its agent was sent {signal_name(number)}"))
    threading.Thread(target=agent.read_commands, daemon=True).start()
    events.send("started", host=socket.gethostname())
    try:
        outcome = agent.run()
    except AirflowTorchError as error:
        outcome = {"error": serialize_error(error)}
    except Exception:
        outcome = {"error": serialize_error(NodeLostError(f"The agent failed:\n{traceback.format_exc()}"))}
    events.send("ended", **outcome)
    events.close()


if __name__ == "__main__":
    main()
