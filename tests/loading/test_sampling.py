"""Which rows come how often, through the Loader: several datasets, `mix`, `balance` and `weights`."""

import json
from collections import Counter
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from airflow_torch import features
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.loading import block_layout, blocks, plan
from airflow_torch.loading.loader import Loader
from tests.support.datasets import write_dataset
from tests.support.prepare import run_prepare

CLASSES = np.repeat([0, 1, 2], [1800, 180, 21])  # sorted, as the worst case


@pytest.fixture(autouse=True)
def several_windows(monkeypatch):
    monkeypatch.setattr(plan, "WINDOW_PART_ROWS", 16)


def write(folder, **columns):
    return write_dataset(folder, {"train": pa.table(columns)}, block_bytes=1500).uri


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    ids = np.arange(len(CLASSES))
    return write(tmp_path_factory.mktemp("skewed"), id=ids, label=CLASSES, weight=(ids % 4).astype("f4"))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    def corpus(ids):
        return write(tmp_path_factory.mktemp("corpus"), id=ids, words=[[i] * (1 + i % 5) for i in ids])

    return {"large": corpus(range(3000)), "small": corpus(range(3000, 3100))}


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def global_batches(dataset, ranks, state=None, **arguments):
    """Of the rest of the epoch, and of the next."""
    by_rank = []
    for rank in range(ranks):
        loader = Loader(dataset, global_batch_size=64, rank=rank, world_size=ranks, prefetch=0, **arguments)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        by_rank.append(ids(loader) + ids(loader))
    steps = list(zip(*by_rank, strict=True))
    assert all(max(map(len, step)) - min(map(len, step)) <= 1 for step in steps)
    return [list(chain(*step)) for step in steps]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("skewed", {}),
        ("skewed", {"balance": "label"}),
        ("skewed", {"weights": "weight", "drop_last": True}),
        ("two", {"mix": {"large": 0.7, "small": 0.3}, "bucket_by": "words"}),
    ],
    ids=["plain", "balance", "weights", "mix"],
)
def test_saved_at_8_ranks_it_resumes_at_3_12_and_32_with_the_same_global_batches(request, name, arguments):
    dataset = request.getfixturevalue(name)
    whole = global_batches(dataset, 8, **arguments)
    saver = Loader(dataset, batch_size=8, rank=5, world_size=8, **arguments)
    list(islice(saver, 21))
    for ranks in (3, 12, 32):
        assert global_batches(dataset, ranks, saver.state_dict(), **arguments) == whole[21:]


@pytest.mark.parametrize("arguments", [{}, {"balance": "label"}], ids=["plain", "balance"])
def test_the_threads_of_more_cores_change_no_batch(skewed, monkeypatch, arguments):
    monkeypatch.setattr("airflow_torch.loading.cores.rank_cores", lambda: 16)
    alone = ids(Loader(skewed, batch_size=64, prefetch=0, **arguments))
    assert ids(Loader(skewed, batch_size=64, **arguments)) == alone


def test_a_small_dataset_repeats_reshuffled_and_a_large_one_goes_on_where_it_was(two):
    loader = Loader(two, batch_size=50, mix={"large": 1, "small": 1})
    batches = [*loader, *loader]
    rows = np.array(ids(batches))

    assert (len(loader), loader.rows) == (62, 3100)
    assert ((rows < 3000).sum(axis=1) == 25).all()
    assert sorted(rows[rows < 3000][:3000]) == list(range(3000))
    passes = rows[rows >= 3000].reshape(-1, 100)
    assert (np.sort(passes) == np.arange(3000, 3100)).all()
    assert len(set(map(tuple, passes))) == len(passes)
    assert all(batch["words"].sum(1).equal(batch["id"] * batch["words_lengths"]) for batch in batches)


def test_without_a_mix_and_in_an_evaluation_every_row_comes_once(two):
    mixed = Loader(two, batch_size=64, mix={"large": 0, "small": 1})

    assert min(chain(*ids(mixed))) == 3000
    assert list(chain(*ids(mixed.all_batches()))) == list(range(3100))
    assert sorted(chain(*ids(Loader(two, batch_size=64)))) == list(range(3100))


def test_a_dataloaders_workers_give_the_same_mix(two):
    alone, inner = (Loader(two, batch_size=500, mix={"large": 0.6, "small": 0.4}) for _ in range(2))
    outer = DataLoader(inner, batch_size=None, num_workers=2)
    assert ids(outer) + ids(outer) == ids(alone) + ids(alone)


@pytest.mark.parametrize("is_plain", [False, True])
def test_balance_evens_the_classes_out_on_each_rank_and_through_the_epoch(
    tmp_path, monkeypatch, skewed, is_plain
):
    if is_plain:  # one row group, too large to hold
        monkeypatch.setattr(block_layout, "PART_BYTES", 1000)
        monkeypatch.setattr(blocks, "KEPT_BYTES", 1000)
        pq.write_table(pa.table({"id": range(2001), "label": CLASSES}), skewed := tmp_path / "rows.parquet")
    loaders = [
        Loader(skewed, batch_size=32, rank=rank, world_size=2, balance="label", columns=["id"])
        for rank in range(2)
    ]
    by_rank = [list(chain(*ids(loader))) for loader in loaders]
    counts = Counter(chain(*by_rank))

    assert counts.total() == 2001
    assert np.bincount(CLASSES[list(counts.elements())]) == pytest.approx([667] * 3, abs=4)
    assert max(counts[row] for row in range(1800)) == 1
    assert min(counts[row] for row in range(1800, 2001)) >= 1
    for rows in (*by_rank, by_rank[0][:300] + by_rank[1][:300]):
        assert np.bincount(CLASSES[rows]) / len(rows) == pytest.approx([1 / 3] * 3, abs=0.09)
    assert set(chain(*ids(loaders[0]))) - set(counts)  # other rows of the large class in the next epoch


