"""Learns how many minutes a flight spends in the air. Each day's training goes on from `start_from`."""

import torch
from torch import nn
from torch.nn.functional import l1_loss

from airflow_torch import training

EPOCHS = 2


class AirTimeNet(nn.Module):
    """Minutes for the distance, and some more or fewer for each airline and airport."""

    def __init__(self, features):
        super().__init__()
        self.numbers = nn.Linear(features["numbers"].width, 1)
        self.extras = nn.ModuleList(nn.Embedding(n, 1) for n in features["categories"].cardinalities)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, batch):
        extras = sum(embed(batch["categories"][:, i]) for i, embed in enumerate(self.extras))
        return (120 + self.numbers(batch["numbers"]) + extras).squeeze(1)


if __name__ == "__main__":
    with training.start(seed=0, epochs=EPOCHS) as run:
        train = run.loader("train", global_batch_size=256)
        model = run.wrap(AirTimeNet(train.features))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.7)
        run.resume(model=model, optimizer=optimizer, data=train)

        for _ in range(train.epoch, EPOCHS):
            for batch in train:
                loss = l1_loss(model(batch), batch["air_time"])  # which a few wild labels hardly sway
                run.backward(loss)
                run.step(optimizer)
                run.log(loss=loss)
                run.checkpoint(every=100)
        run.save_model(model, build=AirTimeNet)
