"""Decides which units of a source, such as its files or partitions, share a part.

A unit has a part to itself while there are few. Past that, runs of small neighbours are merged. A run ends
at a unit whose name has a rare hash, so it stays the same as a window moves. The runs at the two ends of
the window are incomplete and stay unmerged, so most moves build only what is new.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain, pairwise
from typing import TypeVar

from airflow_torch.storage.hashing import digest

T = TypeVar("T")

FEW_PARTS = 64
MERGED_BYTES = 256 << 20
_RUN_LENGTH = 16  # on average; each level merges so many runs of the one below


def group_units(sizes: Mapping[str, int]) -> list[list[str]]:
    """The names of each part's units, in order. `sizes` has each unit's bytes, with new units at an end."""
    groups = [[name] for name in sizes]
    period = _RUN_LENGTH
    while len(groups) > FEW_PARTS:
        starts = [at for at, group in enumerate(groups) if int(digest(group[0]), 16) % period == 0]
        if len(starts) < 2:
            break
        merged = groups[: starts[0]]
        for start, end in pairwise(starts):
            merged += _merge(groups[start:end], sizes)
        groups = merged + groups[starts[-1] :]
        period *= _RUN_LENGTH
    return groups


def fill_parts(items: Iterable[T], size_of: Callable[[T], int]) -> list[list[T]]:
    """Neighbours together, up to MERGED_BYTES. A larger item is by itself."""
    parts: list[list[T]] = []
    room = 0
    for item in items:
        size = size_of(item)
        if not parts or size > room:
            parts.append([])
            room = MERGED_BYTES
        parts[-1].append(item)
        room -= size
    return parts


def _merge(run: list[list[str]], sizes: Mapping[str, int]) -> list[list[str]]:
    parts = fill_parts(run, lambda group: sum(sizes[name] for name in group))
    return [list(chain.from_iterable(groups)) for groups in parts]
