"""Tells ten kinds of clothes apart, on Fashion-MNIST. The trigger form switches the training strategy."""

import gzip
import os
from pathlib import Path

from airflow.sdk import DAG, Asset, Param, task

from airflow_torch import PrepareOperator, RepartitionOperator, TorchrunOperator


@task
def to_parquet(params=None):
    """Stands in for your data lake: the images ship in a format of their own."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "data", "fashion").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for split, name in {"train": "train", "valid": "t10k"}.items():
        pixels = gzip.decompress(Path(params["folder"], f"{name}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress(Path(params["folder"], f"{name}-labels-idx1-ubyte.gz").read_bytes())
        images = [pixels[start : start + 784] for start in range(16, len(pixels), 784)]
        table, file = pa.table({"image": images, "label": list(labels[8:])}), folder / f"{split}.parquet"
        # Writing it again would make it a changed source, which is never reused.
        if not file.exists() or not pq.read_table(file).equals(table):
            pq.write_table(table, draft := file.with_suffix(".draft"))
            draft.replace(file)
    return {split: str(folder / f"{split}.parquet") for split in ("train", "valid")}


def decode(batch):  # Arrow batch -> dict of arrays
    import numpy as np

    pixels = np.frombuffer(b"".join(batch["image"].to_pylist()), np.uint8)
    return {"pixels": pixels.reshape(-1, 784), "label": batch["label"]}


def count(default, least, most, title, description):
    return Param(default, type="integer", minimum=least, maximum=most, title=title, description=description)


with DAG(
    "fashion",
    schedule=None,
    doc_md=__doc__,
    params={
        "folder": Param(
            "/usr/share/datasets/fashion-mnist",
            type="string",
            title="Source",
            description="Holds the dataset's four .gz files. Debian's dataset-fashion-mnist puts them here",
        ),
        "strategy": Param(
            "ddp",
            enum=["ddp", "averaging", "sharing", "powersgd", "fsdp", "hsdp"],
            title="Strategy",
            description="How the ranks keep their copies of the model in step",
        ),
        "epochs": count(15, 1, 200, "Epochs", "Passes over the training images"),
        "ranks": count(2, 1, 16, "Ranks", "Training processes. With GPUs, there is one for each"),
        "gpus": count(0, 0, 16, "GPUs", "With 0, training runs on the CPU"),
        "collect_stats": Param(
            False, type="boolean", title="Timeline", description="Write a timeline for Perfetto"
        ),
        "start_afresh": Param(
            False,
            type="boolean",
            title="Start afresh",
            description="Build the datasets again, even if nothing has changed",
        ),
    },
):
    reuse = "{{ not params.start_afresh }}"  # True says that decode depends only on its batch
    rows = RepartitionOperator(task_id="repartition", source=to_parquet(), reuse=reuse)
    shards = PrepareOperator(task_id="prepare", dataset=rows.output, transform=decode, reuse=reuse)
    TorchrunOperator(
        task_id="train",
        script="scripts/train_fashion.py",
        args=["--epochs", "{{ params.epochs }}"],
        dataset=shards.output,
        gpus_per_node="{{ params.gpus }}",
        nproc_per_node="{{ params.gpus or params.ranks }}",
        strategy="{{ params.strategy }}",
        collect_stats="{{ params.collect_stats }}",
        outlets=[Asset("fashion-model")],
    )
