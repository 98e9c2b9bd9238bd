"""The checks of `airflow-torch doctor`, and harder forms of the one that no step waits."""

import json
import time
from contextlib import contextmanager

import pytest
import torch

from airflow_torch import training
from airflow_torch.cli import gpu_checks
from airflow_torch.cli.doctor_gpus import train_on_free_gpus
from airflow_torch.rank.status import rank_status

CYCLES_A_SECOND = 2_000_000_000  # of the fastest GPUs; a slower one only sleeps longer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("DATASET", "OUTPUT", "CHECKPOINTS"):
        monkeypatch.setenv(f"AIRFLOW_TORCH_{name}", str(tmp_path / name))  # so that each is put back
    gpu_checks.write_rows(tmp_path)
    yield tmp_path
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def test_nccl_a_resume_in_bf16_fsdp_from_meta_and_a_step_on_leased_gpus():
    report = train_on_free_gpus()

    for words in (
        "nccl adds up",
        "resumes bit for bit",
        "on the meta device",
        "no call in a step waits",
    ):
        assert words in report


@contextmanager
def behind_a_busy_gpu(device):
    """torch's debug mode does not see every wait: not one for an event, for instance."""
    torch.cuda.synchronize()
    torch.cuda._sleep(4 * CYCLES_A_SECOND)
    (awake := torch.cuda.Event()).record()
    with gpu_checks.refusing_waits(device):
        yield
    assert not awake.query(), "The steps have waited for the GPU."


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "averaging"])
def test_no_step_waits_for_the_gpu(folder, strategy, monkeypatch):
    gpu_checks.check_steps(folder, strategy)
    monkeypatch.setattr("airflow_torch.training.stop_sync._MAX_STEPS", 2)
    # Few steps, since the driver makes the host wait once about 1,000 kernels are queued.
    gpu_checks.check_steps(folder, strategy, behind_a_busy_gpu, steps=8)


def test_a_strategy_that_waits_is_noticed(folder):
    with pytest.raises(RuntimeError, match="synchronizing"):
        gpu_checks.check_steps(folder, "sharing")


def test_the_phases_have_the_times_of_the_gpu_and_not_of_the_host(folder):
    """The host runs ahead, so its sleep for data costs nothing, and its exchange is only a launch."""
    with training.start() as run:
        timer = run._core.context.timer
        timer.begin()
        for _ in range(100):
            torch.cuda._sleep(CYCLES_A_SECOND // 100)
            with timer.phase("exchange"):
                torch.cuda._sleep(CYCLES_A_SECOND // 200)
            with timer.phase("data"):
                time.sleep(0.005)
    stats = rank_status.result["stats"]

    assert stats["exchange_seconds"] / stats["compute_seconds"] == pytest.approx(0.5, abs=0.2), stats
    assert stats["data_seconds"] < 0.2 * stats["compute_seconds"], stats


def test_logged_tensors_arrive_from_a_stream_of_the_scripts_own(folder):
    with training.start() as run, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES_A_SECOND // 2)
        for step in range(3):
            run.step()
            value = torch.full((1,), step, device=run.device)
            run.log(count=value, half=value.bfloat16() / 2, plain=0.25)
            value.zero_()

    assert [
        row["metrics"] for row in map(json.loads, (folder / "OUTPUT/metrics.jsonl").read_text().splitlines())
    ] == [{"count": step, "half": step / 2, "plain": 0.25} for step in range(3)]
