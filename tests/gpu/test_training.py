import logging
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

from airflow_torch.errors import UserCodeError
from airflow_torch.gpu.inventory import list_gpus
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.launcher import LaunchRequest
from airflow_torch.launch.registry import open_monitor
from airflow_torch.launch.resume import begin_attempt
from airflow_torch.launch.task import JobWatcher
from airflow_torch.node.job import JobSpec, Program
from airflow_torch.packaging.bundle import pack_files
from airflow_torch.reports.training import TrainingReport
from airflow_torch.settings.environment import UNNAMED, RunSettings
from airflow_torch.storage.location import Location
from airflow_torch.training import Loader
from airflow_torch.workspace.layout import JOB_FOLDER, MODEL_NAME
from tests.support.datasets import write_dataset

SCRIPT = Path(__file__).with_name("on_device.py")


@pytest.fixture
def dataset(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    packed = pa.FixedSizeListArray.from_arrays(pa.array(x.ravel()), 3)
    table = pa.table({"id": np.arange(200), "x": packed, "y": x @ [1.0, -2.0, 0.5]})
    return write_dataset(tmp_path / "data", {"train": table}).uri


def train(folder, dataset, count, *args):
    """One try, as TorchrunOperator makes it. Returns the result and the weights."""
    this = begin_attempt(Location.parse(folder), {}, 30)
    program = Program("script", str(SCRIPT), str(SCRIPT.parent), args=list(args))
    job = JobSpec(
        name="test_training",
        process_tag=this.process_tag,
        try_folder=this.folder.uri,
        settings=RunSettings(
            this.run_folder.uri, this.output.uri, this.checkpoints.uri, this.number, use_gpus=True
        ),
        program=program,
        events=(this.folder / JOB_FOLDER).uri,
        datasets={UNNAMED: dataset} if dataset else {},
        hang_timeout=300,
        nproc_per_node=count,
        gpus_per_node=count,
    )
    record = JobRecord("local", {}, "", 0, 1, count, 30, None, None, str(SCRIPT), False, False, None)
    watcher = JobWatcher(1, None, logging.getLogger(__name__), TrainingReport(), None, dict)
    with closing(open_monitor(record, this, watcher)) as monitor:
        bundle = pack_files([SCRIPT], program.base)
        monitor.launcher.submit(LaunchRequest(job, bundle, None, {}, [], None, None, lambda: None))
        while not monitor.poll():
            time.sleep(monitor.pause)
    result = monitor.result()
    return result, load_file((this.output / MODEL_NAME).uri)


def test_nccl_training_resumes_to_the_weights_of_an_unbroken_run(tmp_path, dataset, gpus):
    count = 1 if any(gpu.is_mig for gpu in gpus) else min(len(gpus), 2)
    _, expected = train(tmp_path / "unbroken", dataset, count)

    with pytest.raises(UserCodeError, match="as planned"):
        train(tmp_path / "broken", dataset, count, "9")
    result, weights = train(tmp_path / "broken", dataset, count)

    assert result["steps"] == 15
    assert result["resumed_from"] in (6, 8)  # the last checkpoint may not have been whole
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)
    assert not any("test_training" in gpu.holders for gpu in list_gpus())


def test_batches_on_the_device_equal_those_on_the_cpu_even_when_kept(dataset):
    on_cpu, on_gpu = (
        list(Loader(dataset, "train", batch_size=7, seed=3, prefetch=2, device=device))
        for device in ("cpu", "cuda")
    )

    assert all(tensor.is_cuda for batch in on_gpu for tensor in batch.values())
    assert sum(len(batch["id"]) for batch in on_gpu) == 200
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=0, check_device=False)
