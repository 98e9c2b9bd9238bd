"""The agent's view of its ranks: what they and torchrun write in files, and the resources that they use."""

import json
import re
import signal
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from airflow_torch import errors
from airflow_torch.host.cgroups import count_oom_kills
from airflow_torch.node.processes import find_process, is_alive, send_signals, wait_until
from airflow_torch.rank.reporter import STACK_SIGNAL

_GPU_SECONDS = 5.0


@dataclass
class RankProcess:
    process: psutil.Process | None
    status: dict[str, Any] = field(default_factory=dict)
    ended: float | None = None
    stop_requested: float | None = None  # when torchrun was first seen to have signalled it


class RankGroup:
    def __init__(self, folder: Path, code_root: str) -> None:
        """`code_root` is left out of tracebacks, so that they name the user's files and not our copies."""
        self._folder = folder
        self._code_root = code_root
        self._by_pid: dict[int, RankProcess] = {}
        self._known_pids: set[int] = set()
        self._oom_kills = count_oom_kills()
        self.torchrun_lines: deque[str] = deque(maxlen=60)

    def refresh(self) -> list[RankProcess]:
        """Read the status files. If torchrun has restarted the ranks, return those that it replaced."""
        new_pids = {int(file.stem) for file in self._folder.glob("*.json")} - self._known_pids
        self._known_pids |= new_pids
        new = {pid: RankProcess(find_process(pid)) for pid in new_pids}
        for pid, rank in (self._by_pid | new).items():
            if rank.ended is None:
                if rank.process is None or not is_alive(rank.process):
                    rank.ended = time.time()
                rank.status = json.loads(self._read(self._folder / f"{pid}.json"))
                if rank.stop_requested is None and (self._folder / f"{pid}.stopped").exists():
                    rank.stop_requested = time.monotonic()
        taken = {rank.status["local_rank"] for rank in self._by_pid.values()}
        replaced = []
        if any(rank.status["local_rank"] in taken for rank in new.values()):
            replaced = [self._by_pid.pop(pid) for pid, rank in list(self._by_pid.items()) if rank.ended]
        self._by_pid |= new
        return replaced

    def alive(self) -> list[psutil.Process]:
        return [rank.process for rank in self._by_pid.values() if rank.process and is_alive(rank.process)]

    def statuses(self) -> list[dict[str, Any]]:
        statuses = []
        for rank in (rank for rank in self._by_pid.values() if rank.ended is None):
            status = {
                key: rank.status[key] for key in ("rank", "progress", "slow_io", "uses_training_library")
            }
            # One that was frozen in mid-save would say so for ever, and be given a save's time.
            if status["slow_io"] and rank.process and _is_stopped(rank.process):
                status["slow_io"] = False
            statuses.append(status)
        return statuses

    def current(self) -> list[RankProcess]:
        return list(self._by_pid.values())

    def use_training_library(self) -> bool:
        return any(rank.status["uses_training_library"] for rank in self.current())

    def take_updates(self, ranks: list[RankProcess]) -> list[dict[str, Any]]:
        updates = []
        for rank in ranks:
            for file in sorted(self._folder.glob(f"{rank.status['pid']}.*.updates")):
                updates += json.loads(file.read_text())
                file.unlink()
        return updates

    def result(self) -> dict[str, Any] | None:
        return next((r.status["result"] for r in self._by_pid.values() if r.status["rank"] == 0), None)

    def enforce_grace(self, grace_period: float) -> None:
        """After one rank fails, torchrun gives the others 30 seconds whatever it is told."""
        for rank in self._by_pid.values():
            if rank.process and rank.stop_requested is not None and rank.ended is None:
                is_late = time.monotonic() - rank.stop_requested > grace_period
                send_signals([rank.process], signal.SIGKILL if is_late else signal.SIGCONT)

    def failures(self) -> list[dict[str, Any]]:
        """How each rank failed, but for those that only did as torchrun told them."""
        found = (self._failure(rank, self._exit_code(rank)) for rank in self._by_pid.values())
        return [failure for failure in found if failure]

    def restart_causes(self, replaced: list[RankProcess]) -> list[dict[str, Any]]:
        """As `failures`, but torchrun gives no exit codes for the ranks that it restarts."""
        found = (self._failure(rank, 0 if rank.status["returned"] else None) for rank in replaced)
        return [failure for failure in found if failure]

    def stacks(self) -> list[dict[str, Any]]:
        running = [(rank, rank.process) for rank in self._by_pid.values() if rank.process and not rank.ended]
        frozen = [process for _, process in running if _is_stopped(process)]
        # The frozen go last: once woken, they would set the others moving.
        reports = []
        for rank, process in sorted(running, key=lambda pair: pair[1] in frozen):
            state = {key: rank.status[key] for key in ("rank", "collectives")}
            reports.append({**state, "stopped": process in frozen, "stack": self._stack(process)})
        return reports

    def _stack(self, process: psutil.Process) -> str:
        file = self._folder / f"{process.pid}.stack"
        send_signals([process], STACK_SIGNAL, signal.SIGCONT)
        wait_until(lambda: file.stat().st_size > 0, 3)
        time.sleep(0.05)
        return self._read(file)

    def _read(self, file: Path) -> str:
        return re.sub(rf'(File \\?"){re.escape(self._code_root)}', r"\1", file.read_text(errors="replace"))

    def _exit_code(self, rank: RankProcess) -> int:
        """0 unless torchrun has ended, and has counted this rank as failed."""
        try:
            return int((self._folder / f"{rank.status['pid']}.exit").read_text())
        except (FileNotFoundError, ValueError):
            return 0

    def _failure(self, rank: RankProcess, code: int | None) -> dict[str, Any] | None:
        """`code` is None for a rank that died in an unknown way."""
        number, recorded = rank.status["rank"], rank.status["failure"]
        terminated = signal.SIGTERM in (self._folder / f"{rank.status['pid']}.signals").read_bytes()
        # An exit after SIGTERM is that signal's doing.
        if recorded and not (terminated and "traceback" not in recorded):
            return {"rank": number, **recorded}
        if rank.stop_requested is not None or (code == 0 and not terminated):
            return None
        error: errors.AirflowTorchError
        if terminated and (code or 0) >= 0:
            error = errors.SignalError("was sent SIGTERM, and stopped before the end")
        elif code in (None, -signal.SIGKILL) and count_oom_kills() > self._oom_kills:
            error = errors.OutOfMemoryError("was killed by the kernel, which ran out of memory")
        elif code is None:
            error = errors.SignalError("died without raising an error, as by a signal or a crash")
        elif code > 0:
            error = errors.UserCodeError(f"exited with code {code}")
        else:
            error = errors.SignalError(f"was killed by {signal_name(-code)}")
        return {"rank": number, **errors.serialize_error(error), "time": rank.ended or time.time()}


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


