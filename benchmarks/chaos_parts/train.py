"""A small training with dropout and a schedule. Rank 0 tells its step through a file."""

import os
from pathlib import Path

import torch
from torch import nn

from airflow_torch import training

EPOCHS = 3

with training.start(seed=0, epochs=EPOCHS) as run:
    rows = run.loader("train", global_batch_size=256)
    valid = run.loader("valid", batch_size=1024, shuffle=False)
    layers = nn.Linear(4, 384), nn.Tanh(), nn.Dropout(0.2), nn.Linear(384, 384), nn.Tanh(), nn.Linear(384, 1)
    model = run.wrap(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run.resume(model=model, optimizer=optimizer, schedule=schedule, data=rows)

    def error(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return (model(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    for _ in range(rows.epoch, EPOCHS):
        for batch in rows:
            loss = error(batch)
            run.backward(loss)
            run.step(optimizer)
            run.log(loss=loss)
            run.checkpoint(every=10)
            if run.rank == 0:
                with Path(os.environ["CHAOS_STEPS"]).open("a") as steps:
                    print(run.global_step, file=steps)
        schedule.step()
        run.log(valid=run.evaluate(valid, error))
    run.save_model(model)
