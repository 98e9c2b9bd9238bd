"""The NER example on generated sentences, with a tiny encoder that starts from random weights."""

import itertools
import random
from importlib import import_module

import pyarrow as pa
import pytest
import torch

from airflow_torch.errors import AirflowTorchError
from airflow_torch.packaging.imports import importable
from tests.support.airflow_cli import CHECKOUT, new_home, run_dag
from tests.support.training import Task, assert_same_training, history

pytestmark = pytest.mark.slow

SCRIPTS = CHECKOUT / "dags" / "scripts"
WINDOW = 16
NOTHING = "\u200b"  # the tokenizer gives it no piece
FILLERS = ["we", "saw", "the", "near", "and", "bath"]
# Only its capital tells the town of Bath from a bath, and "annabel" has two pieces.
NAMES = [(["annabel", "lee"], "who"), (["bob"], "who"), (["new", "york"], "where"), (["Bath"], "where")]
NAMES += [([NOTHING], "blank")]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS]
VOCABULARY += ["anna", "##bel", "lee", "bob", "new", "york", "acme"]
SETTINGS = {"max_length": WINDOW, "epochs": 6, "learning_rate": 0.005, "batch_size": 16}


def example_module(name):
    with importable(SCRIPTS):
        return import_module(name)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("encoder")
    BertTokenizer(vocab={piece: index for index, piece in enumerate(VOCABULARY)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=WINDOW, **sizes)
    BertModel(config).save_pretrained(folder)
    return str(folder)


def write_conll(file, sentences, extra=""):
    """Gives the number of entities. A third of the sentences need several windows."""
    rng, lines, entities = random.Random(sentences), [], 0
    for number in range(sentences):
        for _ in range(1 if number % 3 else 12):
            words, kind = rng.choice(NAMES)
            lines += [f"{word}\tO" for word in rng.choices(FILLERS, k=rng.randint(1, 3))]
            lines += [f"{word}\t{'I' if index else 'B'}-{kind}" for index, word in enumerate(words)]
            entities += 1
        lines.append("")
    file.write_text("\n".join([*lines, extra]), encoding="utf-8")
    return entities


@pytest.fixture(scope="module")
def example(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("conll")
    entities = {
        "train": write_conll(folder / "train", 320),
        "dev": write_conll(folder / "dev", 41),
        "test": write_conll(folder / "test", 53, extra="saw\tO\nacme\tB-firm\n\n" * 5) + 5,
    }
    conf = {f"{split}_file": str(folder / split) for split in entities} | {"encoder": encoder} | SETTINGS
    run = run_dag(new_home(tmp_path_factory, CHECKOUT / "dags", env={"HF_HUB_OFFLINE": "1"}), "ner", conf)
    assert run.succeeded, run.log
    return run, entities


def test_it_learns_on_two_ranks_and_every_entity_is_scored(example):
    run, entities = example
    trained = run.results["train"]
    metrics = trained["metrics"]

    assert trained["world_size"] == 2
    assert (metrics["dev_entities"], metrics["test_entities"]) == (entities["dev"], entities["test"])
    assert metrics["dev_f1"] > 0.95
    # Training never saw the five firms, so they are missed.
    assert 0.9 < metrics["test_recall"] <= (entities["test"] - 5) / entities["test"]
    assert metrics["test_precision"] > 0.9


def test_the_dev_split_chooses_the_epoch_and_the_test_split_is_scored_once(example):
    run, _ = example
    trained = run.results["train"]
    rows = history(trained)
    by_step = {row["step"]: row["metrics"]["valid_f1"] for row in rows if "valid_f1" in row["metrics"]}
    best = max(by_step, key=by_step.get)

    assert len(by_step) == SETTINGS["epochs"]
    assert f"best checkpoint, of step {best}." in run.log
    assert trained["metrics"]["dev_f1"] == by_step[best]
    assert [row["step"] for row in rows if "test_f1" in row["metrics"]] == [trained["steps"]]


def test_a_long_sentence_goes_on_in_the_next_window_and_keeps_every_word(encoder):
    words = ["we", NOTHING, "saw", "the", "the", "Annabelbelbel", "LEE"]
    batch = pa.record_batch({"tokens": [words], "tags": [[*"OOOOO", "I-who", "I-who"]]})

    row = {
        name: rows[0] for name, rows in example_module("ner_encoding").encode(batch, encoder, 8, 2).items()
    }

    pieces = " ".join(VOCABULARY[piece] for piece in row["pieces"])
    assert pieces == "[CLS] we [UNK] saw the the anna [SEP] [CLS] ##bel lee [SEP]"
    assert row["starts"] == [1, 2, 3, 4, 5, 6, 10]
    assert row["cases"] == [0, 1, 1, 1, 1, 1, 2, 0, 0, 2, 3, 0]
    assert (row["marks"], row["types"]) == ([0, 0, 0, 0, 0, 1, 2], [*[None] * 5, "who", "who"])


def test_decoding_finds_the_best_of_all_well_formed_paths():
    scores, lengths = torch.randn(8, 4, 5, generator=torch.Generator().manual_seed(0)), [1, 2, 3, 4] * 2
    biased = scores + torch.tensor([0.5, 0, 0, 0, 0])

    paths = example_module("ner_tagger").decode(scores, torch.arange(4) < torch.tensor(lengths)[:, None], 0.5)

    for path, words, length in zip(paths.tolist(), biased.tolist(), lengths, strict=True):
        well_formed = [
            classes
            for classes in itertools.product(range(5), repeat=length)
            if all(b not in (2, 4) or a in (b - 1, b) for a, b in itertools.pairwise((0, *classes)))
        ]
        totals = {classes: sum(words[i][c] for i, c in enumerate(classes)) for classes in well_formed}
        assert tuple(path[:length]) == max(totals, key=totals.get)


@pytest.mark.parametrize(
    ("types", "window", "message"), [([], WINDOW, "no entity"), (["who"], WINDOW + 1, "takes 16 pieces")]
)
def test_a_tagger_that_cannot_work_is_refused(encoder, types, window, message):
    with pytest.raises(ValueError, match=message):
        example_module("ner_tagger").Tagger(encoder, types, window)


KILLED_ONCE = """
import os, pathlib, runpy
from airflow_torch.training import Run

step, killed = Run.step, pathlib.Path("<folder>/killed")

def step_or_die(run, *arguments, **options):
    if run.rank == 1 and run.global_step == 50 and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), 9)
    step(run, *arguments, **options)

Run.step = step_or_die
runpy.run_module("train_ner", run_name="__main__")
"""


def test_a_retry_resumes_and_ends_as_the_uninterrupted_run_did(example, encoder, tmp_path):
    results = example[0].results
    args = [
        f"--{name.replace('_', '-')}={value}" for name, value in (SETTINGS | {"encoder": encoder}).items()
    ]
    settings = {"code": str(SCRIPTS), "dataset": results["prepare"], "nproc_per_node": 2}
    task = Task(tmp_path, KILLED_ONCE, args=[*args, "--test"], **settings)

    with pytest.raises(AirflowTorchError):
        task.run()
    resumed = task.run()

    assert resumed["resumed_from"] in (20, 40)
    assert_same_training(resumed, results["train"])
