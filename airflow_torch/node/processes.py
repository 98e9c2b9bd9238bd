"""Finds and ends the processes of a job, wherever they have detached themselves to.

Files that a killed script made in /dev/shm stay there.
"""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

TOKEN = "AIRFLOW_TORCH_TOKEN"
RANK_MODULE = "airflow_torch.rank.entry"
_PR_SET_CHILD_SUBREAPER = 36
# A process inside a stuck driver call cannot be killed.
_KILL_SECONDS = 30
_TRACKER_SECONDS = 3


def become_subreaper() -> None:
    """From now on an orphaned descendant becomes our child, and so cannot slip away."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "Cannot become a subreaper")


def is_alive(process: psutil.Process) -> bool:
    try:
        # The main thread of a process that still runs can show as a zombie.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def send_signals(processes: Iterable[psutil.Process], *signals: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for number in signals:
                process.send_signal(number)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.03)
    return True


def reap_orphans(spare: int | None = None) -> None:
    """Collect the children that have ended, but for one whose exit code its starter will ask for."""
    with suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
            if ended.si_pid == spare:
                return
            os.waitpid(ended.si_pid, 0)


def kill_descendants() -> None:
    trackers_spared_until = time.monotonic() + _TRACKER_SECONDS

    def none_left() -> bool:
        reap_orphans()
        descendants = psutil.Process().children(recursive=True)
        is_early = time.monotonic() < trackers_spared_until
        send_signals((one for one in descendants if not (is_early and _is_tracker(one))), signal.SIGKILL)
        return not descendants

    wait_until(none_left, _KILL_SECONDS)


def _is_tracker(process: psutil.Process) -> bool:
    """Python's resource tracker frees its users' shared memory once they have all ended, and then ends."""
    return "from multiprocessing.resource_tracker import main" in " ".join(_command_line(process))


def process_tag_variable(process_tag: str, attempt: int) -> dict[str, str]:
    """The variable that every process of a try inherits."""
    return {TOKEN: f"{process_tag}:{attempt}"}


def kill_leftovers(process_tag: str, before_attempt: int, grace_period: float) -> int:
    """End what earlier tries of a task left on this host, as when their agent was killed. Count them."""
    found = _find_leftovers(process_tag, before_attempt)
    if found:
        # Ranks stop by themselves when their agent dies. This gives them the time to save.
        ranks = [process for process in found if _command_line(process)[3:4] == [RANK_MODULE]]
        send_signals(ranks, signal.SIGCONT)
        wait_until(lambda: not any(map(is_alive, ranks)), grace_period)

        def none_left() -> bool:
            left = _find_leftovers(process_tag, before_attempt)
            send_signals(left, signal.SIGKILL)
            return not left

        wait_until(none_left, _KILL_SECONDS)
    return len(found)


def _find_leftovers(process_tag: str, before_attempt: int) -> list[psutil.Process]:
    found = []
    for process in map(find_process, psutil.pids()):
        with suppress(psutil.Error, OSError, ValueError):
            if process is not None:
                owner, _, attempt = process.environ().get(TOKEN, "").partition(":")
                if owner == process_tag and int(attempt) < before_attempt:
                    found.append(process)
    return found


def find_process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None


def _command_line(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []
