"""Fine-tunes an encoder to find entities, and keeps the epoch with the best entity F1 on the dev split."""

import argparse

import torch
from ner_entities import Score, score
from ner_tagger import Tagger, decode, is_filled
from torch.nn.functional import cross_entropy
from transformers import get_linear_schedule_with_warmup

from airflow_torch import training

# A tagger says O too readily for names that it has never seen. The dev split chooses the correction.
OUTSIDE_BIASES = [-half / 2 for half in range(11)]


@torch.no_grad()
def evaluate(run, model, loader, biases):
    """A Score for each bias, over the sentences of all ranks."""
    tagger, counts = model.module, torch.zeros(len(biases), 3, dtype=torch.int64)
    model.eval()
    for batch in loader:
        scores, filled = model(batch), is_filled(batch, "starts")
        gold = tagger.spelled(tagger.gold(batch), batch)
        guesses = (tagger.spelled(decode(scores, filled, bias), batch) for bias in biases)
        counts += torch.tensor([score(gold, guess) for guess in guesses])
    model.train()
    return [Score(*row) for row in run.gather(counts[None]).sum(dim=0).tolist()]


def report(run, name, found):
    values = {"f1": found.f1, "precision": found.precision, "recall": found.recall, "entities": found.gold}
    run.log(**{f"{name}_{key}": value for key, value in values.items()})


def new_optimizer(tagger, learning_rate):
    """The weights that start from nothing learn faster than the pretrained ones."""
    pretrained = set(tagger.network.base_model.parameters())
    trained = [weights for weights in tagger.parameters() if weights.requires_grad]
    old, new = [w for w in trained if w in pretrained], [w for w in trained if w not in pretrained]
    return torch.optim.AdamW([{"params": old}, {"params": new, "lr": 5 * learning_rate}], learning_rate)


def main(encoder, max_length, epochs, learning_rate, batch_size, test):
    with training.start(seed=0, epochs=epochs) as run:
        train = run.loader("train", global_batch_size=batch_size, bucket_by="pieces")
        valid = run.loader("valid", global_batch_size=2 * batch_size, bucket_by="pieces")

        def build(features):
            return Tagger(encoder, features["types"].vocabulary, max_length)

        tagger = build(train.features)
        model = run.wrap(tagger)
        optimizer, steps = new_optimizer(tagger, learning_rate), epochs * len(train)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        run.resume(model=model, optimizer=optimizer, schedule=schedule, data=train)

        for _ in range(train.epoch, epochs):
            for batch in train:
                words = is_filled(batch, "starts")
                # A mean over sentences, not words, since run.backward weights each rank by its rows.
                loss = cross_entropy(model(batch)[words], tagger.gold(batch)[words], reduction="sum")
                run.backward(loss := loss / len(words))
                run.step(optimizer, clip_grad_norm=1.0)
                schedule.step()
                run.log(loss=loss)
                run.checkpoint(every=500)

            scores = dict(zip(OUTSIDE_BIASES, evaluate(run, model, valid, OUTSIDE_BIASES), strict=True))
            bias = max(scores, key=lambda bias: scores[bias].f1)
            tagger.outside_bias.fill_(bias)
            run.log(valid_f1=scores[bias].f1)
            run.checkpoint(keep=1, best="valid_f1", mode="max")

        if epochs:
            run.restore_best()
        run.save_model(model, build=build)
        run.log(outside_bias=(bias := tagger.outside_bias.item()))
        report(run, "dev", *evaluate(run, model, valid, [bias]))
        if test:
            held_out = run.loader("test", global_batch_size=2 * batch_size, bucket_by="pieces")
            report(run, "test", *evaluate(run, model, held_out, [bias]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", required=True, help="the one that the dataset was prepared with")
    parser.add_argument("--max-length", type=int, required=True, help="as the dataset was prepared")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--test", action=argparse.BooleanOptionalAction, help="score the split 'test'")
    main(**vars(parser.parse_args()))
