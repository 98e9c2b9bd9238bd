"""Inside each rank: sends its output to the agent, and keeps a status file that shows its progress.

The files in the status folder are named by process id:
.out         a FIFO for stdout and stderr
.json        the status
.<n>.updates those for the tab since the last such file; the agent removes it
.stack       filled on STACK_SIGNAL, which works even while native code holds the GIL
.signals     a byte for each signal that a Python handler took
.stopped     from torchrun: it has told the rank to stop
.exit        from torchrun, as it fails: the rank's exit code
"""

from __future__ import annotations

import atexit
import faulthandler
import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_torch.rank.status import rank_status
from airflow_torch.rank.torch_internals import count_collectives, running_modules

# Frameworks use SIGUSR1 and SIGUSR2 themselves.
STACK_SIGNAL = signal.SIGRTMIN + 7
_INTERVAL_MS = 250
_AGENT_SECONDS = 300


class RankReporter:
    def __init__(self, folder: Path) -> None:
        self._pid = os.getpid()
        self._torchrun = os.getppid()
        self._stem = folder / str(self._pid)
        self._lock = threading.RLock()
        self._written: dict[str, Any] = {}
        self._update_files = 0
        self._failure: dict[str, Any] | None = None
        self._has_returned = False
        self._identity = {
            "pid": self._pid,
            "rank": int(os.environ["RANK"]),
            "local_rank": int(os.environ["LOCAL_RANK"]),
            "started": time.time(),
        }

    def start(self) -> None:
        faulthandler.register(STACK_SIGNAL, self._create(".stack"), all_threads=True)
        signal.set_wakeup_fd(self._create(".signals"), warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        self._write()
        pipe = self._connect()
        _redirect_output(pipe)
        faulthandler.enable(pipe)
        atexit.register(self._write)
        threading.Thread(
            target=self._report_until_agent_ends, args=(pipe,), name="airflow-torch-reporter", daemon=True
        ).start()

    def record_return(self) -> None:
        """The program has ended without an error."""
        self._has_returned = True
        self._write()

    def record_failure(self, failure: dict[str, Any]) -> None:
        self._failure = {**failure, "time": time.time()}
        self._write()

    def _create(self, suffix: str) -> int:
        return os.open(self._stem.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK)

    def _connect(self) -> int:
        fifo = self._stem.with_suffix(".out")
        os.mkfifo(fifo)
        # The open waits for the agent. If that is dead, the alarm ends this rank.
        signal.alarm(_AGENT_SECONDS)
        pipe = os.open(fifo, os.O_WRONLY)
        signal.alarm(0)
        return pipe

    def _report_until_agent_ends(self, pipe: int) -> None:
        reader_gone = select.poll()
        reader_gone.register(pipe, select.POLLERR)
        while not reader_gone.poll(_INTERVAL_MS):
            self._write()
        self._stop_without_agent()

    def _stop_without_agent(self) -> None:
        _redirect_output(os.open(os.devnull, os.O_WRONLY))
        if os.getppid() == self._torchrun:
            with suppress(ProcessLookupError):
                os.kill(self._torchrun, signal.SIGKILL)
        os.kill(self._pid, signal.SIGTERM)
        time.sleep(float(os.environ["AIRFLOW_TORCH_GRACE_PERIOD"]))
        os.killpg(0, signal.SIGKILL)

    def _write(self) -> None:
        if os.getpid() != self._pid:  # a forked child runs our exit handler too
            return
        with self._lock, suppress(OSError):
            collectives = count_collectives()
            status = {
                **self._identity,
                "progress": hash(
                    (rank_status.progress_count, len(sys.modules), collectives, running_modules())
                ),
                "collectives": collectives,
                "slow_io": bool(rank_status.active_slow_io),
                "uses_training_library": rank_status.uses_training_library,
                "result": rank_status.result
                and {**rank_status.result, "loaded_start_from": rank_status.has_loaded_start_from},
                "failure": self._failure,
                "returned": self._has_returned,
                "stats": _read_stats(),
            }
            if status != self._written:
                self._replace(".json", status)
                self._written = status
            if updates := [rank_status.updates.popleft() for _ in range(len(rank_status.updates))]:
                self._update_files += 1
                self._replace(f".{self._update_files:012d}.updates", updates)

    def _replace(self, suffix: str, content: Any) -> None:
        draft = self._stem.with_suffix(".draft")
        draft.write_text(json.dumps(content))
        draft.replace(self._stem.with_suffix(suffix))


def _read_stats() -> dict[str, Any]:
    try:
        return json.loads(json.dumps(rank_status.read_stats(), allow_nan=False))
    except Exception:  # they are only for show
        return {}


def _redirect_output(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