def test_text_is_balanced_across_datasets_whose_other_columns_differ(tmp_path):
    pq.write_table(
        pa.table({"id": ["x"] * 10, "y": pa.array(["bee"] * 10).dictionary_encode()}), tmp_path / "b"
    )
    datasets = {"a": write(tmp_path / "a", id=range(90), y=["cat"] * 90), "b": tmp_path / "b"}
    [batch] = Loader(datasets, batch_size=100, balance="y", columns="y")
    assert Counter(batch["y"]) == {"bee": 50, "cat": 50}


def test_rows_come_as_often_as_their_weights_say(skewed):
    loader = Loader(skewed, batch_size=100, weights="weight")
    drawn = torch.cat([batch["weight"] for _ in range(3) for batch in loader]).long()
    assert (drawn.bincount() / len(drawn)).tolist() == pytest.approx([0, 1 / 6, 2 / 6, 3 / 6], abs=0.005)
    assert drawn.min() == 1


def test_datasets_that_were_prepared_one_after_the_other_share_their_ids(tmp_path):
    wanted = {"id": features.Column("id"), "y": features.Label("kind")}
    first = write(tmp_path / "a", id=[1, 2, 3], kind=["cat", "dog", "dog"])
    second = write(tmp_path / "b", id=[70_000, 70_001], kind=["bee", "dog"])
    a, unrelated = (run_prepare(tmp_path / "work", one, features=wanted) for one in (first, second))
    b = run_prepare(tmp_path / "work", second, features=wanted, fitted_from=a)

    with pytest.raises(ConfigurationError, match=r"encode the feature 'y' differently.*fitted_from"):
        Loader({"a": a, "b": unrelated}, batch_size=5)
    [batch] = loader = Loader({"a": a, "b": b}, batch_size=5, shuffle=False)
    assert batch["id"].tolist() == [1, 2, 3, 70_000, 70_001]
    assert batch["id"].dtype == torch.int64
    assert [loader.features["y"].classes[y] for y in batch["y"]] == ["cat", "dog", "dog", "bee", "dog"]


@pytest.mark.parametrize(
    ("columns", "arguments", "kind", "message"),
    [
        ({"w": [1.0, -1.0]}, {"weights": "w"}, DataError, "weight of 0 or more.*-1.0"),
        ({"w": [1.0, None]}, {"weights": "w"}, DataError, "weight of 0 or more.*None"),
        ({"w": [0, 0]}, {"weights": "w"}, DataError, "Every weight in column 'w' is 0"),
        ({"y": [1, None]}, {"balance": "y"}, DataError, "needs a class"),
        ({"y": [0.5, 1.0]}, {"balance": "y"}, DataError, "whole number.*0.5"),
        ({"y": [[0], [1]]}, {"balance": "y"}, ConfigurationError, "one in each row, and 'y' is list"),
        ({"label": [0, 1]}, {"balance": "lable"}, ConfigurationError, "Did you mean 'label'"),
        ({"y": [0, 1]}, {"balance": "y", "weights": "y"}, ConfigurationError, "either balance or weights"),
        ({"y": [0, 1]}, {"balance": "y", "shuffle": False}, ConfigurationError, "shuffle=False"),
        ({"y": [0, 1]}, {"mix": {"a": 1}}, ConfigurationError, "datasets with names"),
    ],
)
def test_what_cannot_be_drawn_is_refused_at_once(tmp_path, columns, arguments, kind, message):
    with pytest.raises(kind, match=message):
        Loader(write(tmp_path, **columns), batch_size=1, **arguments)


@pytest.mark.parametrize(
    ("other", "mix", "message"),
    [
        ({"x": [1]}, {"a": 1}, r"a share to each of the datasets \['a', 'b'\]"),
        ({"x": [1]}, {"a": 1, "b": -1}, "share of 'b' must be a number"),
        ({"x": [1]}, {"a": 0, "b": 0}, "Every share"),
        ({"x": [1]}, {"a": 1, "b": 1e-9}, "less than one row"),
        ({"x": [1], "z": [1]}, None, "Only one of the datasets 'a' and 'b' has the column 'z'"),
        ({"x": ["one"]}, None, "'x' is int64 in dataset 'a' and string in 'b'"),
    ],
)
def test_what_cannot_be_mixed_is_refused_at_once(tmp_path, other, mix, message):
    with pytest.raises(ConfigurationError, match=message):
        Loader(
            {"a": write(tmp_path / "a", x=[1]), "b": write(tmp_path / "b", **other)}, batch_size=1, mix=mix
        )


def test_a_state_of_another_mix_is_refused(two):
    state = Loader(two, batch_size=8, mix={"large": 3, "small": 1}).state_dict()
    Loader(dict(reversed(two.items())), batch_size=8, mix={"small": 0.25, "large": 0.75}).load_state_dict(
        state
    )
    with pytest.raises(ConfigurationError, match=r"saved with mix=\[0.75, 0.25\]"):
        Loader(two, batch_size=8, mix={"large": 1, "small": 1}).load_state_dict(state)
