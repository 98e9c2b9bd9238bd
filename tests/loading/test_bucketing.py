"""Length bucketing, through the Loader. test_plan.py holds the plan to its promises with and without it."""

from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pytest

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.loader import Loader
from tests.support.datasets import write_dataset


def write_sequences(folder, rows):
    """Each row repeats its id, 5 to 256 times."""
    lengths = np.random.default_rng(0).integers(5, 257, rows)
    values = np.repeat(np.arange(rows, dtype=np.int32), lengths)
    tokens = pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), values)
    return write_dataset(folder, {"train": pa.table({"id": np.arange(rows), "tokens": tokens})})


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    return write_sequences(tmp_path_factory.mktemp("sequences"), 30_001)


def padding(batches):
    return 1 - sum(int(b["tokens_lengths"].sum()) for b in batches) / sum(
        b["tokens"].numel() for b in batches
    )


def global_ids(loaders):
    return [list(chain(*(batch["id"].tolist() for batch in step))) for step in zip(*loaders, strict=True)]


def test_it_leaves_little_padding_and_every_row_whole(sequences):
    batches = list(Loader(sequences, batch_size=64, bucket_by="tokens"))

    assert padding(batches) < 0.1 < 0.4 < padding(list(Loader(sequences, batch_size=64)))
    assert sorted(chain(*global_ids([batches]))) == list(range(30_001))
    assert all(b["tokens"].sum(1).equal(b["id"] * b["tokens_lengths"]) for b in batches)


def test_long_and_short_steps_are_mixed_and_alike_on_all_ranks(sequences):
    loaders = [Loader(sequences, batch_size=64, bucket_by="tokens", rank=r, world_size=2) for r in range(2)]
    first, other_rank, next_epoch = ([b["tokens"].shape[1] for b in loaders[rank]] for rank in (0, 1, 0))

    assert np.corrcoef(first, other_rank)[0, 1] > 0.99
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.3
    assert abs(np.corrcoef(first, next_epoch)[0, 1]) < 0.3


@pytest.mark.usefixtures("small_windows")
def test_a_resume_at_another_world_size_gives_the_same_global_batches(tmp_path):
    dataset, arguments = write_sequences(tmp_path, 333), {"global_batch_size": 20, "bucket_by": "tokens"}
    whole = global_ids([Loader(dataset, **arguments)])
    for step in (1, 3, 7, 16):
        saver = Loader(dataset, rank=1, world_size=2, **arguments)
        list(islice(saver, step))
        resumed = [Loader(dataset, rank=rank, world_size=3, **arguments) for rank in range(3)]
        for loader in resumed:
            loader.load_state_dict(saver.state_dict())
        assert global_ids(resumed) == whole[step:]


@pytest.mark.parametrize(("saved", "now"), [("tokens", None), (None, "tokens")])
def test_a_state_with_other_bucketing_is_refused(sequences, saved, now):
    state = Loader(sequences, batch_size=8, bucket_by=saved).state_dict()
    with pytest.raises(ConfigurationError, match=f"saved with bucket_by={saved!r}"):
        Loader(sequences, batch_size=8, bucket_by=now).load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bucket_by": "id"}, "those are: 'tokens'"),
        ({"bucket_by": True}, "not True"),
        ({"bucket_by": "tokens", "columns": ["id"]}, "those are: none"),
        ({"bucket_by": "tokens", "shuffle": False}, "shuffle=False"),
    ],
)
def test_wrong_arguments_are_refused_at_once(sequences, arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        Loader(sequences, batch_size=8, **arguments)
