"""Checkpoints and resume under the operator."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from airflow_torch.errors import SignalError, UserCodeError
from tests.support.training import (
    SCRIPTS,
    Task,
    assert_same_training,
    plant,
    resumable_task,
)
from tests.support.unbroken import FIXTURES

KILL = "run._checkpoints.manager.wait(); os.kill(os.getpid(), signal.SIGKILL)"


dataset, unbroken = FIXTURES


def test_retries_end_bit_for_bit_where_an_unbroken_run_does(tmp_path, dataset, unbroken):
    task = resumable_task(tmp_path, dataset)
    plant(tmp_path, 1, 7, KILL)
    plant(tmp_path, 1, 10, "raise ValueError('again')")

    with pytest.raises(SignalError, match=r"Rank 1 on .* SIGKILL"):
        task.run()
    with pytest.raises(UserCodeError, match="again"):
        task.run()
    assert "Resumed from the checkpoint of step 6" in task.log
    newest = max(tmp_path.rglob("*-step-10/shared.pt"))
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    result = task.run()

    assert "WARNING: The checkpoint of step 10 is damaged" in task.log
    assert result["resumed_from"] == 8
    assert_same_training(result, unbroken)
    kept = sorted(folder.name.rpartition("-")[2] for folder in Path(result["uri"], "checkpoints").iterdir())
    assert kept == ["10", "12", "14"]


def test_max_restarts_resumes_inside_a_try(tmp_path, dataset, unbroken):
    task = resumable_task(tmp_path, dataset, max_restarts=1)
    plant(tmp_path, 1, 7, "raise ValueError('once')")

    result = task.run()

    assert "restarting the ranks" in task.log
    assert "raised ValueError: once" in task.log.partition("restarting the ranks")[2]
    assert result["resumed_from"] == 6
    assert_same_training(result, unbroken)


def test_sigterm_to_one_rank_saves_on_all_and_is_no_success(tmp_path, dataset):
    task = resumable_task(tmp_path, dataset, args=["--every", 1000])
    plant(tmp_path, 1, 2, "os.kill(os.getpid(), signal.SIGTERM)")

    with pytest.raises(SignalError, match="SIGTERM"):
        task.run()

    assert "saved a last checkpoint at step" in task.log
    [checkpoint] = tmp_path.rglob("checkpoints/*")
    assert len(list(checkpoint.glob("rank-*-of-2.json"))) == 2


@pytest.mark.slow
def test_a_resume_at_three_ranks_and_at_one_sees_the_same_rows(tmp_path, dataset):
    arguments = {"args": ["--dropout", 0, "--every", 1]}
    whole = resumable_task(tmp_path / "whole", dataset, **arguments)
    expected = whole.run()
    task = resumable_task(tmp_path / "broken", dataset, **arguments)
    seen = []

    for ranks, step in ((2, 3), (3, 8)):
        for rank in range(ranks):
            plant(task.folder, rank, step, "raise ValueError")
        with pytest.raises(UserCodeError):
            task.run(nproc_per_node=ranks)
        seen += rows_by_step(task)
    result = task.run(nproc_per_node=1)

    assert result["resumed_from"] == 8
    assert sorted(seen + rows_by_step(task)) == sorted(rows_by_step(whole))
    assert_same_training(result, expected, tolerance=1e-9)


def rows_by_step(task):
    steps = [json.loads(line.partition("step done")[2]) for line in task.lines if "step done" in line]
    return [(step, row) for step, rows in steps for row in rows]


def test_a_run_can_start_from_an_earlier_model(tmp_path, dataset, unbroken):
    task = resumable_task(tmp_path, dataset, start_from=unbroken, args=["--epochs", 0], nproc_per_node=1)

    result = task.run()

    torch.testing.assert_close(
        load_file(result["model_uri"]), load_file(unbroken["model_uri"]), rtol=0, atol=0
    )


def test_a_resume_at_every_step_gives_the_same_weights(tmp_path, dataset):
    script = str(SCRIPTS / "every_step.py")
    Task(tmp_path, script=script, args=[tmp_path / "runs"], dataset=dataset, nproc_per_node=2).run()

    expected = load_file(tmp_path / "runs/unbroken/model.safetensors")
    for step in range(1, 13):
        weights = load_file(tmp_path / f"runs/{step}/model.safetensors")
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
