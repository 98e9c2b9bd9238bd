import json
import tempfile
import threading
from itertools import chain, islice

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading import plan
from airflow_torch.loading.loader import Loader
from airflow_torch.loading.protocol import listening
from tests.support.datasets import write_dataset

pytestmark = pytest.mark.usefixtures("small_windows")


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def world(dataset, size, state=None, **arguments):
    loaders = [Loader(dataset, rank=rank, world_size=size, **arguments) for rank in range(size)]
    for loader in loaders if state else []:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def global_batches(loaders):
    return [list(chain(*step)) for step in zip(*map(ids, loaders), strict=True)]


@settings(max_examples=40)
@given(
    shard_rows=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    block_bytes=st.integers(100, 2000),
    kind=st.sampled_from(["arrow", "parquet"]),
    ranks=st.integers(1, 8),
    batch_size=st.integers(1, 20),
    shuffle=st.booleans(),
    prefetch=st.sampled_from([0, 1, 1000]),
)
def test_each_row_comes_once_and_whole(shard_rows, block_bytes, kind, ranks, batch_size, shuffle, prefetch):
    rows = sum(shard_rows)
    assume(rows >= ranks)
    parts = np.split(np.arange(rows), np.cumsum(shard_rows)[:-1])
    schema = pa.schema({"id": pa.int64(), "copies": pa.list_(pa.int64())})
    shards = [pa.table({"id": part, "copies": [[i] * (i % 4) for i in part]}, schema) for part in parts]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "WINDOW_PART_ROWS", 2)
        dataset = write_dataset(folder, {"train": shards}, kind=kind, block_bytes=block_bytes)
        loaders = world(dataset, ranks, batch_size=batch_size, shuffle=shuffle, prefetch=prefetch)
        by_rank = [list(loader) for loader in loaders]
    assert {len(batches) for batches in by_rank} == {len(loader) for loader in loaders} == {len(loaders[0])}
    seen = list(chain(*ids(chain(*by_rank))))
    assert (sorted(seen) if shuffle else seen) == list(range(rows))
    # Checked after the epoch, so a batch that lay in a reused buffer would show.
    for batch in chain(*by_rank):
        assert torch.equal(batch["copies_lengths"], batch["id"] % 4)
        assert batch["copies"].is_contiguous()
        assert torch.equal(batch["copies"].sum(1), batch["id"] * (batch["id"] % 4))


def test_a_batch_can_be_kept_over_epochs_or_changed_without_touching_another(tmp_path):
    rows = pa.table({"id": range(300), "copies": [[i] * (1 + i % 4) for i in range(300)]})
    loader = Loader(write_dataset(tmp_path, {"train": rows}), batch_size=16)
    kept = []
    for step, batch in enumerate(chain.from_iterable(loader for _ in range(3))):
        if step % 2:
            kept.append((batch, {name: tensor.clone() for name, tensor in batch.items()}))
        else:
            for tensor in batch.values():
                tensor.fill_(-1)
    for batch, copy in kept:
        torch.testing.assert_close(batch, copy)
        assert torch.equal(batch["copies"].sum(1), batch["id"] * (1 + batch["id"] % 4))
        assert batch["id"].untyped_storage().nbytes() == batch["id"].nbytes


def test_the_same_seed_gives_the_same_order_and_each_epoch_another(numbered):
    dataset = numbered(200)
    loader = Loader(dataset.uri, batch_size=32, seed=1)
    first, second = ids(loader), ids(loader)
    assert (loader.epoch, loader.rows, len(loader)) == (2, 200, 7)
    assert first != second
    assert first == ids(Loader({"uri": dataset.uri}, batch_size=32, seed=1, prefetch=0))
    assert first != ids(Loader(dataset, batch_size=32, seed=2))


