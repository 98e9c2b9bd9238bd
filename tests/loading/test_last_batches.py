"""The end of an epoch: no batch of one row, drop_last, and the positions that a release has saved."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
import torch

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.loading import plan
from airflow_torch.loading.loader import Loader
from tests.loading.positions import DATASET, ROWS, batches, digest, world

SAMPLES = Path(__file__).parents[1] / "formats/v1/positions"
POSITIONS = list(map(json.loads, (SAMPLES / "positions.jsonl").read_text().splitlines()))


def seen_at(position):
    return [row for row in range(ROWS) if int(position["seen"], 16) >> row & 1]


def second_epoch(position):
    """Of a run that begins today."""
    size = {"batch_size": None, "global_batch_size": position["state"]["global_batch_size"]}
    loaders = world(DATASET, position["ranks"], None, position["arguments"] | size)
    for loader in loaders:
        loader.set_epoch(1)
    return batches(loaders)


@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [(1, {"shuffle": False}), (16, {"shuffle": False}), (16, {}), (16, {"bucket_by": "tokens"})],
)
def test_1025_rows_in_batches_of_32_pass_through_batch_norm(ranks, arguments):
    loaders, norm = world(DATASET, ranks, None, {"batch_size": 32, **arguments}), torch.nn.BatchNorm1d(1)
    for _ in range(3):  # streamed, then held in memory
        epoch = batches(loaders)
        for rows in epoch:
            norm(torch.tensor(rows).float()[:, None])
        assert sorted(chain(*epoch)) == list(range(ROWS))
        assert (len(epoch), max(map(len, epoch))) == (ranks * -(-ROWS // (32 * ranks)), 32)


@pytest.mark.usefixtures("small_windows")
def test_a_resume_on_16_ranks_has_no_batch_of_one_row_and_can_be_resumed_again():
    arguments = {"global_batch_size": 64, "bucket_by": "tokens"}
    state, seen = None, []
    for ranks, steps in [(2, 13), (16, 3), (4, None)]:
        loaders = world(DATASET, ranks, json.loads(json.dumps(state)), arguments)
        seen += batches(loaders, steps)
        state = loaders[0].state_dict()
    assert sorted(chain(*seen)) == list(range(ROWS))
    assert min(map(len, seen)) == 2


@pytest.mark.parametrize("position", POSITIONS, ids=range(len(POSITIONS)))
def test_a_released_position_finishes_its_epoch(position):
    ranks, state, arguments = (position[name] for name in ("ranks", "state", "arguments"))
    loaders, seen = world(DATASET, ranks, state, arguments), seen_at(position)
    rest, following = batches(loaders), batches(loaders)

    assert state["version"] == 1
    assert sorted(chain(seen, *rest)) == sorted(chain(*following)) == list(range(ROWS))
    assert following == second_epoch(position)
    if position["smallest"] > 1 and state["lanes"] % ranks == 0:
        assert digest(rest) == position["rest"]
    assert min(map(len, rest)) > 1 or ROWS - len(seen) < 2 * len(rest)
    assert min(map(len, following)) > 1
    assert sorted(chain(seen, *batches(world(DATASET, 1, state, arguments)))) == list(range(ROWS))


def test_a_released_count_of_steps_means_the_same_rows(monkeypatch):
    """Lightning and the Trainer may save only that count."""
    monkeypatch.setattr(plan, "WINDOW_PART_ROWS", 16)
    for position in (one for one in POSITIONS if not one["state"]["stretches"]):
        loaders = world(DATASET, position["ranks"], None, position["arguments"])
        for loader in loaders:
            loader.resume_version_1_order()
            loader.set_epoch(0, position["state"]["step"])
        assert sorted(chain(seen_at(position), *batches(loaders))) == list(range(ROWS))
        assert batches(loaders) == second_epoch(position)


def test_the_order_of_a_saved_state_is_the_same_in_every_release():
    """If this fails, old checkpoints would repeat and miss rows: raise STATE_VERSION."""
    lines = (SAMPLES.parents[1] / "v2/positions.jsonl").read_text().splitlines()
    assert len(lines) > 5
    for position in map(json.loads, lines):
        ranks, state, arguments = (position[name] for name in ("ranks", "state", "arguments"))
        assert digest(batches(world(DATASET, ranks, state, arguments))) == position["rest"]


@pytest.mark.usefixtures("small_windows")
def test_drop_last_gives_full_batches_and_leaves_out_other_rows_in_each_epoch(numbered):
    dataset, arguments = numbered(60, 47), {"batch_size": 10, "drop_last": True}
    loaders, left_out = world(dataset, 2, None, arguments), Counter()
    for epoch in range(20):
        whole = batches(loaders)
        assert list(map(len, whole)) == [10] * 10
        assert len(set(chain(*whole))) == 100
        left_out.update(set(range(107)).difference(*whole))
        streamed = world(dataset, 2, None, arguments)
        for loader in streamed:
            loader.set_epoch(epoch)
        assert batches(streamed) == whole
    assert (len(loaders[0]), loaders[0].rows) == (5, 100)
    assert len(left_out) > 50
    assert sum(len(batch["id"]) for loader in loaders for batch in loader.all_batches()) == 107


@pytest.mark.parametrize("shuffle", [True, False])
def test_drop_last_resumes_exactly_at_another_world_size(numbered, shuffle):
    dataset, arguments = numbered(107), {"global_batch_size": 20, "drop_last": True, "shuffle": shuffle}
    whole, before = batches(world(dataset, 1, None, arguments)), world(dataset, 2, None, arguments)
    seen = batches(before, 2)
    rest = batches(world(dataset, 4, before[0].state_dict(), arguments))

    assert list(map(len, rest)) == [5] * 12
    assert sorted(chain(*seen, *rest)) == sorted(chain(*whole))
    assert shuffle or list(chain(*whole)) == list(range(100))
    with pytest.raises(ConfigurationError, match="saved with drop_last=True"):
        world(dataset, 2, before[0].state_dict(), arguments | {"drop_last": False})


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"drop_last": True}, DataError, r"fewer rows \(20\) than a global batch \(32\)"),
        ({"num_workers": 4}, ConfigurationError, "takes no num_workers.*threads of its own"),
        ({"pin_memory": True}, ConfigurationError, "takes no pin_memory.*device="),
        ({"shufle": True}, TypeError, "'shufle'"),
    ],
)
def test_a_dataloaders_arguments_get_an_answer(numbered, arguments, kind, message):
    with pytest.raises(kind, match=message):
        Loader(numbered(20), batch_size=32, **arguments)
