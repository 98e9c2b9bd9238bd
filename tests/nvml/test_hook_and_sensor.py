import os
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowRescheduleException

from airflow_torch import GpuSensor, SparkTorchHook
from airflow_torch.cli.main import main
from airflow_torch.errors import ConfigurationError, GpusBusyError
from airflow_torch.gpu.devices import Gpu, GpuRequest, Inventory, require_gpus
from tests.support.nvml import DRIVER_NOT_LOADED, GIB, Card, uuid


def test_the_hook_lists_and_requires_this_hosts_gpus(install):
    install([Card(used=30 * GIB, pid=os.getpid()), Card(), Card(lost=True)])
    hook = SparkTorchHook()

    assert [gpu.healthy for gpu in hook.gpus()] == [True, True, False]
    assert [gpu.uuid for gpu in hook.require_gpus("1", min_memory="20GiB")] == [uuid(1)]
    with pytest.raises(GpusBusyError, match=f"GPU 0 has 10 GiB free and is held by process {os.getpid()}"):
        hook.require_gpus(2, min_memory="20GiB")
    with pytest.raises(ConfigurationError, match="GPU 2 is lost"):
        hook.require_gpus(3)


def test_without_a_driver_there_are_no_gpus_and_requiring_one_says_why(install):
    install(1, status=DRIVER_NOT_LOADED)

    assert SparkTorchHook().gpus() == []
    with pytest.raises(ConfigurationError, match="No working NVIDIA driver"):
        SparkTorchHook().require_gpus(1)


def test_gpus_of_different_hosts_do_not_add_up():
    hosts = [Inventory(host, (Gpu(host, 0, uuid(0)),)) for host in "ab"] + [Inventory("cpu-only")]

    assert [gpu.host for gpu in require_gpus(GpuRequest(1), 2, hosts)] == ["a", "b"]
    with pytest.raises(ConfigurationError, match="a has 1"):
        require_gpus(GpuRequest(2), 1, hosts)
    with pytest.raises(ConfigurationError, match=r"2 of the 3 .* cpu-only has none"):
        require_gpus(GpuRequest(1), 3, hosts)


def sense(**arguments):
    context = {"ti": SimpleNamespace(get_first_reschedule_date=lambda _: None)}
    return GpuSensor(task_id="wait", **arguments).execute(context)


def test_the_sensor_gives_its_slot_back_until_the_gpus_are_free(install):
    install([Card(used=30 * GIB, pid=1)])
    with pytest.raises(AirflowRescheduleException):
        sense(gpus_per_node="1", min_gpu_memory="20GiB")

    install(1)
    assert sense(gpus_per_node="1", min_gpu_memory="20GiB") is None


@pytest.mark.parametrize(("count", "said"), [(2, "needs 2 GPUs"), ("many", "gpus_per_node must be")])
def test_the_sensor_does_not_wait_in_vain(install, count, said):
    install(1)
    with pytest.raises(AirflowFailException, match=said):
        sense(gpus_per_node=count)


def test_doctor_fails_on_a_lost_gpu(install, tmp_path, capsys):
    install([Card(), Card(lost=True)])

    assert main(["doctor", "--workspace", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert "FAIL  gpus" in said
    assert "GPU 0: Pretend A100, 40 GiB of 40 GiB free" in said
    assert "GPU 1 is lost" in said
