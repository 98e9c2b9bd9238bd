"""The lane plan by itself: rows are numbers, and nothing is read."""

from dataclasses import replace
from itertools import accumulate, chain, product

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.block_layout import PART_BYTES, BlockLayout
from airflow_torch.loading.plan import RankPlan, new_plan, plan_for_world_size
from airflow_torch.loading.schedule import new_schedule

worlds = st.integers(1, 8)


class Case:
    def __init__(self, blocks, size, world, shuffle, seed=0, window_steps=3, part_rows=1000, lengths=None):
        self.starts = [0, *accumulate(blocks)]
        self.layout = BlockLayout(blocks, PART_BYTES // part_rows)
        self.lengths = lengths  # of each row, to bucket by
        self.rows, self.size, self.world = sum(blocks), size, world
        plan = new_plan(self.layout, size, world, shuffle=shuffle, seed=seed)
        self.plan = replace(plan, window_steps=window_steps)

    def steps(self, plan=None, world=None, step=0, epoch=0):
        """[step][rank] -> row numbers"""
        plan, world = plan or self.plan, world or self.world
        if step == plan.steps:
            return []
        ranks = [RankPlan(plan, self.layout, epoch, step, rank, world) for rank in range(world)]
        return list(zip(*map(self._batches, ranks), strict=True))

    def _batches(self, rank):
        lanes = [
            [self.starts[piece.block] + row for piece in pieces for row in range(piece.start, piece.stop)]
            for pieces in rank.pieces()
        ]
        for window in rank.windows():
            rows = np.array(
                [lane.pop(0) for lane, n in zip(lanes, window.lane_rows, strict=True) for _ in range(n)]
            )
            for steps in rank.steps(window, None if self.lengths is None else self.lengths[rows]):
                yield from rows[steps.positions].tolist()
        assert not any(lanes)


@st.composite
def cases(draw, shuffle=None, most_blocks=8):
    world = draw(worlds)
    blocks = draw(st.lists(st.integers(0, 50), min_size=1, max_size=most_blocks))
    assume(sum(blocks) >= world)
    size = draw(st.integers(1, 12).map(lambda rows: rows * world) | st.integers(world, 70))
    shuffle = draw(st.booleans()) if shuffle is None else shuffle
    seed, window_steps, part_rows = (
        draw(st.integers(-1, 3)),
        draw(st.integers(1, 6)),
        draw(st.integers(3, 60)),
    )
    longest = draw(st.sampled_from([None, None, 0, 3, 100_000])) if shuffle else None
    lengths = None if longest is None else np.random.default_rng(0).integers(0, longest + 1, sum(blocks))
    return Case(blocks, size, world, shuffle, seed, window_steps, part_rows, lengths)


def joined(steps):
    return [list(chain(*step)) for step in steps]


def flat(steps):
    return list(chain(*joined(steps)))


@given(cases())
def test_each_row_comes_once_in_equal_steps_with_no_empty_batch(case):
    steps = case.steps()
    assert len(steps) == case.plan.steps
    assert sorted(flat(steps)) == list(range(case.rows))
    assert all(all(step) for step in steps)
    rank = RankPlan(case.plan, case.layout, 0, 0, 0, case.world)
    runs = [run for window in rank.windows() for run in rank.steps(window)]
    assert [run.global_rows for run in runs for _ in run.positions] == list(map(len, joined(steps)))


@given(st.integers(2, 9), st.integers(1, 4), st.integers(0, 99))
def test_lanes_with_the_same_lengths_are_bucketed_with_no_padding(steps, share, seed):
    lane = np.repeat(np.arange(steps), share)
    lengths = np.concatenate([np.random.default_rng(number).permutation(lane) for number in range(16)])
    case = Case([len(lengths)], 16 * share, 2, True, seed, window_steps=steps, lengths=lengths)
    assert all(len(set(lengths[batch])) == 1 for batch in joined(case.steps()))


@pytest.mark.parametrize("shuffle", [True, False])
def test_no_batch_is_empty_or_larger_than_asked_unless_arithmetic_forces_it(shuffle):
    for world, size, rows in product(range(1, 9), range(1, 36), range(1, 75)):
        if min(size, rows) < world:
            continue
        schedule = new_schedule(rows, size, world, shuffle=shuffle)
        owners = schedule.lanes_by_rank(world)
        shares = [schedule.rows_per_step(n, lanes) for _, n in schedule.step_groups for lanes in owners]
        assert [lane for lanes in owners for lane in lanes] == list(range(schedule.lanes))
        assert sum(steps * n for steps, n in schedule.step_groups) == rows
        assert min(shares) >= 1
        if -(-rows // size) * world <= rows:
            assert schedule.steps == -(-rows // size)
            assert max(n for _, n in schedule.step_groups) <= size
            assert size % world or max(shares) <= size // world
        else:
            assert schedule.steps == rows // world


@given(cases(shuffle=False))
def test_without_shuffling_each_rank_reads_one_range_in_order(case):
    by_rank = zip(*case.steps(), strict=True)
    assert [row for batches in by_rank for batch in batches for row in batch] == list(range(case.rows))


@settings(max_examples=50)
@given(cases(shuffle=True))
def test_the_order_depends_on_the_seed_and_the_epoch_alone(case):
    assume(case.rows >= 100 and case.plan.window_steps >= 3)
    assert case.steps() == case.steps()
    case.lengths = None  # a few steps that are sorted by length have too few orders to always differ
    assert case.steps() != case.steps(epoch=1)
    assert case.steps() != case.steps(replace(case.plan, seed=case.plan.seed + 1))


@given(cases(shuffle=True))
def test_a_rank_keeps_its_rows_from_epoch_to_epoch(case):
    first, second = ([set(chain(*rank)) for rank in zip(*case.steps(epoch=e), strict=True)] for e in (0, 1))
    assert first == second


@pytest.mark.parametrize("size", [4, 8, 16, 20, 64])
def test_new_runs_on_1_2_and_4_ranks_have_the_same_global_batches(size):
    alone, *others = (joined(Case([300, 7, 693], size, world, True).steps()) for world in (1, 2, 4))
    assert others == [alone, alone]


@settings(max_examples=60)
@given(cases(most_blocks=3))
def test_resuming_at_every_step_gives_the_rest(case):
    whole = case.steps()
    for step in range(len(whole) + 1):
        assert case.steps(plan_for_world_size(case.plan, step, case.world), step=step) == whole[step:]


@given(cases(shuffle=True), worlds, st.data())
def test_another_world_size_gives_the_same_global_batches(case, world, data):
    whole = joined(case.steps())
    step = data.draw(st.integers(0, len(whole)))
    if world > min(map(len, whole)):
        with pytest.raises(ConfigurationError, match="Resume with at most"):
            plan_for_world_size(case.plan, step, world)
        return
    rest = case.steps(plan_for_world_size(case.plan, step, world), world, step)
    if not case.plan.schedule.has_single_row_batch(world, step):
        assert joined(rest) == whole[step:]
    assert sorted(flat(rest)) == sorted(chain(*whole[step:]))
    assert all(all(batches) for batches in rest)


@st.composite
def short_ends(draw):
    """A few rows more than some full steps."""
    world = draw(st.sampled_from([1, 2, 3, 5, 7, 12, 16, 20]))
    size = draw(st.integers(2, 5).map(lambda rows: rows * world) | st.integers(2 * world, 5 * world))
    rows = draw(st.integers(1, 7)) * size + draw(st.integers(1, 2 * world))
    shuffle = draw(st.booleans())
    lengths = np.random.default_rng(0).integers(0, 9, rows) if shuffle and draw(st.booleans()) else None
    return Case([rows], size, world, shuffle, window_steps=draw(st.integers(1, 9)), lengths=lengths)


def smallest(steps):
    return min(len(batch) for step in steps for batch in step)


@settings(max_examples=300)
@given(short_ends() | cases())
def test_no_batch_has_one_row_unless_arithmetic_forces_it(case):
    steps = case.steps()
    assert sorted(flat(steps)) == list(range(case.rows))
    assert (smallest(steps) > 1) == (case.rows >= 2 * case.world * len(steps))
    if smallest(steps) > 1:
        assert len(steps) == -(-case.rows // case.size)
        assert max(map(len, joined(steps))) <= case.size
        assert case.size % case.world or max(map(len, chain(*steps))) <= case.size // case.world


@settings(max_examples=150)
@given(short_ends(), st.lists(st.sampled_from([1, 2, 3, 8, 12, 16]), min_size=1, max_size=3), st.data())
def test_resumes_at_other_world_sizes_have_no_batch_of_one_row_where_that_can_be_had(case, worlds, data):
    plan, step, seen, rest = case.plan, 0, [], case.steps()
    for world in worlds:
        done = data.draw(st.integers(0, len(rest) - 1))
        step, seen, rest = step + done, seen + flat(rest[:done]), rest[done:]
        if (
            world > min(plan.schedule.lanes, *(size for _, size in plan.schedule.step_groups))
            and plan.shuffle
        ):
            continue
        if world > min(case.size, len(flat(rest))):
            continue
        plan = plan_for_world_size(plan, step, world)
        rest, lanes = case.steps(plan, world, step), plan.schedule.lanes
        # Within a shuffled epoch the lanes are fixed, and a step is sure to have two rows from each.
        is_free = not plan.shuffle or step == 0
        is_even = lanes % world == case.size % lanes == 0
        if (is_free or is_even) and len(flat(rest)) >= 2 * (world if is_free else lanes) * len(rest):
            assert smallest(rest) > 1
        assert smallest(rest) == 1 or max(map(len, joined(rest))) <= case.size
    assert sorted(seen + flat(rest)) == list(range(case.rows))


def test_a_last_step_of_one_row_does_not_stop_a_larger_world():
    case = Case([641], 64, 2, True)
    assert [len(batch) for batch in joined(case.steps())][-3:] == [64, 49, 16]
    assert all(case.steps(plan_for_world_size(case.plan, 10, 16), 16, 10)[0])
    with pytest.raises(ConfigurationError, match=r"16 lanes.*at most 16 ranks"):
        plan_for_world_size(case.plan, 10, 17)


@settings(max_examples=120)
@given(cases(shuffle=False), st.lists(worlds, min_size=1, max_size=3), st.data())
def test_an_unshuffled_epoch_survives_several_changes_of_world_size(case, later_worlds, data):
    plan, step, seen, rest = case.plan, 0, [], case.steps()
    for world in later_worlds:
        done = data.draw(st.integers(0, len(rest)))
        step, seen, rest = step + done, seen + flat(rest[:done]), rest[done:]
        if world > case.size or 0 < len(flat(rest)) < world:
            with pytest.raises(ConfigurationError, match="at most"):
                plan_for_world_size(plan, step, world)
            continue
        plan = plan_for_world_size(plan, step, world)
        rest = case.steps(plan, world, step)
        assert step + len(rest) == plan.steps
        assert all(all(batches) for batches in rest)
    assert sorted(seen + flat(rest)) == list(range(case.rows))
