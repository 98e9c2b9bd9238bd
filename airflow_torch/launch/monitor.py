"""Follows a job from the task: writes its log, stops it when it must, and says how it ended."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from airflow_torch.errors import AirflowTorchError, SignalError
from airflow_torch.launch.failures import describe, first_failure, is_success, job_error
from airflow_torch.launch.hangs import HangDetector, hang_error
from airflow_torch.launch.launcher import JobHandle
from airflow_torch.node.job import JobSpec

_STACK_SECONDS = 30
# Beyond the grace period, for the agents to kill what is left and to report.
_STOP_SECONDS = 45


class JobMonitor:
    """:param observe: is shown each event, with the name of its host"""

    def __init__(
        self,
        job: JobSpec,
        hang_timeout: float | None,
        log: Any,
        observe: Callable[[dict[str, Any], str], None],
    ) -> None:
        self._observe = observe
        self._job = job
        self._log = log
        self._hangs = HangDetector(hang_timeout, job.nnodes, time.monotonic())
        self._hosts: dict[int, str] = {}
        self._outcomes: dict[int, dict[str, Any]] = {}
        self._stacks: dict[int, list[dict[str, Any]]] = {}
        self._handle: JobHandle | None = None
        self._cause: AirflowTorchError | None = None
        self._give_up_at = float("inf")

    def follow(self, handle: JobHandle) -> dict[str, Any]:
        """Return rank 0's result, or raise the first failure. Either way the ranks are gone."""
        self._handle = handle
        try:
            self._poll_until(lambda: self._cause is not None or self._hangs.is_hung(time.monotonic()))
            # Once a node has failed, another that is slow to stop must not hide why.
            has_failed = not all(map(is_success, self._outcomes.values()))
            if self._is_running() and self._cause is None and not has_failed:
                self._cause = self._diagnose_hang(handle)
        finally:
            # Also the way out for Airflow's execution_timeout, which is raised at any line above.
            try:
                self._stop()
                self._poll_until(lambda: False)
            finally:
                handle.close()
        if error := self._cause or job_error(list(self._outcomes.values())):
            raise error
        return next((o["result"] for o in self._outcomes.values() if o["result"]), {})

    def cancel(self) -> None:
        """Safe in a signal handler. After this the job never counts as a success."""
        self._cause = self._cause or SignalError("Training stopped before its end: the task was killed.")
        self._stop()

    def _is_running(self) -> bool:
        return len(self._outcomes) < self._job.nnodes

    def _stop(self) -> None:
        if self._handle and self._is_running() and self._give_up_at == float("inf"):
            self._give_up_at = time.monotonic() + self._job.grace_period + _STOP_SECONDS
            self._handle.send("stop")

    def _poll_until(self, done: Callable[[], bool]) -> None:
        assert self._handle
        while self._is_running() and time.monotonic() < self._give_up_at:
            # Events first: after a pause of this process, they show that the ranks went on.
            for event in self._handle.poll(0.2):
                self._on_event(event)
                with suppress(Exception):  # training matters more than its tab
                    self._observe(event, self._host(event["node"]))
            if done():
                return

    def _diagnose_hang(self, handle: JobHandle) -> AirflowTorchError:
        handle.send("stacks")
        deadline = time.monotonic() + _STACK_SECONDS
        self._poll_until(
            lambda: len(self._stacks | self._outcomes) == self._job.nnodes or time.monotonic() > deadline
        )
        reports = [{**r, "host": self._host(node)} for node, ranks in self._stacks.items() for r in ranks]
        error = hang_error(self._hangs.timeout, reports)
        self._log.error("%s", str(error).partition("\n")[0])
        return error

    def _host(self, node: int) -> str:
        return self._hosts.get(node, f"node {node}")

    def _write_output(self, rank: int, lines: list[str]) -> None:
        for line in lines:
            write = self._log.warning if line.startswith("WARNING") else self._log.info
            write("%s", f"[rank {rank}] {line}")

    def _on_event(self, event: dict[str, Any]) -> None:
        node = event["node"]
        match event["type"]:
            case "started":
                self._hosts[node] = event["host"]
            case "output":
                self._hangs.on_output(time.monotonic())
                self._write_output(event["rank"], event["lines"])
            case "rank_status":
                self._hangs.on_rank_status(node, event["ranks"], time.monotonic())
            case "finishing":
                self._hangs.on_finishing(node)
            case "stacks":
                self._stacks[node] = event["ranks"]
            case "note":
                self._log.info("%s", f"[{self._host(node)}] {event['text']}")
            case "restart":
                failure = first_failure(event["failures"])
                cause = f" {describe({**failure, 'host': self._host(node)})}" if failure else ""
                self._log.warning("%s", f"torchrun is restarting the ranks on {self._host(node)}.{cause}")
            case "ended":
                self._outcomes.setdefault(node, {**event, "host": self._host(node)})
                if not is_success(event):
                    self._stop()
