"""Fine-tunes a language model on two corpora, mixed 70 to 30. Needs the extra `examples`.

With no sources in the form, they are Python's reference manual and a few modules of its library. Both come
with Python, by the Python Software Foundation and under its licence. DistilGPT2 is Hugging Face's.
"""

import os
from pathlib import Path

from airflow.sdk import DAG, Asset, Param, task

from airflow_torch import PrepareOperator, RepartitionOperator, TorchrunOperator, features


@task(multiple_outputs=True)
def sources(params=None):
    """Stands in for your data lake: tables with a document in each row."""
    import inspect
    import json
    import statistics
    import textwrap
    from pydoc_data.topics import topics

    folder = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "data", "corpora").expanduser()
    texts = {
        "a": "\n\n".join(topics.values()).split("\n\n"),
        "b": "\n\n".join(map(inspect.getsource, (inspect, statistics, textwrap))).split("\n\n"),
    }
    for name in (name for name in texts if not params[name]):
        # Writing it again would make it a changed source, which is never reused.
        if not (file := folder / f"{name}.jsonl").exists():
            folder.mkdir(parents=True, exist_ok=True)
            lines = (json.dumps({"text": text}) for text in dict.fromkeys(texts[name]))
            (draft := file.with_suffix(".draft")).write_text("\n".join(lines))
            draft.replace(file)
    return {name: params[name] or str(folder / f"{name}.jsonl") for name in texts}


def corpus(title):
    description = "A path, a glob or a URI of a table with the column 'text'"
    return Param(None, type=["null", "string"], title=title, description=description)


def count(default, least, most, title, description):
    return Param(default, type="integer", minimum=least, maximum=most, title=title, description=description)


with DAG(
    "corpora",
    schedule=None,
    doc_md=__doc__,
    params={
        "a": corpus("The corpus with 70%"),
        "b": corpus("The corpus with 30%"),
        "model": Param(
            "distilbert/distilgpt2",
            type="string",
            minLength=1,
            title="Model",
            description="A name on the Hugging Face Hub, or the absolute path of a model with its tokenizer",
        ),
        "length": count(64, 8, 32_768, "Length", "Tokens in a row, up to what the model takes"),
        "steps": count(20, 1, 10**7, "Steps", "Each has 10 rows: 7 of one corpus, and 3 of the other"),
        "learning_rate": Param(
            1e-4, type="number", exclusiveMinimum=0, maximum=1, title="Learning rate", description="The peak"
        ),
        "ranks": count(2, 1, 10, "Ranks", "Training processes"),
        "use_gpus": Param(False, type="boolean", title="Use GPUs", description="One for each rank"),
    },
):
    files, packed = sources(), {}
    for name in ("a", "b"):
        documents = RepartitionOperator(
            task_id=f"repartition_{name}", source=files[name], splits={"train": 0.98, "valid": 0.02}
        )
        packed[name] = PrepareOperator(
            task_id=f"prepare_{name}",
            dataset=documents.output,
            features={
                "ids": features.Text("text", tokenizer="{{ params.model }}", pack="{{ params.length }}")
            },
        )
    TorchrunOperator(
        task_id="train",
        script="scripts/train_corpora.py",
        args=[
            "--pretrained={{ params.model }}",
            "--steps={{ params.steps }}",
            "--learning-rate={{ params.learning_rate }}",
        ],
        dataset={"a": packed["a"].output, "b": packed["b"].output},
        nproc_per_node="{{ params.ranks }}",
        gpus_per_node="{{ params.ranks if params.use_gpus else 0 }}",
        outlets=[Asset("corpora-model")],
    )
