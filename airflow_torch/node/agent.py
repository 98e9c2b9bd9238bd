"""The node agent: runs torchrun, reports on it, and outlives every process that it started.

It does all that must go on with nobody watching: it finds a hang, stops the other nodes when its own fails,
has the ranks save a last checkpoint, and records the outcome.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_torch.errors import (
    AirflowTorchError,
    NodeLostError,
    SignalError,
    missing_library_error,
    serialize_error,
)
from airflow_torch.masking import text_masker
from airflow_torch.node import processes
from airflow_torch.node.control import Stop
from airflow_torch.node.events import EventWriter
from airflow_torch.node.heartbeat import AgentHeartbeat
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.log_forwarder import LogForwarder
from airflow_torch.node.outcome import is_success, restart_cause, seconds_run
from airflow_torch.node.own_checkpoints import watch_own_checkpoints
from airflow_torch.node.ranks import RankGroup, RankProcess, ResourceMonitor, signal_name
from airflow_torch.node.setup import TorchrunSpec, prepare_node
from airflow_torch.node.stalls import StallDetector
from airflow_torch.settings.environment import CHECKPOINTS
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.scratch import scratch_folder

_POLL_SECONDS = 0.05
_STATUS_SECONDS = 0.5
_STACK_SECONDS = 10


def open_events(job: JobSpec, node: NodeSpec) -> EventWriter:
    pause = 0.1 if node.is_on_worker else 1.0  # a shared store is spared
    return EventWriter(locate(job.events, job.storage), node.index, job.secrets, pause)


class Agent:
    def __init__(self, job: JobSpec, node: NodeSpec) -> None:
        self._job = job
        self._node = node
        self._events = open_events(job, node)
        self._heartbeat = AgentHeartbeat(job, node, self.stop)
        self._supervisor = processes.find_process(node.supervisor_pid) if node.supervisor_pid else None
        self._stop: Stop | None = None
        self._is_interrupted = False
        self.is_signalled = False
        self._started_at = time.monotonic()

    def stop(self, stop: Stop) -> None:
        """Safe in a signal handler, as is the next."""
        self._stop = self._stop or stop

    def interrupt(self, reason: str) -> None:
        """A stop after which the job may go on, if its back end starts it again."""
        if not self._stop:
            self._stop, self._is_interrupted = Stop(reason, self._node.restart), True

    def should_stop(self) -> bool:
        node = self._node
        if node.supervisor_pid and not (self._supervisor and processes.is_alive(self._supervisor)):
            self.stop(Stop("the task's supervisor ended"))
        if node.seconds is not None and time.monotonic() - self._started_at > node.seconds:
            self.interrupt("its time limit is near")
        return self._stop is not None

    def check_stop(self) -> None:
        if self.should_stop():
            assert self._stop
            raise SignalError(f"Training stopped before it began: {self._stop.reason}.")

    def run(self, join: Callable[[], NodeSpec] | None = None) -> dict[str, Any]:
        """Records the outcome, and returns it. `join` completes a node's spec, with the other nodes."""
        processes.become_subreaper()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._announce()
        with self._heartbeat:
            outcome = self._find_outcome(join)
            self._heartbeat.set_phase("stopping")
            if not is_success(outcome):
                self._stop_peers()
            is_follower = bool(self._stop and self._stop.restart is not None and not self._is_interrupted)
            is_interrupted = (self._is_interrupted or self.is_signalled) and not is_success(outcome)
            outcome |= {"interrupted": is_interrupted, "is_follower": is_follower}
            try:
                self._events.close(outcome)
            except OSError as error:  # whoever started the agent shows its output
                causes = [
                    one["message"] for one in (outcome.get("error"), *outcome.get("failures", ())) if one
                ]
                text = "\n".join([f"The agent cannot record its outcome: {error}", *causes])
                sys.exit(text_masker(self._job.secrets)(text))
        return outcome

    def _on_signal(self, number: int, _: Any) -> None:
        self.is_signalled = True
        self.interrupt(f"its agent was sent {signal_name(number)}")

    def _announce(self) -> None:
        node, before = self._node, self._events.state
        self._events.update(
            host=socket.gethostname(),
            job_id=node.job_id,
            began=time.time(),
            restart=node.restart,
            restarts=before.get("restarts", 0) + node.restart - before.get("restart", 0),
            used=seconds_run(before),
            ranks=[],
            outcome=None,
        )
        if node.restart:
            cause, weight = restart_cause(before)
            self._send_restart("job_restart", before, cause=cause, weight=weight)
        if node.note:
            self._note(node.note)
        self._events.write_soon()

    def _send_restart(self, kind: str, before: dict[str, Any], **why: Any) -> None:
        number, ranks = self._events.state["restarts"], before.get("ranks", [])
        self._events.send(kind, number=number, time=time.time(), ranks=ranks, **why)

    def _find_outcome(self, join: Callable[[], NodeSpec] | None) -> dict[str, Any]:
        job = self._job
        try:
            node = join() if join else self._node
            processes.kill_leftovers(job.process_tag, job.settings.attempt, job.grace_period)
            with (
                scratch_folder() as scratch,
                prepare_node(job, node, scratch, self.should_stop, self._note) as spec,
            ):
                self._events.update(ready=time.time())
                return self._train(scratch, spec)
        except AirflowTorchError as error:
            return {"error": serialize_error(error)}
        except ModuleNotFoundError as error:
            return {"error": serialize_error(missing_library_error(error))}
        except Exception:
            return {"error": serialize_error(NodeLostError(f"The agent failed:\n{traceback.format_exc()}"))}

    def _note(self, text: str) -> None:
        self._events.send("note", text=text)

    def _stop_peers(self) -> None:
        self._heartbeat.stop_peers(self._stop or Stop(f"{socket.gethostname()} failed", self._node.restart))

    def _train(self, scratch: Path, spec: TorchrunSpec) -> dict[str, Any]:
        ranks = RankGroup(scratch / "status", spec.code_root)
        stalls = StallDetector(self._job.hang_timeout, time.monotonic())
        forwarder = LogForwarder(scratch / "status", self._events, stalls.on_output)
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
        saves = watch_own_checkpoints(
            Path(spec.env[CHECKPOINTS]),
            lambda: self._node.index > 0 or ranks.use_training_library(),
            lambda moment: self._events.update(saved_at=moment),
        )
        try:
            self._watch(torchrun, ranks, usage, stalls)
            code, stop = torchrun.returncode, self._stop
            # What goes wrong once we have begun to stop the ranks is our doing, not a cause.
            early_failures = ranks.failures()
            hang = self._begin_to_stop(ranks, stop, code)
        finally:
            self._stop_ranks(torchrun, ranks)
            usage.close()
            saves.stop(timeout=1)
            forwarder.finish()
        ranks.refresh()
        self._report(ranks, ranks.current(), usage)
        stopped = stop and stop.reason
        if code is not None and code < 0:
            stopped = f"torchrun was killed by {signal_name(-code)}"
        return {
            "exit_code": code,
            "stopped": stopped,
            "failures": early_failures if stopped else ranks.failures(),
            "torchrun": list(ranks.torchrun_lines) if code else [],
            "result": ranks.result(),
            "hang": hang,
        }

    def _watch(
        self,
        torchrun: subprocess.Popen[bytes],
        ranks: RankGroup,
        usage: ResourceMonitor,
        stalls: StallDetector,
    ) -> None:
        next_status = 0.0
        while torchrun.poll() is None and not self.should_stop():
            if replaced := ranks.refresh():
                self._report(ranks, replaced, usage)
                self._events.update(restarts=self._events.state["restarts"] + 1)
                self._send_restart("restart", self._events.state, failures=ranks.restart_causes(replaced))
            ranks.enforce_grace(self._job.grace_period)
            processes.reap_orphans(spare=torchrun.pid)
            # Ranks that wait for their output to be taken have not stalled.
            if (now := time.monotonic()) > next_status and not self._events.is_behind:
                stalls.on_rank_status(ranks.statuses(), now)
                self._heartbeat.set_phase("stalled" if stalls.is_stalled else "running", stalls.timeout)
                self._report(ranks, ranks.current(), usage)
                next_status = time.monotonic() + _STATUS_SECONDS
            time.sleep(_POLL_SECONDS)
        ranks.refresh()

    def _begin_to_stop(self, ranks: RankGroup, stop: Stop | None, code: int | None) -> dict[str, Any] | None:
        """Tells the other nodes. If the job hangs, returns the ranks' stacks."""
        hang = None
        if stop and stop.hang_timeout:
            self._note(f"No rank has made progress for {stop.hang_timeout:g} s.")
            hang = {"timeout": stop.hang_timeout, "ranks": ranks.stacks()}
        elif stop and (self._is_interrupted or stop.restart is not None):
            self._note(f"Asking the ranks to save and stop: {stop.reason}.")
        self._heartbeat.set_phase("stopping")
        if hang:  # ranks that stop would set the other nodes' moving, before their stacks are taken
            self._heartbeat.wait_for_peers_to_stop(_STACK_SECONDS)
        elif code != 0:  # in a thread, since a silent store must not keep the ranks from saving
            threading.Thread(target=self._stop_peers, daemon=True).start()
        return hang

    def _report(self, ranks: RankGroup, chosen: list[RankProcess], usage: ResourceMonitor) -> None:
        with suppress(OSError, ValueError):  # training matters more than its tab
            if chosen:
                if (read := usage.read(chosen)) != self._events.state["ranks"]:
                    self._events.update(ranks=read, reported=time.time())
                if updates := ranks.take_updates(chosen):
                    self._events.send("updates", updates=updates)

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
