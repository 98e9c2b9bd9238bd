"""Narrows a source to a range of its partitions, without opening a file."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import is_unset, suggest
from airflow_torch.sources.listing import EmptySourceError, Listing
from airflow_torch.sources.pieces import Piece

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d.*)?)?")
_EXAMPLE = "{'day': ('{{ macros.ds_add(ds, -29) }}', '{{ ds }}')}"


@dataclass(frozen=True)
class PartitionRange:
    """Both ends are inside it, and an end that is None is open."""

    columns: tuple[str, ...]  # several for year/month/day
    first: str | None
    last: str | None

    def __str__(self) -> str:
        return f"{'/'.join(self.columns)} from {self.first or 'the first'} to {self.last or 'the last'}"

    def values(self, piece: Piece) -> tuple[str | None, ...]:
        known = {name.lower(): value for name, value in piece.partition.items()}
        for name in (name for name in self.columns if name.lower() not in known):
            advice = suggest(name, list(piece.partition)) if known else "Filter other columns in refine."
            raise ConfigurationError(
                f"window names {name!r}, which is no partition column of {piece.file}. {advice}"
            )
        found = (known[name.lower()] for name in self.columns)
        return tuple(None if value is None else str(value) for value in found)

    def holds(self, piece: Piece) -> bool:
        values = [value for value in self.values(piece) if value is not None]
        return (
            len(values) == len(self.columns)
            and (self.first is None or self._compare(values, self.first) >= 0)
            and (self.last is None or self._compare(values, self.last) <= 0)
        )

    def _compare(self, values: list[str], end: str) -> int:
        ends = [end] if len(values) == 1 else re.split(r"[-/T :]", end)
        for name, value, wanted in zip(self.columns, values, ends, strict=False):
            if (kind := _kind(value)) != _kind(wanted):
                raise ConfigurationError(
                    f"window compares {name}={value}, which is {kind}, with {wanted!r}, which is "
                    f"{_kind(wanted)}. Write the window's ends as the partitions are written."
                )
            one, other = _comparable(value, wanted)
            if one != other:
                return 1 if one > other else -1
        return 0


def parse_window(window: Any) -> tuple[PartitionRange, ...]:
    if is_unset(window):
        return ()
    if not isinstance(window, Mapping) or not all(
        isinstance(name, str) and isinstance(ends, list | tuple) and len(ends) == 2
        for name, ends in window.items()
    ):
        raise ConfigurationError(
            f"window must give a partition column's first and last value, like {_EXAMPLE}, not {window!r}."
        )
    return tuple(
        PartitionRange(tuple(name.split("/")), *(None if is_unset(end) else str(end).strip() for end in ends))
        for name, ends in window.items()
    )


def narrow_to_window(listings: list[Listing], window: tuple[PartitionRange, ...]) -> list[Listing]:
    if not window:
        return listings
    if narrowed := [one for listing in listings if (one := _narrow(listing, window)).files]:
        for span in window:
            last = replace(span, first=span.last)
            if span.last and not any(
                last.holds(piece) for listing in narrowed for piece in listing.partitioned_pieces
            ):
                log.warning("The window takes %s, and its last partition is not there. Has it arrived?", span)
        return narrowed
    raise EmptySourceError(
        f"The source is empty: {listings[0].location} has no partition with {' and '.join(map(str, window))}"
        ". Check window, and that the data has arrived."
    )


def _narrow(listing: Listing, window: tuple[PartitionRange, ...]) -> Listing:
    if listing.files is None:
        raise ConfigurationError(
            f"window chooses among listed files, and only Spark can reach {listing.location}. Install the "
            "store's fsspec package, or filter in refine."
        )
    inside = [piece for piece in listing.partitioned_pieces if all(one.holds(piece) for one in window)]
    files = {piece.file for piece in inside}
    return replace(
        listing,
        files=[entry for entry in listing.files if entry.location in files],
        snapshot=listing.snapshot and replace(listing.snapshot, files=inside),
    )


def _kind(text: str) -> str:
    return "a number" if _NUMBER.fullmatch(text) else "a date" if _DATE.fullmatch(text) else "text"


def _comparable(value: str, end: str) -> tuple[Any, Any]:
    if _NUMBER.fullmatch(value):
        return float(value), float(end)
    if _DATE.fullmatch(value):  # by what both tell, so that a day holds all of its hours
        length = min(len(value), len(end))
        return value[:length].replace("T", " "), end[:length].replace("T", " ")
    return value, end
