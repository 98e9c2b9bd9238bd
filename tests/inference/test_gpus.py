"""On a pretend driver and a torch without CUDA, scoring gets as far as choosing its device."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from airflow_torch.gpu.devices import Gpu
from airflow_torch.inference import devices
from tests.support.airflow_cli import CHECKOUT
from tests.support.nvml import GIB, Card, pretend_gpus, uuid

SCRIPT = """
import sys
from pathlib import Path
import pyarrow.parquet as pq
from airflow_torch.gpu.inventory import list_gpus
from tests.support.predict import NEW, FareNet, fare_model, predict

folder = Path(sys.argv[1])
pq.write_table(NEW, source := folder / "new.parquet")
try:
    model = fare_model(folder)[0]
    predict(folder, model=model, build=FareNet, source=source, gpus_per_node=1, min_gpu_memory="20GiB")
except Exception as error:
    print(error)
print("taken", [gpu.taken for gpu in list_gpus()])
"""


@pytest.mark.slow
def test_the_leased_gpu_reaches_the_worker_and_is_given_back(tmp_path):
    env = {**os.environ, **pretend_gpus(tmp_path / "driver", [Card(used=30 * GIB), Card()])}
    command = [sys.executable, "-c", SCRIPT, tmp_path]

    output = subprocess.check_output(command, cwd=CHECKOUT, env=env, text=True)

    assert f"given the GPU {uuid(1)}" in output
    assert "taken [False, False]" in output


def test_a_gpu_is_found_by_its_uuid_where_cuda_counts_otherwise(monkeypatch):
    monkeypatch.setattr(
        devices, "read_gpus", lambda host: [Gpu(host, index, uuid(index)) for index in range(3)]
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    visible = [SimpleNamespace(uuid=uuid(index).removeprefix("GPU-")) for index in (2, 0)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", visible.__getitem__)

    assert [devices.cuda_device(entry).index for entry in ("0", "2", uuid(0))] == [1, 0, 1]
