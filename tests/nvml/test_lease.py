import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_torch.errors import ConfigurationError, SignalError
from airflow_torch.gpu.inventory import list_gpus
from airflow_torch.gpu.lease import lease_gpus
from tests.support.nvml import EXCLUSIVE, GIB, Card, mig_uuid, uuid


def lease(count, min_memory=None, holder="churn.train", on_wait=pytest.fail, should_stop=lambda: False):
    return lease_gpus(count, min_memory, holder=holder, should_stop=should_stop, on_wait=on_wait)


def why_it_waits(count, min_memory=None):
    told = []
    with (
        pytest.raises(SignalError, match="while it waited"),
        lease(count, min_memory, on_wait=told.append, should_stop=lambda: bool(told)),
    ):
        pass
    return told[0]


def test_a_waiting_task_holds_nothing_and_is_told_who_does(install):
    install(2)
    with lease(1) as first:
        assert "GPU 0 is held by churn.train" in why_it_waits(2)
        with lease(1, holder="other") as second:
            assert (first.devices, second.devices) == ([uuid(0)], [uuid(1)])
    assert [gpu.holders for gpu in list_gpus()] == [(), ()]


def test_one_gpu_is_one_lease_however_a_mask_spells_it(install):
    install(2, mask="1")
    with lease(1):
        install(2, mask="GPU-01")
        assert "GPU 1 is held" in why_it_waits(1)


def test_it_waits_for_memory_and_takes_it_once_free(install):
    install([Card(used=35 * GIB, pid=1)])
    assert "GPU 0 has 5 GiB free and is held by process 1" in why_it_waits(1, 20 * GIB)

    with lease(1, 20 * GIB, on_wait=lambda _: install(1)) as held:
        assert held.devices == [uuid(0)]


def test_other_processes_are_avoided_and_block_only_an_exclusive_gpu(install):
    install([Card(used=GIB, pid=1, mode=EXCLUSIVE), Card(used=GIB, pid=1), Card()])
    with lease(1) as idle, lease(1) as shared:
        assert (idle.devices, shared.devices) == ([uuid(2)], [uuid(1)])
        assert "GPU 0 is held by process 1" in why_it_waits(1)


def test_mig_instances_are_leased_one_by_one(install):
    install([Card(mig=2)])
    with lease(1) as first, lease(1) as second:
        assert first.devices + second.devices == [mig_uuid(0, 0), mig_uuid(0, 1)]


@pytest.mark.parametrize(
    ("cards", "count", "memory", "said"),
    [
        (2, 3, None, "needs 3 GPUs; .* has 2"),
        (2, 1, 80 * GIB, "GPU 0 has 40 GiB in all"),
        ([Card(mig=2)], 2, None, "MIG instance, which NCCL cannot join"),
    ],
)
def test_what_can_never_be_met_fails_without_a_wait(install, cards, count, memory, said):
    install(cards)
    with pytest.raises(ConfigurationError, match=said), lease(count, memory):
        pass


def test_lock_files_are_open_to_other_users_whatever_the_umask(install):
    install(1)
    before = os.umask(0o077)
    try:
        with lease(1):
            files = list(Path(os.environ["AIRFLOW_TORCH_GPU_LOCKS"]).iterdir())
    finally:
        os.umask(before)
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o666, 0o666]


RACER = """
import os, sys, time
from airflow_torch.gpu import lease
lease._LOOK_SECONDS = 0.01
for _ in range(10):
    with lease.lease_gpus(2, None, holder="racer", should_stop=lambda: False, on_wait=len) as held:
        marks = [os.path.join(sys.argv[1], device) for device in held.devices]
        for mark in marks:
            os.mkdir(mark)
        time.sleep(0.005)
        for mark in marks:
            os.rmdir(mark)
"""


def test_racing_processes_never_share_a_gpu_or_deadlock(install, tmp_path):
    install(3)
    racers = [subprocess.Popen([sys.executable, "-c", RACER, tmp_path]) for _ in range(4)]
    try:
        assert [racer.wait(120) for racer in racers] == [0] * 4
    finally:
        for racer in racers:
            racer.kill()
