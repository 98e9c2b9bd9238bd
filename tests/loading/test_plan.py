"""The plan by itself: rows are numbers, and nothing is read."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate, chain, product

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.block_layout import PART_BYTES, BlockLayout
from airflow_torch.loading.plan import Sampling, new_plan, plan_for_new_epoch, plan_for_world_size
from airflow_torch.loading.rank_plan import RankPlan
from airflow_torch.loading.schedule import new_schedule

worlds = st.integers(1, 8)


class Case:
    """`datasets` has the rows in each block of each. Rows are numbered through them all."""

    def __init__(
        self, datasets, size, world, seed=0, window_steps=None, row_bytes=8, lengths=None, **sampling
    ):
        self.starts = [0, *accumulate(chain(*datasets))]
        firsts = accumulate(map(len, datasets), initial=0)
        self.layouts = [
            BlockLayout(dict(enumerate(blocks, first)), row_bytes)
            for blocks, first in zip(datasets, firsts, strict=False)
        ]
        self.lengths = lengths  # of each row, to bucket by
        self.rows, self.size, self.world = self.starts[-1], size, world
        sampling = Sampling(bucket_by=None if lengths is None else "lengths", **sampling)
        plan = new_plan(self.layouts, size, world, sampling, seed)
        self.plan = replace(plan, window_steps=window_steps or plan.window_steps)

    def steps(self, plan=None, world=None, step=0, epoch=0):
        """[step][rank] -> row numbers"""
        plan, world = plan or self.plan, world or self.world
        if step == plan.steps:
            return []
        ranks = [RankPlan(plan, self.layouts, epoch, step, rank, world) for rank in range(world)]
        return list(zip(*(self._batches(rank, step) for rank in ranks), strict=True))

    def resumed(self, world, step, epoch=0):
        return self.steps(plan_for_world_size(self.plan, step, world), world, step, epoch)

    def blocks_read(self, ranks):
        plans = [RankPlan(self.plan, self.layouts, 0, 0, rank, self.world) for rank in ranks]
        return {p.block for plan in plans for p in chain(*next(plan.windows())[0].of.pieces(0))}

    def _batches(self, rank, step):
        streams = {}
        for window in rank.windows():
            rows = []
            for section in window:
                if section.of not in streams:
                    streams[section.of] = list(map(self._rows_in, section.of.pieces(section.steps.start)))
                for stream, count in zip(streams[section.of], section.stream_rows, strict=True):
                    rows += [next(stream) for _ in range(count)]
            rows = np.array(rows)
            for group in rank.steps(window, None if self.lengths is None else self.lengths[rows]):
                assert group.first_step == step
                step += len(group.positions)
                yield from rows[group.positions].tolist()

    def _rows_in(self, pieces):
        return (self.starts[block] + row for block, start, stop in pieces for row in range(start, stop))


@st.composite
def cases(draw, shuffle=None, most_blocks=8, is_mix=False):
    world, blocks = draw(worlds), st.lists(st.integers(0, 50), min_size=1, max_size=most_blocks).filter(any)
    datasets = draw(st.lists(blocks, min_size=2, max_size=3)) if is_mix else [draw(blocks)]
    rows = sum(chain(*datasets))
    assume(rows >= world)
    size = draw(st.integers(1, 12).map(lambda rows: rows * world) | st.integers(world, 70))
    shuffle = is_mix or (draw(st.booleans()) if shuffle is None else shuffle)
    longest = draw(st.sampled_from([None, None, 0, 3, 100_000])) if shuffle else None
    weights = np.array([draw(st.integers(1, 30)) for _ in datasets if is_mix])
    return Case(
        datasets,
        size,
        world,
        seed=draw(st.integers(-1, 3)),
        window_steps=draw(st.integers(1, 6)),
        row_bytes=PART_BYTES // draw(st.integers(3, 60)),
        lengths=None if longest is None else np.random.default_rng(0).integers(0, longest + 1, rows),
        shuffle=shuffle,
        mix=tuple(weights / max(1, weights.sum())),
    )


def joined(steps):
    return [list(chain(*step)) for step in steps]


def flat(steps):
    return list(chain(*joined(steps)))


def smallest(steps):
    return min(len(batch) for step in steps for batch in step)


def is_even(steps):
    return all(
        0 < max(map(len, step)) - 1 <= min(map(len, step)) or set(map(len, step)) == {1} for step in steps
    )


@given(cases())
def test_each_row_comes_once_in_equal_steps_with_no_empty_batch(case):
    steps = case.steps()
    assert len(steps) == case.plan.steps
    assert sorted(flat(steps)) == list(range(case.rows))
    assert is_even(steps)
    assert (smallest(steps) > 1) == (case.rows >= 2 * case.world * len(steps))


@pytest.mark.parametrize(
    ("rows", "row_bytes", "block_rows", "classes"),
    [
        (1_000_000, 32, 32_768, 100),
        (60_000, 784, 1337, 10),
        (4096, 150_000, 6, 100),
        (60_000, 784, 60_000, 10),  # one row group
        (60_000, 784, 5000, 10),
        (4096, 150_000, 900, 100),
    ],
)
@pytest.mark.parametrize("size", [256, 64])
def test_a_ranks_batch_of_sorted_rows_has_the_classes_of_a_permutation(
    rows, row_bytes, block_rows, classes, size
):
    case = Case([np.diff([*range(0, rows, block_rows), rows]).tolist()], size, 8, row_bytes=row_bytes)
    expected = classes * (1 - (1 - 1 / classes) ** (size // 8))
    for rank in (0, 3, 7):
        batches = case._batches(RankPlan(case.plan, case.layouts, 0, 0, rank, 8), 0)
        assert np.mean([len({row * classes // rows for row in batch}) for batch in batches]) > 0.8 * expected


def test_no_order_of_the_stored_rows_shows_in_an_epoch():
    batches = np.array(joined(Case([[1000] * 128], 256, 1, window_steps=40).steps()))
    assert abs(np.corrcoef(batches.ravel(), np.arange(batches.size))[0, 1]) < 0.02
    for period in (2, 10, 1000):  # as of labels that take turns, or of files that are each sorted
        halves = (batches % period < period / 2).mean(axis=1)
        assert halves.std() < 1.3 * 0.5 / 256**0.5


@pytest.mark.parametrize("days", range(24, 44))
def test_an_epoch_does_not_drift_through_days_when_a_stream_has_about_one_block(days):
    case = Case([([40] * 8 + [25]) * days], 256, 1, window_steps=1)
    twelfths = np.array_split(np.array(flat(case.steps())) / case.rows, 12)
    assert np.std([rows.mean() for rows in twelfths]) < 0.012


@pytest.mark.parametrize(("blocks", "nodes"), [(16, 2), (50, 4), (300, 8), (5000, 8)])
def test_a_node_reads_its_share_of_the_blocks_whatever_the_seed(blocks, nodes):
    one, other = (Case([[1000] * blocks], 256, 8, seed, row_bytes=1000) for seed in (0, 1))
    for ranks in np.split(np.arange(8), nodes):
        assert len(one.blocks_read(ranks)) <= blocks / nodes + 2
        assert one.blocks_read(ranks) == other.blocks_read(ranks)


@pytest.mark.parametrize("shuffle", [True, False])
def test_no_batch_is_empty_or_larger_than_asked_unless_arithmetic_forces_it(shuffle):
    for world, size, rows in product(range(1, 9), range(1, 36), range(1, 75)):
        if min(size, rows) < world:
            continue
        schedule = new_schedule(rows, size, world, size // 2 if shuffle else 0)
        assert sum(steps * n for steps, n in schedule.step_groups) == rows
        assert schedule.smallest_step >= world
        if -(-rows // size) * world <= rows:
            assert schedule.steps == -(-rows // size)
            assert max(n for _, n in schedule.step_groups) <= size
        else:
            assert schedule.steps == rows // world


@given(cases(shuffle=False))
def test_without_shuffling_each_rank_reads_one_range_in_order(case):
    by_rank = zip(*case.steps(), strict=True)
    assert [row for batches in by_rank for batch in batches for row in batch] == list(range(case.rows))


@settings(max_examples=20)
@given(cases(shuffle=True))
def test_the_order_depends_on_the_seed_and_the_epoch_alone(case):
    assume(case.rows >= 100 and case.plan.window_steps >= 3)
    case.lengths = None  # a few steps that are sorted by length have too few orders to always differ
    assert case.steps() == case.steps()
    assert case.steps() != case.steps(epoch=1)
    assert case.steps() != case.steps(replace(case.plan, seed=case.plan.seed + 1))


@pytest.mark.parametrize("size", [16, 20, 64, 300])
def test_new_runs_on_few_ranks_have_the_same_global_batches(size):
    alone, *others = (joined(Case([[300, 7, 693]], size, world).steps()) for world in (1, 2, 3, 4))
    assert others == [alone] * 3


@settings(max_examples=25)
@given(cases(most_blocks=3) | cases(most_blocks=1, is_mix=True))
def test_resuming_at_every_step_gives_the_rest(case):
    whole = case.steps(epoch=1)
    for step in range(0, len(whole) + 1, 1 + len(whole) // 12):
        assert case.resumed(case.world, step, epoch=1) == whole[step:]


@settings(max_examples=80)
@given(cases(shuffle=True, most_blocks=4) | cases(most_blocks=2, is_mix=True), st.data())
def test_any_world_size_gives_the_same_global_batches_while_each_rank_can_have_a_row(case, data):
    whole = joined(case.steps())
    step, world = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(1, case.size))
    if world > len(left := list(chain(*whole[step:]))):
        with pytest.raises(ConfigurationError, match=f"Resume with at most {len(left)} ranks"):
            case.resumed(world, step)
        return
    rest = case.resumed(world, step)
    assert is_even(rest)
    assert sorted(flat(rest)) == sorted(left)
    if world <= min(map(len, whole)) and (len(whole) > 1 or step == 0):
        assert joined(rest) == whole[step:]
    assert len(whole) < 2 or min(map(len, whole)) >= case.size // 2


@settings(max_examples=80)
@given(cases(most_blocks=4), st.data())
def test_an_epoch_survives_several_changes_of_world_size(case, data):
    plan, step, seen, rest = case.plan, 0, [], case.steps()
    for _ in range(3):
        done = len(rest) - data.draw(st.integers(0, len(rest)))
        step, seen, rest = step + done, seen + flat(rest[:done]), rest[done:]
        world = data.draw(st.integers(0, 3).map(lambda less: max(1, case.size - less)) | worlds)
        if world > case.size or 0 < len(flat(rest)) < world:
            with pytest.raises(ConfigurationError, match="at most"):
                plan_for_world_size(plan, step, world)
            continue
        plan = plan_for_world_size(plan, step, world)
        rest = case.steps(plan, world, step)
        assert step + len(rest) == plan.steps
        assert is_even(rest)
    assert sorted(seen + flat(rest)) == list(range(case.rows))
    assert plan_for_new_epoch(plan, case.layouts, case.world).steps == case.plan.steps


def test_the_last_step_has_half_a_batch_and_joins_the_one_before_for_more_ranks_than_that():
    case = Case([[641]], 64, 2)
    assert list(map(len, joined(case.steps())))[-3:] == [64, 33, 32]
    assert joined(case.resumed(32, 8)) == joined(case.steps())[8:]
    assert list(map(len, joined(case.resumed(64, 8)))) == [64, 65]


@settings(max_examples=15)
@given(st.sampled_from([2, 4, 8]), st.integers(1, 2), st.integers(0, 99))
def test_bucketing_gives_each_step_one_of_the_lengths(steps, share, seed):
    lengths = np.tile(np.arange(steps), 16 * 8 * share)
    case = Case([[len(lengths)]], 16 * 8 * share, 2, seed, window_steps=steps, lengths=lengths)
    assert all(len(set(lengths[batch])) == 1 for batch in joined(case.steps()))


@settings(max_examples=40)
@given(cases(most_blocks=3, is_mix=True))
def test_a_mix_has_its_shares_in_every_step_and_no_row_again_before_all_have_come(case):
    edges = list(accumulate(layout.rows for layout in case.layouts))
    seen = Counter(dict.fromkeys(range(case.rows), 0))
    for batch in chain(*(joined(case.steps(epoch=epoch)) for epoch in range(3))):
        found = np.bincount(np.searchsorted(edges, batch, side="right"), minlength=len(edges))
        assert len(batch) == case.size
        assert (abs(found - np.array(case.plan.sampling.mix) * case.size) < 1 + 1e-9).all()
        seen.update(batch)
        for counts in np.split(list(seen.values()), edges[:-1]):
            assert counts.max() - counts.min() <= 1


def test_a_share_of_less_than_a_row_is_kept_over_the_steps_and_each_rank_gets_the_others():
    steps = Case([[5000], [3000], [40]], 16, 2, mix=(0.7, 0.29, 0.01)).steps()
    assert np.mean(np.array(flat(steps)) >= 8000) == pytest.approx(0.01, abs=0.0005)
    assert all(5 <= sum(row < 5000 for row in batch) <= 6 for batch in chain(*steps))