class ResourceMonitor:
    """For the tab. `devices` are the entries of the ranks' CUDA_VISIBLE_DEVICES, if the job has GPUs."""

    def __init__(self, devices: list[str]) -> None:
        self._gpus: dict[int, dict[str, Any]] = {}
        self._closed = threading.Event()
        if devices:
            # A driver in trouble can block for ever, and the agent must stay free to stop the ranks.
            threading.Thread(target=self._follow_gpus, args=(devices,), daemon=True).start()

    def read(self, ranks: list[RankProcess]) -> list[dict[str, Any]]:
        return [self._read_rank(rank) for rank in ranks]

    def close(self) -> None:
        self._closed.set()

    def _read_rank(self, rank: RankProcess) -> dict[str, Any]:
        stats = {"rank": rank.status["rank"], **rank.status["stats"]}
        if rank.process and rank.ended is None:
            with suppress(psutil.Error):
                stats |= {"memory": memory} if (memory := rank.process.memory_info().rss) else {}
            if gpu := self._gpus.get(rank.status["local_rank"]):
                stats["gpu"] = gpu
        return stats

    def _follow_gpus(self, devices: list[str]) -> None:
        from airflow_torch.gpu.inventory import match_gpus, read_gpus

        while not self._closed.is_set():
            with suppress(Exception):
                gpus = read_gpus("this host")
                for local_rank, device in enumerate(devices):
                    for gpu in match_gpus(device, gpus)[:1]:
                        self._gpus[local_rank] = {
                            "name": f"{gpu.label}: {gpu.name}",
                            "used": gpu.total_memory - gpu.free_memory,
                            "total": gpu.total_memory,
                            "utilization": gpu.utilization,
                        }
            self._closed.wait(_GPU_SECONDS)
