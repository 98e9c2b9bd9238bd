"""Fine-tunes a language model on a mix of two packed corpora, and scores it on each, before and after."""

import argparse

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from airflow_torch import training

MIX = {"a": 0.7, "b": 0.3}


def summed_loss(model, batch):
    """For each row, its loss and the number of tokens in that. A document's first cannot be predicted."""
    ids, positions = batch["ids"], batch["ids_positions"]
    # Without a cache, the positions keep each document's attention to itself.
    logits = model(ids, position_ids=positions, use_cache=False).logits
    labels = ids.masked_fill(positions == 0, -100).roll(-1, dims=1)
    losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(ids)
    return {"loss": losses.sum(dim=1), "tokens": (labels != -100).sum(dim=1)}


def report(run, model, prefix):
    for name in MIX:
        valid = run.loader("valid", dataset=name, batch_size=4, shuffle=False)
        means = run.evaluate(valid, lambda batch: summed_loss(model, batch))
        run.log(**{f"{prefix}_{name}": means["loss"] / means["tokens"]})


def main(pretrained, steps, learning_rate):
    with training.start(seed=0) as run:
        train = run.loader("train", global_batch_size=10, mix=MIX)
        model = run.wrap(AutoModelForCausalLM.from_pretrained(pretrained).train())
        optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        run.resume(model=model, optimizer=optimizer, schedule=schedule, data=train)
        if not run.global_step:
            report(run, model, "pretrained_loss")

        while run.global_step < steps:
            for batch in train:
                sums = summed_loss(model, batch)
                tokens = sums["tokens"].sum()
                run.backward(loss := sums["loss"].sum() / tokens, tokens=tokens)
                run.step(optimizer, clip_grad_norm=1.0)
                schedule.step()
                run.log(loss=loss)
                run.checkpoint(every=500)
                if run.global_step == steps:
                    break
        report(run, model, "valid_loss")
        run.save_model(model, predict=summed_loss)  # a Hugging Face model needs no build


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="distilbert/distilgpt2", help="whose tokenizer prepare used")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    main(**vars(parser.parse_args()))
