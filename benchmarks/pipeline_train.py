"""Our side of the pipeline benchmark."""

import torch

from airflow_torch import training

with training.start(epochs=10) as run:
    rows = run.loader("train", batch_size=1024)
    model = run.wrap(torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        for batch in rows:
            run.backward(
                torch.nn.functional.binary_cross_entropy_with_logits(model(batch["x"]).squeeze(1), batch["y"])
            )
            run.step(optimizer)
