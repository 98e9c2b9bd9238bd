"""Learns Fashion-MNIST. Nothing here names a strategy: the operator chooses it."""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from airflow_torch import training


def network(features):
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def scores(model, batch):
    return model(batch["pixels"] / 255 - 0.29)  # the mean pixel


def main(epochs):
    with training.start(seed=0, epochs=epochs) as run:
        train = run.loader("train", global_batch_size=256)
        valid = run.loader("valid", batch_size=2048, shuffle=False)
        model = run.wrap(network(train.features))
        optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train))
        run.resume(model=model, optimizer=optimizer, schedule=schedule, data=train)

        for _ in range(train.epoch, epochs):
            for batch in train:
                loss = cross_entropy(scores(model, batch), batch["label"])
                run.backward(loss)
                run.step(optimizer)
                schedule.step()
                run.log(loss=loss)
                run.checkpoint(every=500)
            run.log(accuracy=run.evaluate(valid, lambda b: scores(model, b).argmax(1) == b["label"]))
        run.save_model(model, build=network, predict=scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    main(**vars(parser.parse_args()))
