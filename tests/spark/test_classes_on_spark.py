"""`stratify`, and folders of pictures, through a real Spark."""

import os
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import open_dataset
from airflow_torch.errors import DataError
from airflow_torch.spark.repartition import stratify
from tests.sources.test_images import tar, written
from tests.support.spark import repartition, spark  # noqa: F401

on_spark = pytest.mark.usefixtures("spark")
SPLITS = {"valid": 0.1, "train": 0.7, "test": 0.2}


def stored(folder, **columns):
    pq.write_table(pa.table(columns), folder / "rows.parquet")
    return folder / "rows.parquet"


def splits_of(result):
    return {split: open_dataset(result).to_arrow(split).to_pydict() for split in result["rows"]}


@on_spark
def test_each_class_keeps_its_share_and_the_seed_decides_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(stratify, "_PART_ROWS", 2000)
    sizes = {"large": 5000, "rare": 10, None: 30, "": 20, "alone": 1, **{f"s{n}": 4 for n in range(300)}}
    labels = list(Counter(sizes).elements())
    source = stored(tmp_path, id=range(len(labels)), **{"a.label": labels})
    arguments = {"source": source, "splits": SPLITS, "stratify": "a.label", "reuse": False}

    found = splits_of(repartition(tmp_path / "w", **arguments))

    assert list(found["train"]) == ["id", "a.label"]
    assert sorted(id_ for rows in found.values() for id_ in rows["id"]) == list(range(len(labels)))
    assert set(found["train"]["a.label"]) == set(sizes)
    for split, share in SPLITS.items():
        counts = Counter(found[split]["a.label"])
        assert all(abs(counts[name] - share * size) < 1 + size // 2000 for name, size in sizes.items())
        assert sum(counts[f"s{n}"] for n in range(300)) == pytest.approx(1200 * share, rel=0.2)
    assert splits_of(repartition(tmp_path / "w", **arguments)) == found
    other = splits_of(repartition(tmp_path / "w", seed=1, shuffle=False, **arguments))["valid"]["id"]
    assert other == sorted(other) != sorted(found["valid"]["id"])


@on_spark
def test_with_a_key_each_classs_keys_are_divided(tmp_path):
    user = np.repeat(np.arange(200), 5)
    is_fraud = (user < 10) & (np.arange(1000) % 5 == 0)
    source = stored(tmp_path, fraud=is_fraud, user=pa.array(user, mask=user == 199))
    arguments = {"source": source, "splits": SPLITS, "stratify": "fraud", "key": "user"}

    found = splits_of(repartition(tmp_path / "w", refine=lambda rows: rows, reuse=True, **arguments))

    assert [(len(set(rows["user"])), len(rows["user"]), sum(rows["fraud"])) for rows in found.values()] == [
        (20, 100, 1),
        (140, 700, 7),
        (40, 200, 2),
    ]
    assert repartition(tmp_path / "w", refine=lambda rows: rows, reuse=True, **arguments)["reused"]


@on_spark
def test_a_column_that_holds_no_classes_is_refused(tmp_path, monkeypatch):
    arguments = {"source": stored(tmp_path, price=np.arange(100) / 7), "splits": SPLITS}
    with pytest.raises(AirflowFailException, match=r"stratify names 'prize'.*Did you mean 'price'"):
        repartition(tmp_path / "w", stratify="prize", **arguments)
    with pytest.raises(DataError, match="'price' has a value of its own in 100 of 100 rows"):
        repartition(tmp_path / "w", stratify="price", **arguments)
    monkeypatch.setattr(stratify, "MOST_CLASSES", 50)
    with pytest.raises(DataError, match="has over 50 values"):
        repartition(tmp_path / "w", stratify="price", **arguments)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "divides each class by fractions"),
        ({"splits": {"a": "y > 1", "b": "y <= 1"}}, "divides each class by fractions"),
        ({"source": {"a": "/a", "b": "/b"}}, "divides each class by fractions"),
        ({"splits": SPLITS, "key": "Y"}, "Leave one of them out"),
    ],
)
def test_what_stratify_cannot_go_with(tmp_path, arguments, complaint):
    with pytest.raises(AirflowFailException, match=complaint):
        repartition(tmp_path, **{"source": "/a", "stratify": "y", **arguments})


@on_spark
def test_pictures_and_shards_on_a_store_become_a_dataset_that_finder_does_not_spoil(tmp_path):
    names = ["cat/50% [a]:#.JPG", "dog/1.png", os.fsdecode(b"dog/\xe9.png")]
    written(tmp_path / "train", [*names, "README"])
    written(tmp_path / "val", {"0.tar": tar({"0.jpg": b"a", "0.cls": b"cat", "0.txt": b"a cat"})})
    source = {"train": tmp_path / "train", "valid": f"local://{tmp_path}/val"}  # stands for any store
    arguments = {"source": source, "format": "imagefolder", "shuffle": False}

    result = repartition(tmp_path / "w", **arguments)

    assert splits_of(result) == {
        "train": {
            "path": [f"{tmp_path}/train/{name}" for name in (*names[:2], r"dog/\xe9.png")],
            "label": ["cat", "dog", "dog"],
            "content": list(map(os.fsencode, names)),
        },
        "valid": {"path": [f"local://{tmp_path}/val/0.tar/0.jpg"], "label": ["cat"], "content": [b"a"]},
    }
    assert open_dataset(result).manifest.details["left_out"] == {"of another type": 2}
    written(tmp_path / "train", ["cat/.DS_Store"])
    assert repartition(tmp_path / "w", **arguments)["reused"]
