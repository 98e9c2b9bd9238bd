from types import SimpleNamespace

import pytest

from airflow_torch.reports.advice import advice
from airflow_torch.training.phase_timer import PhaseTimer
from airflow_torch.training.steady_pace import SteadyPace


def advice_after(steps, *work, network=0.0):
    """Each of `work` gives a rank's seconds in a step, by phase. In each step, all wait for the slowest."""
    timers = [SimpleNamespace(seconds=PhaseTimer().seconds) for _ in work]
    paces = list(map(SteadyPace, timers))
    for step in range(steps):
        spent = [of_rank(step) for of_rank in work]
        longest = max(sum(one.values()) for one in spent) + network
        for timer, pace, own in zip(timers, paces, spent, strict=True):
            own |= {"exchange": longest - sum(own.values())}
            timer.seconds = {phase: total + own.get(phase, 0) for phase, total in timer.seconds.items()}
            pace.after_step()
    return advice([{"rank": rank, "host": "h", "steady": pace.read()} for rank, pace in enumerate(paces)])


def takes(usual, *, every=1, at=None, compute=0, **more):
    """It computes for `usual` seconds, and spends more in every so many steps, or in one."""

    def in_step(step):
        is_due = step % every == 0 if at is None else step == at
        return {"compute": usual + compute, **more} if is_due else {"compute": usual}

    return in_step


@pytest.mark.parametrize(
    ("steps", "work"),
    [
        pytest.param(100, [takes(0.1), takes(0.1, at=0, compute=30)], id="a slow start"),
        pytest.param(100, [takes(0.1, at=0, data=30)] * 2, id="a slow first read"),
        pytest.param(100, [takes(0.1), takes(0.1, at=50, compute=8)], id="one hiccup in a short sample"),
        pytest.param(12, [takes(0.1), takes(0.4)], id="too early to tell"),
        pytest.param(2000, [takes(0.1, every=100, compute=20), takes(0.1)], id="rank 0 evaluates"),
        pytest.param(2000, [takes(0.1, every=100, checkpoint=20), takes(0.1)], id="rank 0 saves"),
        pytest.param(5000, [takes(0.005), takes(0.003)], id="rank 0 logs in very short steps"),
        pytest.param(200, [takes(0.1), takes(0.11)], id="nearly even"),
    ],
)
def test_nothing_is_said_of(steps, work):
    assert advice_after(steps, *work) is None


def test_a_slow_network_is_no_straggler():
    assert advice_after(100, takes(0.13), takes(0.09), network=0.9) is None


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_slow_in_each_step_is_named_within_seconds(rank):
    work = [takes(0.25 if number == rank else 0.1) for number in range(3)]

    assert advice_after(30, *work).startswith(
        f"Rank {rank} on h is a straggler: it takes 2.5 times as long as the others, mostly from computing"
    )


def test_a_rank_that_keeps_stalling_is_named_also_beside_a_busy_rank_0():
    busy, stalls = takes(0.1, every=100, compute=30), takes(0.1, every=10, data=2)

    assert "Rank 1 on h" in (said := advice_after(1000, busy, stalls, *[takes(0.1)] * 2))
    assert "mostly from waiting for data" in said


def test_starvation_is_named():
    assert "waits for data 40% of the time" in advice_after(100, *[takes(0.06, data=0.04)] * 2)
