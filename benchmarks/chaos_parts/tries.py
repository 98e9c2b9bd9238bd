"""One try of an operator, in a process of its own that takes signals as an Airflow task does."""

import json
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch.node.processes import is_alive, kill_descendants, reap_orphans, wait_until

# A commit lasts a few milliseconds, so no timer would hit it. The task stops itself at one of these instead.
COMMIT_POINTS = ("before the manifest", "before the pointer", "after the pointer")
_SECONDS_AFTER_SIGTERM = 5  # then Airflow sends SIGKILL
_ROLES = {  # the first match counts: torchrun's command line names the ranks' module too
    "airflow_torch.node.torchrun": "torchrun",
    "airflow_torch.rank.entry": "rank",
    "airflow_torch.node.agent_process": "agent",
    "airflow_torch.prepare.worker": "pool worker",
    "-m pyspark.daemon": "Spark Python worker",
    "org.apache.spark.": "JVM",
}


class TaskProcess:
    def __init__(self, operator: Any, log: Path, stop_at: str | None = None) -> None:
        self.log = log
        self._outcome = log.with_suffix(".json")
        self._kill_at = float("inf")
        self.started = time.monotonic()
        sys.stdout.flush()
        if not (pid := os.fork()):
            try:
                _run_task(operator, log, self._outcome, stop_at)
            finally:
                os._exit(1)
        self.process = psutil.Process(pid)

    def is_running(self) -> bool:
        return is_alive(self.process)

    def is_stopped(self) -> bool:
        return self.process.status() == psutil.STATUS_STOPPED

    def victims(self) -> dict[str, list[psutil.Process]]:
        found = {"task": [self.process]}
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if role := next((role for mark, role in _ROLES.items() if mark in command), None):
                    found.setdefault(role, []).append(process)
        return found

    def hit(self, victim: psutil.Process, number: signal.Signals) -> bool:
        """Whether the signal reached a live process."""
        try:
            if not is_alive(victim):
                return False
            victim.send_signal(number)
        except psutil.NoSuchProcess:
            return False
        if victim == self.process:
            self._kill_at = time.monotonic() + _SECONDS_AFTER_SIGTERM
        return True

    def finish(self, seconds: float) -> dict[str, Any]:
        """{"result": ...} after a success, else {"error": ...} with "final" if no retry would follow."""
        deadline = time.monotonic() + seconds
        while self.is_running() and time.monotonic() < min(deadline, self._kill_at):
            if self.is_stopped():
                self.process.resume()
            time.sleep(0.05)
        self.process.kill()
        code = self.process.wait()
        if time.monotonic() > deadline:
            return {"error": f"it hung for {seconds:g} s", "final": True}
        return json.loads(self._outcome.read_text()) if code == 0 else {"error": f"exit code {code}"}


def end_orphans(seconds: float) -> list[str]:
    """The commands of what is still alive after this long. As a subreaper, we see every descendant."""

    def alive() -> list[psutil.Process]:
        reap_orphans()
        return list(filter(is_alive, psutil.Process().children(recursive=True)))

    wait_until(lambda: time.sleep(0.1) or not alive(), seconds)
    commands = []
    for process in alive():
        with suppress(psutil.Error):
            commands.append(" ".join(process.cmdline())[:200])
    kill_descendants()
    return commands


def _run_task(operator: Any, log: Path, outcome_file: Path, stop_at: str | None) -> None:
    os.setsid()
    with log.open("w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    signal.signal(signal.SIGTERM, lambda *_: operator.on_kill())
    if stop_at:
        _stop_in_commit(COMMIT_POINTS.index(stop_at))
    ti = SimpleNamespace(dag_id="chaos", run_id="run", task_id=operator.task_id, map_index=-1)
    try:
        outcome = {"result": operator.execute({"ti": ti})}
    except Exception as error:
        traceback.print_exc()
        outcome = {"error": repr(error), "final": isinstance(error, AirflowFailException)}
    outcome_file.write_text(json.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)


def _stop_in_commit(point: int) -> None:
    passed = 0

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal passed
        publishes = event == "os.rename" and str(arguments[1]).endswith(("/manifest.json", "/current.json"))
        if publishes or (passed == 2 and event == "os.remove"):
            passed += 1
            if passed == point + 1:
                os.kill(os.getpid(), signal.SIGSTOP)

    sys.addaudithook(on_event)
