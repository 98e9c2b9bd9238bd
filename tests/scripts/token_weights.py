"""Trains by tokens under several strategies, and compares with plain torch on all the rows."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from airflow_torch import training

STEPS, BATCHES, RANKS = 3, 2, 2
generator = torch.Generator().manual_seed(0)
ids = torch.randint(9, (STEPS, BATCHES, RANKS, 12), generator=generator)
labels = ids.roll(1, -1)
labels[torch.arange(12) >= torch.randint(1, 12, (STEPS, BATCHES, RANKS, 1), generator=generator)] = -100
labels[0, 0, 1] = labels[1, :, 0] = -100  # a batch without tokens, and a rank's whole step


def build():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).double()


reference = build()
optimizer = torch.optim.SGD(reference.parameters(), lr=0.5)
for step in range(STEPS):
    cross_entropy(reference(ids[step].flatten()), labels[step].flatten()).backward()
    torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.6)
    optimizer.step()
    optimizer.zero_grad()

for strategy in ("ddp", "fsdp"):
    with training.start(strategy=strategy) as run:
        model = run.wrap(build())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for step in range(STEPS):
            for batch in range(BATCHES):
                wanted = labels[step, batch, run.rank]
                with run.no_sync() if batch < BATCHES - 1 else nullcontext():
                    loss = cross_entropy(model(ids[step, batch, run.rank]), wanted)
                    # Rank 1 sets out only when rank 0 is through, so a blocking collective would hang.
                    takes_turns = strategy == "ddp" and batch == 0
                    if takes_turns and run.rank == 1:
                        dist.recv(torch.zeros(1), 0)
                    run.backward(loss, tokens=(wanted != -100).sum())
                    if takes_turns and run.rank == 0:
                        dist.send(torch.zeros(1), 1)
            run.step(optimizer, clip_grad_norm=0.6)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            whole = ours.full_tensor() if strategy == "fsdp" else ours
            torch.testing.assert_close(whole, theirs, rtol=0, atol=1e-12)
        print(f"{strategy} is exact")
