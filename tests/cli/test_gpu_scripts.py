"""What `make test-gpu`, `make bench-gpu` and the doctor run on a GPU, run small on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from airflow_torch.cli.doctor_gpus import run_checks
from airflow_torch.errors import ConfigurationError

ONLY_THE_RUNTIME = """
import runpy, sys
sys.modules.update(airflow=None, pyspark=None, pytest=None)
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def output_of(*arguments):
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, *arguments], cwd=root, text=True)


def test_the_doctors_trainings_pass_on_two_ranks():
    assert run_checks(2, {}).splitlines() == [
        "gloo adds up across the ranks",
        "a training in bf16 resumes bit for bit",
        "FSDP trains and saves a model that was built on the meta device",
        "steps run on the CPU",
    ]


def test_a_training_that_fails_is_reported_with_its_error():
    with pytest.raises(ConfigurationError, match=r"(?s)The next check failed.*no-such-interface"):
        run_checks(1, {"GLOO_SOCKET_IFNAME": "no-such-interface"})


def test_the_gpu_benchmark_runs_with_only_the_runtime():
    lines = output_of("-c", ONLY_THE_RUNTIME, "--small").splitlines()[-6:]

    names = ["mlp", "resnet", "gpt", "bare copy", "dcp.async_save", "run.checkpoint"]
    assert [line.partition(":")[0] for line in lines] == names


def test_the_step_benchmark_runs():
    assert "ranks 1, ours: " in output_of("-m", "benchmarks.step", "--ranks=1", "--rounds=1")
