"""Takes turns between measures, so that a busy moment of the machine falls on all of them."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

from benchmarks.loader_parts.baselines import Epochs

ROUNDS = 5


def interleaved(measures: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The median of each. A first round warms the page cache, and is not counted."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(1 + ROUNDS)]
    return {name: median(taken[name] for taken in rounds[1:]) for name in measures}


def rows_per_second(epochs: Epochs, rows: int) -> float:
    began = perf_counter()
    seen = sum(batch["y"].shape[0] for batch in epochs())
    seconds = perf_counter() - began
    if seen != rows:
        raise AssertionError(f"An epoch had {seen:,} rows, not {rows:,}.")
    return rows / seconds
