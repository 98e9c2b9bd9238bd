"""A small resumable training, which files in a control folder make misbehave."""

import argparse
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import torch
from torch import nn

from airflow_torch import training

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--every", type=int, default=2)
parser.add_argument("--dropout", type=float, default=0.3)
options = parser.parse_args()
control = Path(os.environ.get("CONTROL", "no control"))


def misbehave(run):
    """control/<rank>-<step> holds what to do there. control/pause slows every step."""
    if (control / "pause").exists():
        time.sleep(float((control / "pause").read_text() or 0.2))
    order = control / f"{run.rank}-{run.global_step}"
    if order.exists():
        code = order.read_text()
        order.unlink()
        exec(code, {"os": os, "signal": signal, "subprocess": subprocess, "time": time, "run": run})


with training.start(seed=1, epochs=options.epochs) as run:
    train = run.loader("train", global_batch_size=48)
    valid = run.loader("valid", batch_size=8, shuffle=False)
    model = run.wrap(
        nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(options.dropout), nn.Linear(8, 1)).double()
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    counted = {"epochs": 0}
    run.resume(model=model, optimizer=optimizer, schedule=schedule, data=train, counted=counted)

    def error(batch):
        return (model(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    for _ in range(train.epoch, options.epochs):
        torch.rand(1)  # as code at the top of an epoch may
        for batch in train:
            loss = error(batch)
            run.backward(loss)
            run.step(optimizer)
            run.log(loss=loss, ids=run.gather(batch["id"]).square().sum())
            run.checkpoint(every=options.every)
            print("step done", json.dumps([run.global_step, batch["id"].tolist()]))
            misbehave(run)
        schedule.step()
        counted["epochs"] += 1
        run.log(valid=run.evaluate(valid, error), epochs=counted["epochs"])
    run.save_model(model)
