"""Samples of training code, run in this process as one rank."""

import json

import pytest
import torch
from safetensors.torch import load_file

from airflow_torch import training
from tests.docs.stage import trips

samples = pytest.mark.samples


@samples("training#writing-a-training-script")
def test_the_loop_learns_and_saves(stage, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_DATASET", stage.prepared_trips()["uri"])
    stage.run()

    output = stage.folder / "airflow-torch-output"
    history = [json.loads(line)["metrics"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    first, second, third = (row["valid_loss"] for row in history if "valid_loss" in row)
    assert first > second > third
    assert load_file(output / "model.safetensors")["weight"].shape == (1, 2)


@samples("training#accumulation-schedulers-and-autocast")
def test_accumulation_steps_once_in_four_batches(stage):
    dataset = stage.prepared_trips()
    with training.start() as run:
        train = run.loader(dataset=dataset, batch_size=15)
        model = run.wrap(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.4)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        run.resume(model=model, optimizer=optimizer, data=train)

        def error(batch):
            return (model(batch["x"]).squeeze(1) - batch["y"]).square().mean()

        given = {"optimizer": optimizer, "schedule": schedule, "scaler": torch.amp.GradScaler("cpu", 16)}
        stage.run(run=run, train=train, error=error, **given)

        assert (len(train), run.global_step, schedule.last_epoch) == (40, 10, 10)
        assert run.evaluate(train, error) < 0.01


@samples("training#the-loader")
def test_a_loop_over_plain_parquet(stage, capsys):
    stage.write("data/trips.parquet", trips(1024))
    stage.run()

    assert capsys.readouterr().out.splitlines() == ["torch.Size([256])"] * 12


@samples("training#a-loader-of-your-own")
def test_a_loader_of_ones_own_resumes(stage, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_CHECKPOINTS", str(stage.folder / "checkpoints"))
    loader_class, seen = stage.run()["Batches"], []
    for _ in range(2):
        with training.start() as run:
            data, model = loader_class(torch.arange(3.0).split(1)), run.wrap(torch.nn.Linear(1, 1))
            run.resume(model=model, data=data)
            batch = next(iter(data))
            seen.append(batch.item())
            run.backward(model(batch).sum())
            run.step(torch.optim.SGD(model.parameters()))
            run.checkpoint()

    assert seen == [0, 1]
