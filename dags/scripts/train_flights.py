"""Learns which flights arrive late. Runs under torchrun, or alone with AIRFLOW_TORCH_DATASET set."""

import argparse

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from airflow_torch import training


class DelayNet(nn.Module):
    def __init__(self, features, size=12):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(n, size) for n in features["categories"].cardinalities)
        width = features["numbers"].width + size * len(self.embeddings)
        self.layers = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, batch):
        embedded = [embed(batch["categories"][:, i]) for i, embed in enumerate(self.embeddings)]
        return self.layers(torch.cat([batch["numbers"], *embedded], dim=1)).squeeze(1)


def chance_of_delay(model, batch):
    return {"chance_of_delay": model(batch).sigmoid()}


def auc(scores, labels):
    """The chance that a late flight scores above a punctual one. A tie counts half."""
    late, punctual = scores[labels == 1], scores[labels == 0].sort().values
    beaten = torch.searchsorted(punctual, late) + torch.searchsorted(punctual, late, right=True)
    return beaten.sum().item() / (2 * len(late) * len(punctual))


def main(epochs, learning_rate):
    with training.start(seed=0, epochs=epochs) as run:
        train = run.loader("train", global_batch_size=2048)
        valid = run.loader("valid", batch_size=8192, shuffle=False)
        model = run.wrap(DelayNet(train.features))
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, epochs * len(train))
        run.resume(model=model, optimizer=optimizer, schedule=schedule, data=train)

        for _ in range(train.epoch, epochs):
            for batch in train:
                loss = binary_cross_entropy_with_logits(model(batch), batch["late"])
                run.backward(loss)
                run.step(optimizer, clip_grad_norm=1.0)
                schedule.step()
                run.log(loss=loss)
                run.checkpoint(every=100)

            with torch.no_grad():
                scored = run.gather(torch.cat([torch.stack([model(b), b["late"]], dim=1) for b in valid]))
            run.log(valid_auc=auc(*scored.unbind(dim=1)))
        run.save_model(model, build=DelayNet, predict=chance_of_delay)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    main(**vars(parser.parse_args()))
