"""Fine-tunes a ResNet on random crops, with every class as often as any other."""

import argparse

import torch
from torch.nn.functional import cross_entropy
from transformers import ResNetForImageClassification

from airflow_torch import training

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet, as the pretrained weights expect


def main(pretrained, epochs, learning_rate):
    with training.start(seed=0, epochs=epochs) as run:
        train = run.loader("train", global_batch_size=32, augment=True, balance="label")
        valid = run.loader("valid", batch_size=64, shuffle=False)
        classes = len(train.features["label"].classes)
        network = ResNetForImageClassification.from_pretrained(
            pretrained, num_labels=classes, ignore_mismatched_sizes=True
        )
        model = run.wrap(network.train())
        optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train))
        run.resume(model=model, optimizer=optimizer, schedule=schedule, data=train)
        mean, std = (torch.tensor(values, device=run.device)[:, None, None] for values in (MEAN, STD))

        def scores(batch):
            return model((batch["pixels"] / 255 - mean) / std).logits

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
    parser.add_argument("--pretrained", default="microsoft/resnet-50")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    main(**vars(parser.parse_args()))
