import os
import subprocess
import sys

import pytest

from airflow_torch.errors import ConfigurationError, OutOfMemoryError
from airflow_torch.gpu.allocated import check_allocated_gpus
from airflow_torch.gpu.inventory import list_gpus, take_inventory
from tests.support.nvml import DRIVER_NOT_LOADED, GIB, VERSION_MISMATCH, Card, mig_uuid, uuid


def test_memory_health_and_holders_are_read(install):
    install([Card(used=10 * GIB, pid=os.getpid()), Card(lost=True), Card(bad_row=True), Card(mig=2)])

    busy, lost, faulty, *instances = list_gpus()

    assert (busy.uuid, busy.name, busy.health) == (uuid(0), "Pretend A100", "ok")
    assert (busy.total_memory, busy.free_memory) == (40 * GIB, 30 * GIB)
    assert [holder.split(" (")[0] for holder in busy.holders] == [f"process {os.getpid()}"]
    assert (lost.index, lost.health) == (1, "lost: it has fallen off the bus")
    assert faulty.health.startswith("faulty")
    assert [(gpu.uuid, gpu.total_memory) for gpu in instances] == [(mig_uuid(3, i), 20 * GIB) for i in (0, 1)]


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        ("2,0", [uuid(2), uuid(0)]),
        (" 1, 2,", [uuid(1), uuid(2)]),
        ("1,1", [uuid(1)]),
        (f"{uuid(2)},GPU-01ab", [uuid(2), uuid(1)]),
        (mig_uuid(3, 1), [mig_uuid(3, 1)]),
        ("3", [mig_uuid(3, 0), mig_uuid(3, 1)]),
        ("0,9,1", [uuid(0)]),
        ("GPU-0", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("", []),
    ],
)
def test_an_inherited_mask_is_honoured(install, mask, visible):
    install([Card(), Card(), Card(), Card(mig=2)], mask=mask)

    assert [gpu.uuid for gpu in list_gpus()] == visible
    assert repr(mask) in take_inventory().remark


def test_a_lost_gpu_is_named_under_a_mask_of_uuids(install):
    install([Card(), Card(lost=True)], mask=f"{uuid(1)},{uuid(0)}")

    assert [(gpu.index, gpu.healthy) for gpu in list_gpus()] == [(1, False), (0, True)]


@pytest.mark.parametrize(
    ("status", "said"),
    [(DRIVER_NOT_LOADED, "No working NVIDIA driver.*Driver Not Loaded"), (VERSION_MISMATCH, "Reboot")],
)
def test_a_broken_driver_is_named(install, status, said):
    install(2, status=status)

    with pytest.raises(ConfigurationError, match=said):
        list_gpus()


def test_a_missing_driver_library_is_named(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()  # hides a real one
    program = "from airflow_torch.gpu.inventory import take_inventory; print(take_inventory().remark)"
    env = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}

    said = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)

    assert "No working NVIDIA driver" in said
    assert "Library Not Found" in said


def test_sparks_indices_become_uuids_where_cuda_may_count_otherwise(install):
    install(3)
    assert check_allocated_gpus(["2", "1"], GIB) == ["2", "1"]
    install([Card(), Card(name="Pretend T4"), Card()])
    assert check_allocated_gpus(["2", "1"], GIB) == [uuid(2), uuid(1)]


@pytest.mark.parametrize(
    ("addresses", "error", "said"),
    [
        (["1"], ConfigurationError, "GPU 1 is lost"),
        (["7"], ConfigurationError, "'7' .* not one of its devices"),
        (["0", uuid(0)], ConfigurationError, "one GPU twice"),
        (["2"], OutOfMemoryError, "GPU 2 has 5 GiB free and is held by process 1"),
        (["3"], ConfigurationError, "CUDA_VISIBLE_DEVICES is '0,1,2'"),
    ],
)
def test_what_spark_allocated_is_checked(install, addresses, error, said):
    install([Card(), Card(lost=True), Card(used=35 * GIB, pid=1), Card()], mask="0,1,2")

    with pytest.raises(error, match=said):
        check_allocated_gpus(addresses, 20 * GIB)
