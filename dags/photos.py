"""Fine-tunes a pretrained ResNet on a folder of JPEGs. Needs the extras `examples` and `images`.

With no folder in the form, it draws pictures of its own. The default weights are Microsoft's, from ImageNet.
"""

import os
import random
from pathlib import Path

from airflow.sdk import DAG, Asset, Param, task

from airflow_torch import PrepareOperator, RepartitionOperator, TorchrunOperator, features

# Each class's corners and number of pictures. They are uneven, as real ones are.
SHAPES = {"circle": (60, 300), "square": (4, 100), "triangle": (3, 40)}


@task
def folder(params=None):
    """Stands in for your photos: a folder for each class."""
    if params["folder"]:
        return params["folder"]
    root = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "data", "shapes").expanduser()
    for name, (corners, pictures) in SHAPES.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for file in (root / name / f"{number}.jpg" for number in range(pictures)):
            if not file.exists():  # writing it again would make it a changed source, which is never reused
                draw(corners, random.Random(name + file.name)).save(
                    draft := file.with_suffix(".draft"), "JPEG"
                )
                draft.replace(file)
    return str(root)


def draw(corners, rng):
    from PIL import Image, ImageDraw

    dark, light = (tuple(rng.randint(least, least + 100) for _ in "rgb") for least in (0, 155))
    picture = Image.new("RGB", (200, 150), dark)
    circle = (rng.randint(85, 115), rng.randint(65, 85), rng.randint(35, 55))
    ImageDraw.Draw(picture).regular_polygon(circle, corners, rng.uniform(0, 360), fill=light)
    return picture


def count(default, least, most, title, description):
    return Param(default, type="integer", minimum=least, maximum=most, title=title, description=description)


with DAG(
    "photos",
    schedule=None,
    doc_md=__doc__,
    params={
        "folder": Param(
            None,
            type=["null", "string"],
            title="Source",
            description="A path or URI with a folder for each class, or with WebDataset's shards",
        ),
        "model": Param(
            "microsoft/resnet-50",
            type="string",
            minLength=1,
            title="Model",
            description="A ResNet's name on the Hugging Face Hub, or the absolute path of its folder",
        ),
        "size": count(64, 16, 1024, "Size", "The side of the square that the model sees. Try 224 for photos"),
        "epochs": count(4, 1, 200, "Epochs", "Passes over the training pictures"),
        "learning_rate": Param(
            3e-4, type="number", exclusiveMinimum=0, maximum=1, title="Learning rate", description="The peak"
        ),
        "ranks": count(2, 1, 16, "Ranks", "Training processes"),
        "use_gpus": Param(False, type="boolean", title="Use GPUs", description="One for each rank"),
    },
):
    pictures = RepartitionOperator(
        task_id="repartition",
        source=folder(),
        format="imagefolder",
        splits={"train": 0.8, "valid": 0.2},
        stratify="label",  # so that a rare class is in both
    )
    shards = PrepareOperator(
        task_id="prepare",
        dataset=pictures.output,
        features={
            "pixels": features.Image("content", size="{{ params.size }}"),
            "label": features.Label("label"),
        },
    )
    TorchrunOperator(
        task_id="train",
        script="scripts/train_photos.py",
        args=[
            "--pretrained={{ params.model }}",
            "--epochs={{ params.epochs }}",
            "--learning-rate={{ params.learning_rate }}",
        ],
        dataset=shards.output,
        nproc_per_node="{{ params.ranks }}",
        gpus_per_node="{{ params.ranks if params.use_gpus else 0 }}",
        outlets=[Asset("photos-model")],
    )
