import json
import os
import subprocess
import sys
from contextlib import contextmanager

from airflow_torch.gpu.allocated import check_allocated_gpus
from airflow_torch.gpu.inventory import list_gpus
from airflow_torch.gpu.lease import lease_gpus

GIB = 2**30
HOLDS_MEMORY = """
import json, sys, torch
held = torch.ones(2**30, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()
seen = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
print(json.dumps([[str(device.uuid), device.total_memory] for device in seen]), flush=True)
sys.stdin.read()
"""


@contextmanager
def cuda_process(devices):
    """Yields the UUID and the memory of each device that CUDA shows it."""
    with subprocess.Popen(
        [sys.executable, "-c", HOLDS_MEMORY],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(devices)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        yield json.loads(process.stdout.readline())


def leased():
    [gpu] = [gpu for gpu in list_gpus() if "test_driver" in gpu.holders]
    return gpu


def test_cuda_sees_just_the_leased_gpu_and_nvml_sees_its_user():
    with lease_gpus(1, 2 * GIB, holder="test_driver", should_stop=lambda: False, on_wait=print) as lease:
        idle = leased()
        with cuda_process(lease.devices) as [(uuid, memory)]:
            busy = leased()

    assert idle.is_mig or idle.uuid == f"GPU-{uuid}"
    assert 0.9 < memory / idle.total_memory <= 1
    assert busy.free_memory <= idle.free_memory - GIB
    assert not any("test_driver" in gpu.holders for gpu in list_gpus())


def test_an_index_from_spark_means_the_same_gpu_to_cuda(gpus):
    gpu = gpus[-1]
    with cuda_process(check_allocated_gpus([gpu.uuid if gpu.is_mig else str(gpu.index)], 2 * GIB)) as [
        (uuid, _)
    ]:
        assert gpu.is_mig or gpu.uuid == f"GPU-{uuid}"
