"""Fine-tunes a ResNet on random crops, with every class as often as any other."""

import argparse

import torch
from torch.nn.functional import cross_entropy
from transformers import ResNetForImageClassification

from airflow_torch import training

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet, as the pretrained weights expect


def scores(model, batch):
    # Channel by channel, since making a tensor of the numbers would wait for the GPU.
    channels = zip(batch["pixels"].unbind(dim=1), MEAN, STD, strict=True)
    return model(torch.stack([(one / 255 - mean) / std for one, mean, std in channels], dim=1)).logits


def classify(model, batch, classes):
    confidence, best = scores(model, batch).softmax(dim=1).max(dim=1)
    return {"predicted": [classes[index] for index in best.tolist()], "confidence": confidence}


def main(pretrained, epochs, learning_rate):
    with training.start(seed=0, epochs=epochs) as run:
        train = run.loader("train", global_batch_size=32, augment=True, balance="label")
        valid = run.loader("valid", batch_size=64, shuffle=False)
        classes = list(train.features["label"].classes)
        network = ResNetForImageClassification.from_pretrained(
            pretrained, num_labels=len(classes), ignore_mismatched_sizes=True
        )
        model = run.wrap(network.train())
        optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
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
        # A Hugging Face model needs no build.
        run.save_model(model, predict=classify, predict_kwargs={"classes": classes})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="microsoft/resnet-50")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    main(**vars(parser.parse_args()))
