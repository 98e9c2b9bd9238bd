"""One plain sentence on what holds a training back, from each rank's `SteadyPace`."""

from statistics import fmean, median
from typing import Any

_FEWEST_SECONDS, _FEWEST_STEPS = 5.0, 10
# In a shorter sample, one hiccup can make a rank look slow.
_LONG_SECONDS = 60.0
_STARVED_SHARE = 0.25
_STRAGGLER_FACTOR = 1.3
_STRAGGLER_SHARE = 0.15  # of the whole time, or a slow network would look like one
_LOGGING_SECONDS = 0.003  # what rank 0 may need in each step to keep the metrics

Rank = dict[str, Any]


def advice(ranks: list[Rank]) -> str | None:
    paces = [{**rank, **rank["steady"]} for rank in ranks if rank.get("steady")]
    timed = [rank for rank in paces if _seconds(rank) >= _FEWEST_SECONDS and rank["steps"] >= _FEWEST_STEPS]
    if not timed:
        return None
    return _straggler(timed) or _starvation(timed)


def _straggler(ranks: list[Rank]) -> str | None:
    """A rank 0 that is only busy with its own work must not hide another."""
    for suspect in sorted(ranks, key=_busy_share, reverse=True)[:2]:
        others = [rank for rank in ranks if rank is not suspect]
        if others and _is_straggler(suspect, others):
            return _describe(suspect, others)
    return None


def _is_straggler(rank: Rank, others: list[Rank]) -> bool:
    usual = median(map(_busy_share, others))
    if not usual or _busy_share(rank) < max(_STRAGGLER_FACTOR * usual, usual + _STRAGGLER_SHARE):
        return False
    # Rank 0 logs, evaluates and saves for all of them, so it must be slow in most steps.
    if rank["rank"] and _seconds(rank) >= _LONG_SECONDS:
        return True
    step = rank["usual_step"] - (0 if rank["rank"] else _LOGGING_SECONDS)
    return step >= _STRAGGLER_FACTOR * median(other["usual_step"] for other in others)


def _describe(straggler: Rank, others: list[Rank]) -> str:
    doing = {"compute": "computing", "data": "waiting for data", "checkpoint": "saving checkpoints"}
    extra = {
        phase: _share(straggler, phase) - median(_share(one, phase) for one in others) for phase in doing
    }
    return (
        f"Rank {straggler['rank']} on {straggler['host']} is a straggler: it takes "
        f"{_busy_share(straggler) / median(map(_busy_share, others)):.1f} times as long as the others, "
        f"mostly from {doing[max(extra, key=extra.__getitem__)]}, and they wait for it."
    )


def _starvation(ranks: list[Rank]) -> str | None:
    share = fmean(_share(rank, "data") for rank in ranks)
    if share < _STARVED_SHARE:
        return None
    return (
        f"Training is starved: it waits for data {share:.0%} of the time, so raise the loader's prefetch, "
        "read fewer columns, or move decoding into PrepareOperator."
    )


def _seconds(rank: Rank) -> float:
    return sum(rank["phases"].values())


def _share(rank: Rank, phase: str) -> float:
    return rank["phases"].get(phase, 0) / _seconds(rank)


def _busy_share(rank: Rank) -> float:
    return 1 - _share(rank, "exchange")
