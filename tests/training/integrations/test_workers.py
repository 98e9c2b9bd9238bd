"""A Loader inside a DataLoader gives what it gives alone."""

import os
import pickle
import tempfile
from itertools import islice

import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from airflow_torch.errors import ConfigurationError
from airflow_torch.training import Loader
from airflow_torch.training.integrations.hf_batches import Collator
from tests.support.datasets import write_dataset


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    table = pa.table({"id": range(101), "words": [[7] * (row % 4 + 1) for row in range(101)]})
    return write_dataset(tmp_path_factory.mktemp("data"), {"train": table}, block_bytes=300).uri


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def epochs_alone(dataset, count, **settings):
    loader = Loader(dataset, batch_size=8, **settings)
    return [ids(loader) for _ in range(count)]


def in_workers(loader, context="fork", **options):
    return DataLoader(
        loader, batch_size=None, **{"num_workers": 2, **options}, multiprocessing_context=context
    )


@pytest.mark.parametrize(
    ("context", "persistent"),
    [
        ("fork", False),
        ("fork", True),
        pytest.param("spawn", True, marks=pytest.mark.slow),
        pytest.param("spawn", False, marks=pytest.mark.slow),
    ],
)
def test_workers_give_a_ranks_batches_in_a_new_order_each_epoch(dataset, monkeypatch, context, persistent):
    with monkeypatch.context() as ranked:  # gone when the workers start, as a process group is under spawn
        ranked.setenv("RANK", "1")
        ranked.setenv("WORLD_SIZE", "2")
        loader = Loader(dataset, batch_size=8)
    batches = in_workers(loader, context, persistent_workers=persistent)
    expected = epochs_alone(dataset, 3, rank=1, world_size=2)
    assert expected[0] != expected[1]
    assert [ids(batches), ids(batches)] == expected[:2]
    assert (loader.epoch, len(batches)) == (2, 7)
    assert ids(loader) == expected[2]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_resume_is_exact(dataset, persistent):
    expected, loader = epochs_alone(dataset, 4), Loader(dataset, batch_size=8)
    batches = in_workers(loader, persistent_workers=persistent, num_workers=3)
    loader.set_epoch(2, 12)  # fewer batches are left than there are workers
    assert [ids(batches), ids(batches)] == [expected[2][12:], expected[3]]
    with pytest.raises(ConfigurationError, match=r"workers read ahead.*set_epoch"):
        loader.state_dict()
    saver = Loader(dataset, batch_size=8)
    saver.set_epoch(1, 5)
    loader.load_state_dict(saver.state_dict())
    loader.set_epoch(1)  # as a loop may out of habit
    assert [ids(batches), ids(batches)] == [expected[1][5:], expected[2]]


@pytest.mark.parametrize("persistent", [False, True])
def test_each_loop_is_an_epoch_after_a_break_and_under_one_seed(dataset, persistent):
    expected, loader = epochs_alone(dataset, 3), Loader(dataset, batch_size=8)
    peek = iter(loader)  # its threads are running when the workers fork
    next(peek)
    batches = in_workers(loader, persistent_workers=persistent)
    for epoch, count in enumerate((1, 13, 13)):
        torch.manual_seed(0)
        assert ids(batch for _, batch in zip(range(count), batches, strict=False)) == expected[epoch][:count]


class OwnShare(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(Loader(self.dataset, batch_size=8, rank=worker.id, world_size=worker.num_workers))


def test_a_loader_that_a_worker_makes_for_its_share_is_not_divided_again(dataset):
    assert sorted(row for batch in ids(in_workers(OwnShare(dataset))) for row in batch) == list(range(101))


class Sharding(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return islice(self.loader, worker.id, None, worker.num_workers)


def test_a_wrapper_that_may_divide_the_batches_again_is_refused(dataset):
    [expected] = epochs_alone(dataset, 1)
    first, second, third, fourth = (Loader(dataset, batch_size=8) for _ in range(4))
    with pytest.raises(ConfigurationError, match=r"through a Sharding in 2 workers.*collate_fn.*world_size"):
        ids(in_workers(Sharding(first)))
    assert ids(in_workers(Sharding(second), num_workers=1)) == expected
    assert sorted(ids(in_workers(third + fourth))) == sorted(expected * 2)


def test_a_copy_after_workers_begins_the_next_epoch(dataset):
    expected, loader = epochs_alone(dataset, 2), Loader(dataset, batch_size=8)
    assert ids(in_workers(loader)) == expected[0]
    assert ids(pickle.loads(pickle.dumps(loader))) == expected[1]


@pytest.mark.parametrize("lacks", ["a temporary folder", "memfd_create"])
def test_a_loader_without_workers_writes_nothing(dataset, monkeypatch, tmp_path, lacks):
    expected = epochs_alone(dataset, 2)
    if lacks == "memfd_create":
        monkeypatch.delattr(os, "memfd_create")
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.delattr(os, "pwrite")
    loader = Loader(dataset, batch_size=8)
    loader.set_epoch(1)
    loader.load_state_dict(loader.state_dict())
    assert ids(loader) == expected[1]


def test_a_copy_in_mid_loop_goes_its_own_way(dataset):
    expected, loader = epochs_alone(dataset, 1), Loader(dataset, batch_size=8)
    next(loop := iter(loader))
    copy = pickle.loads(pickle.dumps(loader))
    assert ids(copy) == ids(loop) == expected[0][1:]


def test_what_would_repeat_rows_or_cannot_work_is_refused(dataset, monkeypatch):
    with pytest.raises(ConfigurationError, match="Leave out the Loader's device"):
        ids(in_workers(Loader(dataset, batch_size=8, device="meta"), num_workers=1))
    early = Loader(dataset, batch_size=8)
    with pytest.raises(ConfigurationError, match="step"):
        early.set_epoch(0, 14)
    with monkeypatch.context() as joined:  # undone before the fixture that destroys a leftover group
        joined.setattr(dist, "is_initialized", lambda: True)
        joined.setattr(dist, "get_world_size", lambda: 2)
        with pytest.raises(ConfigurationError, match="made before the 2 ranks had joined"):
            iter(early)


def test_the_trainers_collator_gets_rows_without_our_padding(dataset):
    batch = next(iter(Loader(dataset, batch_size=3, shuffle=False)))
    rows = Collator(list, ["words"])(batch)
    assert [{name: value.tolist() for name, value in row.items()} for row in rows] == [
        {"words": [7] * length} for length in (1, 2, 3)
    ]