@pytest.mark.parametrize("shuffle", [True, False])
def test_resuming_at_every_step_finishes_the_epoch_and_later_ones_are_whole(numbered, shuffle):
    dataset = numbered(90, 113)
    arguments = {"batch_size": 10, "shuffle": shuffle}
    loaders = world(dataset, 2, **arguments)
    global_batches(loaders)
    states, epoch = [loaders[0].state_dict()], []
    for step in zip(*loaders, strict=True):
        epoch.append(list(chain(*ids(step))))
        states.append(loaders[0].state_dict())
        assert loaders[1].state_dict() == states[-1]
    following = global_batches(loaders)
    for step, state in enumerate(states):
        resumed = world(dataset, 2, state, **arguments)
        assert resumed[0].epoch == 1
        assert global_batches(resumed) == epoch[step:]
        assert resumed[0].epoch == 2
        assert global_batches(resumed) == following


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_another_world_size_keeps_the_global_batches(numbered, ranks):
    dataset = numbered(90, 111)
    unbroken = world(dataset, 2, batch_size=10, seed=5)
    first, second = global_batches(unbroken), global_batches(unbroken)
    saver = Loader(dataset, batch_size=10, seed=5, rank=1, world_size=2)
    for step, _ in enumerate(saver, 1):
        resumed = world(dataset, ranks, saver.state_dict(), batch_size=10)
        assert global_batches(resumed) == first[step:]
    assert global_batches(resumed) == second


def test_an_unshuffled_resume_at_another_world_size_misses_no_row(numbered):
    dataset = numbered(200)
    before = world(dataset, 2, batch_size=6, shuffle=False)
    seen = global_batches([islice(loader, 5) for loader in before])
    after = world(dataset, 3, before[0].state_dict(), batch_size=6, shuffle=False)
    seen += global_batches([islice(loader, 2) for loader in after])
    last = world(dataset, 3, after[0].state_dict(), batch_size=6, shuffle=False)
    assert sorted(chain(*seen, *global_batches(last))) == list(range(200))
    assert list(chain(*ids(chain(*last)))) == list(range(200))


def test_after_a_break_a_shuffled_loop_goes_on_and_an_unshuffled_one_starts_over(numbered):
    dataset = numbered(200)
    whole = ids(Loader(dataset, batch_size=16))
    shuffled, ordered = Loader(dataset, batch_size=16), Loader(dataset, batch_size=16, shuffle=False)
    assert ids(islice(shuffled, 5)) + ids(shuffled) == whole
    assert ids(islice(ordered, 5)) == ids(ordered)[:5]


def test_taking_exactly_an_epochs_batches_leads_on_to_the_next_epoch(numbered):
    dataset = numbered(100)
    sliced, whole = Loader(dataset, batch_size=16), Loader(dataset, batch_size=16)
    assert [ids(islice(sliced, len(sliced))) for _ in range(3)] == [ids(whole) for _ in range(3)]


def test_fifty_epochs_with_breaks_leave_threads_files_and_memory_flat(numbered):
    loader = Loader(numbered(300), batch_size=16)

    def usage_after_an_epoch():
        for _ in loader:
            break
        usage = (
            len(set(threading.enumerate()) - threads),
            psutil.Process().num_fds(),
            pa.total_allocated_bytes(),
        )
        list(loader)
        return usage

    threads = set(threading.enumerate())
    _, first, *later = (usage_after_an_epoch() for _ in range(50))  # by then, it has kept every block
    assert first[0] == 0
    assert all(now <= then for usage in later for now, then in zip(usage, first, strict=True))


def test_a_new_loop_releases_an_iterator_that_is_still_held(numbered):
    loader, threads = Loader(numbered(200), batch_size=16), set(threading.enumerate())
    held = iter(loader)
    next(held)
    assert set(threading.enumerate()) - threads
    assert len(list(loader)) == len(loader) - 1
    assert set(threading.enumerate()) <= threads
    with pytest.raises(ConfigurationError, match="one loop at a time"):
        next(held)
    assert loader.epoch == 1


