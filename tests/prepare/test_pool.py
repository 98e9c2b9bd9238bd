import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pyarrow as pa
import pytest

from airflow_torch import PrepareOperator
from airflow_torch.errors import AirflowTorchError, UserCodeError
from airflow_torch.features import Categorical, Column, Numeric
from airflow_torch.prepare import pool
from tests.support.prepare import files_under, run_prepare, stored

SHARDS = [pa.table({"n": range(start, start + 10)}) for start in range(0, 60, 10)]


def with_pid(batch):
    # The first run ends last, so results come back out of order.
    time.sleep(0.3 if batch["n"][0].as_py() == 0 else 0)
    return {"n": batch["n"], "pid": [os.getpid()] * len(batch)}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.usefixtures("in_workers")
def test_workers_of_a_daemon_keep_the_order_and_end_with_the_job(workspace, source, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    features = {"n": Column("n"), "pid": Column("pid"), "id": Categorical("n"), "x": Numeric("n")}
    rows = stored(run_prepare(workspace, source(train=SHARDS), transform=with_pid, features=features))

    assert rows["n"] == list(range(60))
    assert rows["id"] == [[n + 2] for n in range(60)]
    assert rows["x"][0] == pytest.approx([-29.5 / 17.318102])
    assert len(set(rows["pid"]) - {os.getpid()}) == 2
    assert not any(map(is_alive, rows["pid"]))


@pytest.mark.usefixtures("chunk_per_block")
def test_a_small_job_that_proves_slow_moves_to_workers(workspace, source, monkeypatch):
    monkeypatch.setattr(pool, "SMALL_SECONDS", 0.25)
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    rows = stored(run_prepare(workspace, source(train=SHARDS), transform=with_pid))
    assert rows["n"] == list(range(60))
    assert rows["pid"][-1] != os.getpid()


@pytest.mark.usefixtures("in_workers")
@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda: {}["gone"], UserCodeError, r"(?s)KeyError.*test_pool.py"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), AirflowTorchError, "signal 9.*memory"),
    ],
)
def test_one_failure_ends_the_other_workers(workspace, source, fail, error, message):
    def transform(batch):
        return fail() if batch["n"][0].as_py() else time.sleep(600)

    before = set(psutil.Process().children())
    with pytest.raises(error, match=message):
        run_prepare(workspace, source(train=SHARDS), transform=transform)
    assert set(psutil.Process().children()) <= before
    assert not files_under(workspace)


@pytest.mark.parametrize("use_workers", [False, True])
def test_on_kill_stops_the_work_and_publishes_nothing(workspace, source, use_workers, request):
    task_pid = os.getpid()

    def transform(batch):
        os.kill(task_pid, signal.SIGUSR1)
        assert use_workers or batch["n"][0].as_py() == 0, "the work went on"
        time.sleep(600 if use_workers else 0)
        return {"n": batch["n"]}

    if use_workers:
        request.getfixturevalue("in_workers")
    operator = PrepareOperator(
        task_id="p", workspace=workspace, dataset=source(train=SHARDS), transform=transform
    )
    previous = signal.signal(signal.SIGUSR1, lambda *_: operator.on_kill())
    try:
        with pytest.raises(AirflowTorchError, match="was stopped"):
            operator.execute({})
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not files_under(workspace)


# No main guard, as in a task process.
STUCK_TASK = """
import ctypes, os, pathlib, subprocess, sys
from airflow_torch.host.process_group import guarded_process_group
from airflow_torch.prepare.worker import Worker
from airflow_torch.packaging import pickling

def stuck(folder):
    child = subprocess.Popen(["sleep", "600"])
    for pid in (os.getpid(), child.pid):
        pathlib.Path(folder, str(pid)).touch()
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock

with guarded_process_group() as group:
    worker = Worker(group)
    worker.send(pickling.dumps(stuck), sys.argv[1])
    worker.receive()
"""


def test_a_stuck_worker_and_its_child_die_with_a_killed_task(tmp_path):
    task = subprocess.Popen([sys.executable, "-c", STUCK_TASK, tmp_path])
    try:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        survivors = [psutil.Process(int(file.name)) for file in tmp_path.iterdir()]
    finally:
        task.kill()
        task.wait()
    try:
        wait_until(lambda: not any(is_alive(process.pid) for process in survivors))
    finally:
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
