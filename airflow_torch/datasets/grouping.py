"""Decides which units of a source, such as its files or partitions, share a part.

A unit has a part to itself while there are few. Past that, runs of small neighbours are merged. A run ends
at a unit whose name has a rare hash, so it stays the same as a window moves. The runs at the two ends of
the window are incomplete and stay unmerged, so most moves build only what is new.
"""

from collections.abc import Mapping
from itertools import pairwise

from airflow_torch.storage.hashing import digest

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


def _merge(run: list[list[str]], sizes: Mapping[str, int]) -> list[list[str]]:
    merged: list[list[str]] = []
    room = 0
    for group in run:
        size = sum(sizes[name] for name in group)
        if not merged or size > room:
            merged.append([])
            room = MERGED_BYTES
        merged[-1] += group
        room -= size
    return merged
