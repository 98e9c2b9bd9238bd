"""The ranks' side of test_training.py. With a step as its argument, it fails there."""

import sys

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch import training

with training.start(seed=1, epochs=3) as run:
    assert run.device.type == "cuda"
    assert "nccl" in dist.get_backend_config()
    dist.all_reduce(ranks := torch.ones((), device=run.device))
    assert ranks.item() == run.world_size

    train = run.loader("train", global_batch_size=48)
    model = run.wrap(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1)).double())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    run.resume(model=model, optimizer=optimizer, data=train)
    for _ in range(train.epoch, 3):
        for batch in train:
            assert batch["x"].device == run.device
            loss = (model(batch["x"]).squeeze(1) - batch["y"]).square().mean()
            run.backward(loss)
            run.step(optimizer)
            run.log(loss=loss, rows=len(run.gather(batch["id"])))
            run.checkpoint(every=2)
            if sys.argv[1:] == [str(run.global_step)]:
                raise RuntimeError("as planned")
    run.save_model(model)
