"""The training library under real torchrun."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from airflow_torch.errors import DamagedDataError
from tests.support.datasets import write_dataset
from tests.support.training import Task, history, regression_dataset, regression_rows

FIT = """
    import sys, torch
    from airflow_torch import training

    with training.start(seed=0, epochs=2) as run:
        train = run.loader("train", global_batch_size=50)
        model = run.wrap(torch.nn.Linear(3, 1).double())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        seen = []
        for epoch in range(2):
            for batch in train:
                loss = (model(batch["x"]).squeeze(1) - batch["y"]).square().mean()
                run.backward(loss)
                run.step(optimizer, clip_grad_norm=5.0)
                run.log(loss=loss)
                seen.append(batch["id"])
        run.log(seen=len(ids := run.gather(torch.cat(seen))), distinct=len(ids.unique()), gap=float("nan"))
        run.save_model(model)
"""


def test_uneven_files_train_on_two_ranks_as_they_do_alone(tmp_path):
    rows = regression_rows(1011)
    (tmp_path / "data").mkdir()
    for start, count in ((0, 1000), (1000, 10), (1010, 1)):
        pq.write_table(rows.slice(start, count), tmp_path / f"data/{start}.parquet")
    task = Task(tmp_path, FIT, dataset=str(tmp_path / "data"), nproc_per_node=2)

    result = task.run()
    alone = {**os.environ, "AIRFLOW_TORCH_DATASET": str(tmp_path / "data")}
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=alone, check=True)

    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["metrics"] == {
        "loss": pytest.approx(0, abs=1e-3),
        "seen": 2022,
        "distinct": 1011,
        "gap": None,
    }
    assert [row["step"] for row in history(result)] == list(range(1, result["steps"] + 1))
    assert re.search(r"\[rank 0\] step 42 \| epoch 2/2 \| loss \S+ .* rows/s .* 0:00:00 left", task.log)
    assert len(task.lines) < 6, task.log
    assert Path(result["model_uri"]).with_name("features.json").exists()
    expected = load_file(tmp_path / "airflow-torch-output/model.safetensors")
    torch.testing.assert_close(load_file(result["model_uri"]), expected, rtol=0, atol=1e-12)


def test_a_single_row_group_trains_on_four_ranks(tmp_path):
    pq.write_table(regression_rows(203), tmp_path / "one.parquet")

    metrics = Task(tmp_path, FIT, dataset=str(tmp_path / "one.parquet"), nproc_per_node=4).run()["metrics"]

    assert (metrics["seen"], metrics["distinct"]) == (406, 203)


def test_evaluate_and_gather_count_each_row_once(tmp_path):
    rows = pa.table({"guess": [1, 1, 1, 1, 0], "label": [1] * 5})
    task = Task(
        tmp_path,
        """
        import torch
        from airflow_torch import training

        with training.start() as run:
            rows = run.loader("valid", batch_size=2, shuffle=False)
            accuracy = run.evaluate(rows, lambda b: (b["guess"] == b["label"]).double().mean())
            both = run.evaluate(rows, lambda b: {"each": b["guess"] == b["label"], "plain": 2})
            ragged = run.gather(torch.full((3 * run.rank, 2), True))
            print(accuracy, both, tuple(ragged.shape), run.gather(torch.tensor(run.rank)).tolist())
        """,
        dataset=write_dataset(tmp_path, {"valid": rows}).uri,
        nproc_per_node=2,
    )

    task.run()

    for rank in (0, 1):
        assert f"[rank {rank}] 0.8 {{'each': 0.8, 'plain': 2.0}} (3, 2) [0, 1]" in task.lines


def test_accumulation_schedulers_and_autocast_fit_the_loop(tmp_path):
    task = Task(
        tmp_path,
        """
        import contextlib, torch
        from airflow_torch import training

        with training.start() as run:
            train = run.loader("train", batch_size=5)
            model = run.wrap(torch.nn.Linear(3, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.5, 10)
            scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
            for index, batch in enumerate(train):
                with contextlib.nullcontext() if index % 2 else run.no_sync():
                    with torch.autocast("cpu", torch.bfloat16):
                        loss = (model(batch["x"].float()).squeeze(1) - batch["y"].float()).square().mean()
                    run.backward(loss / 2, scaler=scaler)
                if index % 2:
                    run.step(optimizer, clip_grad_norm=5.0, scaler=scaler)
                    schedule.step()
            first, second = run.gather(model.module.weight)
            run.log(loss=loss, apart=(first - second).abs().max(), rate=schedule.get_last_lr()[0])
        """,
        dataset=regression_dataset(tmp_path),
        nproc_per_node=2,
    )

    result = task.run()

    assert result["steps"] == 10
    assert result["metrics"] == {"loss": pytest.approx(0, abs=0.05), "apart": 0, "rate": pytest.approx(0.1)}


def test_a_damaged_shard_fails_the_task_by_name(tmp_path):
    dataset = regression_dataset(tmp_path)
    [shard] = Path(dataset, "train").iterdir()
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)

    with pytest.raises(DamagedDataError, match=shard.name):
        Task(tmp_path, FIT, dataset=dataset).run()
