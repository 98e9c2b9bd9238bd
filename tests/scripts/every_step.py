"""Breaks one training at each of its steps in turn, and resumes it, all in one life of the ranks."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch import training

EPOCHS = 3


class Break(Exception):
    pass


def train(folder, break_at=None, resumes_at=None):
    os.environ.update(AIRFLOW_TORCH_OUTPUT=str(folder), AIRFLOW_TORCH_CHECKPOINTS=str(folder / "checkpoints"))
    with training.start(seed=3) as run:
        rows = run.loader("train", global_batch_size=64)
        layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1)
        model = run.wrap(nn.Sequential(*layers).double())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        assert run.resume(model=model, optimizer=optimizer, schedule=schedule, rows=rows) == resumes_at
        for _ in range(rows.epoch, EPOCHS):
            for batch in rows:
                run.backward((model(batch["x"]).squeeze(1) - batch["y"]).square().mean())
                run.step(optimizer)
                run.checkpoint(every=1)
                if run.global_step == break_at:
                    raise Break
            schedule.step()
        run.save_model(model)
    return run.global_step


os.environ.pop("AIRFLOW_TORCH_SETTINGS")
dist.init_process_group("gloo")
root = Path(sys.argv[1])
steps = train(root / "unbroken")
for step in range(1, steps + 1):
    with suppress(Break):
        train(root / str(step), break_at=step)
    dist.barrier()
    assert train(root / str(step), resumes_at=step) == steps
dist.destroy_process_group()
