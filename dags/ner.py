"""Finds named entities: fine-tunes a pretrained encoder on CoNLL files with BIO tags. Needs transformers."""

from datetime import timedelta

from airflow.sdk import DAG, Asset, Param, task

from airflow_torch import PrepareOperator, RepartitionOperator, TorchrunOperator, features


@task
def files(params=None):
    named = {"train": params["train_file"], "valid": params["dev_file"], "test": params["test_file"]}
    return {split: file for split, file in named.items() if file}


def tokenize(batch, encoder, max_length, pieces_per_word):  # Arrow batch -> dict of arrays
    from ner_encoding import encode  # from the folder in `code`

    return encode(batch, encoder, int(max_length), int(pieces_per_word))


def path(default, title, description):
    return Param(default, type="string", minLength=1, title=title, description=description)


def count(default, least, most, title, description):
    return Param(default, type="integer", minimum=least, maximum=most, title=title, description=description)


with DAG(
    "ner",
    schedule=None,
    doc_md=__doc__,
    default_args={"retries": 1, "retry_delay": timedelta(seconds=10)},
    params={
        "train_file": path("/data/ner/train.conll", "Training file", "CoNLL, as a path, a glob or a URI"),
        "dev_file": path("/data/ner/dev.conll", "Dev file", "Chooses the best epoch and the bias against O"),
        "test_file": Param(
            None,
            type=["null", "string"],
            title="Test file",
            description="Scored once, at the end. Leave it empty while you tune",
        ),
        "encoder": path(
            "sentence-transformers/all-MiniLM-L6-v2",
            "Encoder",
            "A name on the Hugging Face Hub, or the absolute path of a folder with a model and its tokenizer",
        ),
        "start_from": Param(
            None,
            type=["null", "string"],
            title="Earlier model",
            description="The model_uri of a run with the same encoder and entity types",
        ),
        "epochs": count(4, 0, 100, "Epochs", "With 0, the earlier model is only scored"),
        "learning_rate": Param(
            2e-4,
            type="number",
            exclusiveMinimum=0,
            maximum=1,
            title="Learning rate",
            description="The peak. Try 5e-5 for an encoder of BERT's size",
        ),
        "batch_size": count(32, 1, 4096, "Batch size", "Sentences in a step, on all ranks together"),
        "max_length": count(128, 8, 512, "Window", "The encoder reads a longer sentence in several windows"),
        "pieces_per_word": count(4, 1, 100, "Pieces of a word", "A longer word, such as a URL, is cut"),
        "ranks": count(2, 1, 16, "Ranks", "Training processes"),
        "use_gpus": Param(False, type="boolean", title="Use GPUs", description="One for each rank"),
    },
):
    sentences = RepartitionOperator(task_id="repartition", source=files(), format="conll")
    shards = PrepareOperator(
        task_id="prepare",
        dataset=sentences.output,
        code="scripts",
        transform=tokenize,
        transform_kwargs={
            "encoder": "{{ params.encoder }}",
            "max_length": "{{ params.max_length }}",
            "pieces_per_word": "{{ params.pieces_per_word }}",
        },
        features={
            **{name: features.Column(name) for name in ("pieces", "cases", "starts", "marks")},
            # Not Label, which would refuse a type that only the dev or test file has.
            "types": features.Tokens("types"),
        },
        # True for a name on the Hub. A folder's tokenizer may have been edited.
        reuse="{{ not params.encoder.startswith('/') }}",
    )
    TorchrunOperator(
        task_id="train",
        code="scripts",
        script="scripts/train_ner.py",
        args=[
            "--encoder={{ params.encoder }}",
            "--max-length={{ params.max_length }}",
            "--epochs={{ params.epochs }}",
            "--learning-rate={{ params.learning_rate }}",
            "--batch-size={{ params.batch_size }}",
            "{{ '--test' if params.test_file else '--no-test' }}",
        ],
        dataset=shards.output,
        start_from="{{ params.start_from or '' }}",
        nproc_per_node="{{ params.ranks }}",
        gpus_per_node="{{ params.ranks if params.use_gpus else 0 }}",
        outlets=[Asset("ner-model")],
    )
