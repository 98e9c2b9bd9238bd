"""Leases through TorchrunOperator, the agent and real torchrun."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch.errors import AirflowTorchError
from airflow_torch.gpu.inventory import list_gpus
from airflow_torch.node.processes import is_alive
from tests.support.nvml import DRIVER_NOT_LOADED, Card, uuid
from tests.support.servers import eventually
from tests.support.training import Task

HOLDS = """
    import os, pathlib, time
    here = pathlib.Path("<folder>")
    (draft := here / f"draft-{os.getpid()}").write_text(f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}")
    draft.rename(here / f"rank-{os.environ['RANK']}")
    while not (here / "go").exists():
        time.sleep(0.05)
"""


def ranks_of(task):
    """The process id and the devices of each rank that has begun."""
    return [file.read_text().split() for file in sorted(task.folder.glob("rank-*"))]


@contextmanager
def running(*tasks):
    with ThreadPoolExecutor() as pool:
        try:
            yield [pool.submit(task.run) for task in tasks]
        finally:
            for task in tasks:
                (task.folder / "go").touch()


def test_three_tasks_on_two_gpus_get_distinct_devices_and_the_third_waits(install, tmp_path):
    install(2)
    tasks = [Task(tmp_path / name, HOLDS, gpus_per_node=1) for name in "abc"]

    with running(*tasks) as tries:
        eventually(lambda: sum(bool(ranks_of(task)) for task in tasks) >= 2, lambda: tasks[0].log)
        third, first, second = sorted(tasks, key=lambda task: bool(ranks_of(task)))
        eventually(lambda: "Waiting for 1 GPU" in third.log, lambda: third.log)
        assert "held by dag.train" in third.log
        assert {ranks_of(first)[0][1], ranks_of(second)[0][1]} == {uuid(0), uuid(1)}
        assert not ranks_of(third)

        (first.folder / "go").touch()
        assert eventually(lambda: ranks_of(third), lambda: third.log)[0][1] == ranks_of(first)[0][1]

    assert [one.result()["world_size"] for one in tries] == [1, 1, 1]
    assert not any(gpu.taken for gpu in list_gpus())


def test_a_mask_of_three_gives_two_of_those_and_refuses_four(install, tmp_path):
    install(8, mask="4,5,6")
    task = Task(tmp_path / "task", HOLDS)
    (task.folder / "go").touch()

    assert task.run(gpus_per_node=2)["world_size"] == 2
    assert [devices for _, devices in ranks_of(task)] == ["4,5", "4,5"]
    with pytest.raises(
        AirflowFailException, match=r"needs 4 GPUs; .* has 3. CUDA_VISIBLE_DEVICES is '4,5,6'"
    ):
        task.run(gpus_per_node=4)
    assert "Waiting" not in task.log


@pytest.mark.parametrize(
    ("status", "said"), [(0, "GPU 1 is lost"), (DRIVER_NOT_LOADED, "No working NVIDIA driver")]
)
def test_a_lost_gpu_and_a_missing_driver_are_named_and_nothing_runs(install, tmp_path, status, said):
    install([Card(), Card(lost=True)], status=status)
    task = Task(tmp_path / "task", HOLDS, gpus_per_node=2)
    (task.folder / "go").touch()

    with pytest.raises(AirflowFailException, match=said):
        task.run()
    assert not ranks_of(task)


def test_a_waiting_task_can_be_killed(install, tmp_path):
    install([Card(used=2**35, pid=1)])
    task = Task(tmp_path / "task", HOLDS, gpus_per_node=1, min_gpu_memory="20GiB")

    def kill_once_it_waits():
        try:
            eventually(lambda: "Waiting for 1 GPU with 20 GiB free" in task.log, lambda: task.log)
        finally:
            task.operator.on_kill()

    threading.Thread(target=kill_once_it_waits).start()
    with pytest.raises(AirflowTorchError, match=r"stopped|killed"):
        task.run()
    assert not ranks_of(task)


def test_a_lease_lasts_as_long_as_its_rank_and_no_longer(install, tmp_path):
    install(1)
    task = Task(tmp_path / "task", HOLDS, gpus_per_node=1, grace_period=120)
    # It outstays the task's clearing up, as a rank that is saving would.
    task.write("    import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)" + HOLDS)

    with running(task) as (attempt,):
        rank = psutil.Process(int(eventually(lambda: ranks_of(task), lambda: task.log)[0][0]))
        torchrun, agent = rank.parents()[:2]
        assert agent.ppid() == os.getpid()
        agent.suspend()
        for process in (torchrun, agent):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: not (is_alive(agent) or is_alive(torchrun)), "the kills")

        assert list_gpus()[0].holders == ("dag.train",)
        assert is_alive(rank)
        rank.kill()
        eventually(lambda: not list_gpus()[0].taken, "the end of the lease", seconds=30)
    assert isinstance(attempt.exception(), AirflowTorchError)
