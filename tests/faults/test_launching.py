"""Restarts, neighbours, floods and leftovers."""

import re
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from airflow_torch.errors import AirflowTorchError, UserCodeError
from tests.support.airflow_cli import CHECKOUT
from tests.support.shared_memory import shared_memory_left_by
from tests.support.training import Task, survivors

SUM = """
    import os, time
    first_life = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if os.environ["RANK"] == os.environ.get("SLOW"):
        time.sleep(1.5)
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if first_life and "SLOW" in os.environ and dist.get_rank() == 1:
        raise ValueError("once")
    total = torch.tensor(int(os.environ.get("ADD", 1)))
    dist.all_reduce(total)
    print("total", total.item())
    dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("slow_rank", [0, 1])
def test_a_restart_recovers_with_a_slow_rank(tmp_path, slow_rank):
    task = Task(tmp_path, SUM, nproc_per_node=2, max_restarts=1, env={"SLOW": slow_rank})

    task.run()

    assert re.search(r"restarting the ranks .* Rank 1 on .* raised ValueError: once", task.log)
    assert task.log.count("total 2") == 2


def test_the_rank_at_fault_is_named_though_torchrun_logs_nothing(tmp_path):
    source = """
        import os, pathlib, signal, time
        ready = pathlib.Path("<folder>/ready" + os.environ["TORCHELASTIC_RESTART_COUNT"])
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ready.touch()
            time.sleep(600)
        while not ready.exists():
            time.sleep(0.05)
        os._exit(4)
    """
    settings = {"max_restarts": 1, "grace_period": 1, "env": {"LOGLEVEL": "CRITICAL"}}
    task = Task(tmp_path, source, nproc_per_node=2, **settings)

    with pytest.raises(UserCodeError, match=r"^Rank 1 on .* exited with code 4"):
        task.run()

    assert re.search(r"restarting the ranks .* Rank 1 on .* died", task.log)


@pytest.mark.slow
def test_two_runs_at_once_keep_apart(tmp_path):
    tasks = [Task(tmp_path, SUM, run_id=str(n), nproc_per_node=2, env={"ADD": 10**n}) for n in range(2)]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Task.run, tasks))

    for n, task in enumerate(tasks):
        assert sorted(task.lines[1:]) == [f"[rank {rank}] total {2 * 10**n}" for rank in (0, 1)]


def test_a_host_name_that_does_not_resolve_still_trains(tmp_path):
    program = f"""
import socket, subprocess
from tests.support.shared_memory import shared_memory_left_by
from tests.support.training import Task
socket.sethostname("nowhere.invalid")
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
task = Task({str(tmp_path)!r}, {SUM!r}, nproc_per_node=2)
task.run()
print(task.log)
"""
    isolated = ["unshare", "--map-root-user", "--uts", "--net", sys.executable, "-c", program]

    assert subprocess.check_output(isolated, cwd=CHECKOUT, text=True).count("total 2") == 2


def test_a_flood_of_redraws_and_odd_bytes_stays_small_and_readable(tmp_path):
    source = """
        import os, time
        os.write(1, b"caf\\xe9\\n")
        time.sleep(1)
        for number in range(2000):
            os.write(1, (b"\\rloading " + b"#" * 85 + b"%6d" % number) * 1000)
        os.write(1, b"\\ndone\\n")
    """
    task = Task(tmp_path, source)
    finished, samples = threading.Event(), []

    def sample():
        while not finished.wait(0.02):
            if "[rank 0] caf\\xe9" in task.lines:
                with suppress(psutil.Error):
                    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                    samples.append(sum(process.memory_info().rss for process in family))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(sample)
        try:
            task.run()
        finally:
            finished.set()

    assert max(samples) - samples[0] < 100e6
    assert len(task.lines) < 20
    assert task.lines[-2:] == [f"[rank 0] loading {'#' * 85}  1999", "[rank 0] done"]


@pytest.mark.slow
def test_killed_runs_leave_no_temporary_file(tmp_path, monkeypatch):
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temp))
    monkeypatch.setattr(tempfile, "tempdir", None)
    source = """
        import multiprocessing, os, signal, sys, tempfile, time, psutil
        tempfile.mkdtemp()
        shared = multiprocessing.Array("b", 1 << 20)
        rank = psutil.Process()
        victim = {"rank": rank, "torchrun": rank.parent(), "agent": rank.parent().parent()}.get(sys.argv[1])
        if victim:
            victim.kill()
            time.sleep(600)
    """
    task = Task(tmp_path / "task", source, grace_period=1)

    def runs():
        for victim in ("rank", "torchrun", "agent", "nobody"):
            if victim == "nobody":
                task.run(args=[victim])
            else:
                with pytest.raises(AirflowTorchError, match="killed by"):
                    task.run(args=[victim])
            assert not survivors(task.folder)

    assert shared_memory_left_by(runs) == []
    assert not list(temp.iterdir())


@pytest.mark.slow
def test_pythons_shared_memory_and_semaphores_go_with_a_killed_rank(tmp_path):
    source = """
        import multiprocessing, os, subprocess
        from multiprocessing.shared_memory import SharedMemory
        from multiprocessing.resource_tracker import getfd

        held = SharedMemory(create=True, size=1 << 20), multiprocessing.get_context("spawn").Queue()
        subprocess.Popen(["sleep", "600"], pass_fds=[getfd()], start_new_session=True)  # as a worker would
        assert len(os.listdir("/dev/shm")) == 4
        os.kill(os.getpid(), 9)
    """

    def killed():
        with pytest.raises(AirflowTorchError, match="killed by"):
            Task(tmp_path, source, grace_period=1).run()

    assert shared_memory_left_by(killed) == []
    assert not survivors(tmp_path)
