"""Learns Fashion-MNIST. Nothing here names a strategy: the operator chooses it."""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from airflow_torch import training


def main(epochs):
    with training.start(seed=0, epochs=epochs) as run:
        train = run.loader("train", global_batch_size=256)
        valid = run.loader("valid", batch_size=2048, shuffle=False)
        model = run.wrap(nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)))
        optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train))
        run.resume(model=model, optimizer=optimizer, schedule=schedule, data=train)

        def scores(batch):
            return model(batch["pixels"] / 255 - 0.29)  # the mean pixel

        for _ in range(train.epoch, epochs):
            for batch in train:
                loss = cross_entropy(scores(batch), batch["label"])
                run.backward(loss)
                run.step(optimizer)
                schedule.step()
                run.log(loss=loss)
                run.checkpoint(every=500)
            run.log(accuracy=run.evaluate(valid, lambda batch: scores(batch).argmax(1) == batch["label"]))
        run.save_model(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    main(**vars(parser.parse_args()))