def test_reading_all_batches_inside_the_loop_leaves_the_state_alone(numbered):
    dataset = numbered(100)
    loader, seen = Loader(dataset, batch_size=32), []
    for batch in loader:
        seen.append(batch)
        state = loader.state_dict()
        assert list(chain(*ids(loader.all_batches()))) == list(range(100))
        assert loader.state_dict() == state
    assert ids(seen) == ids(Loader(dataset, batch_size=32))


class Recorder:
    def __init__(self, fail_at=None):
        self.calls, self.batches, self.fail_at = [], [], fail_at

    def before_batch(self, loader, *, at_end):
        self._record("before", loader)

    def after_batch(self, loader, batch):
        self.batches.append(batch)
        self._record("after", loader)

    def _record(self, name, loader):
        self.calls.append((name, loader.state_dict()["step"]))
        if self.calls[-1] == self.fail_at:
            self.fail_at = None
            raise KeyboardInterrupt


def test_the_listener_sees_each_request_and_each_batch(numbered):
    loader = Loader(numbered(61), batch_size=20, rank=1, world_size=2)
    with listening(recorder := Recorder()):
        list(loader)
    assert recorder.calls == [("before", 0), ("after", 1), ("before", 1), ("after", 2), ("before", 2)]
    with listening(recorder):
        list(loader.all_batches())
    list(loader)
    assert len(recorder.calls) == 10
    seen = [(h.rows, h.global_rows, h.world_size, h.epoch, h.step, h.steps) for h in recorder.batches]
    assert seen == [(20, 40, 2, 0, 1, 2), (11, 21, 2, 0, 2, 2), (20, 40, 2, 1, 1, 2), (11, 21, 2, 1, 2, 2)]


@pytest.mark.parametrize("fail_at", [("before", 2), ("after", 2), ("before", 4)])
def test_a_listener_that_raises_loses_no_batch(numbered, fail_at):
    dataset = numbered(128)
    whole, loader, seen = ids(Loader(dataset, batch_size=32)), Loader(dataset, batch_size=32), []
    with listening(Recorder(fail_at)), pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    assert (loader.epoch, loader.state_dict()["step"]) == (0, len(seen))
    assert ids(seen) + ids(loader) == whole


def test_a_state_of_other_data_is_refused(numbered):
    dataset = numbered(50)
    state = Loader(dataset, batch_size=4).state_dict()
    for other in (Loader(numbered(50, 1), batch_size=4), Loader(dataset, "valid", batch_size=4)):
        with pytest.raises(ConfigurationError, match="other data"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"shuffle": False}, "shuffle=False"),
        ({"step": 99}, "step 99"),
        ({"lanes": 0}, "lanes"),
    ],
)
def test_a_wrong_state_is_refused(numbered, change, message):
    loader = Loader(numbered(50), batch_size=4)
    with pytest.raises(ConfigurationError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "neither"),
        ({"batch_size": 2, "global_batch_size": 2}, "both"),
        ({"batch_size": 0}, "at least 1"),
        ({"global_batch_size": 2, "rank": 0, "world_size": 3}, "at most 2 ranks"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"batch_size": 2, "world_size": 2}, "no rank"),
        ({"batch_size": 2, "split": "vaild"}, "Did you mean 'valid'"),
        ({"batch_size": 2, "columns": ["ID"]}, "Did you mean 'id'"),
        ({"batch_size": 2, "columns": []}, "at least one column"),
    ],
)
def test_wrong_arguments_are_refused_at_once(numbered, arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        Loader(numbered(20), **arguments)


def test_the_rank_comes_from_torchruns_environment(numbered, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = numbered(6)
    assert ids(Loader(dataset, batch_size=3, shuffle=False)) == [[3, 4, 5]]
    assert len(Loader(dataset, batch_size=3, world_size=1)) == 2


def test_tensors_go_to_the_device(numbered):
    assert next(iter(Loader(numbered(6), batch_size=3, device="meta")))["id"].is_meta
