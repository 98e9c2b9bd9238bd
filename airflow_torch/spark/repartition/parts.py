"""Divides a source's files among parts: those that are stored already, and those to build.

A part lists its units' ids in `sources`, and is stored under the first. It stands for as long as all of them
are in the source, and the source has the columns that it had then.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import pyarrow as pa

from airflow_torch.datasets.grouping import FEW_PARTS, fill_parts, group_units
from airflow_torch.datasets.manifest import Shard
from airflow_torch.datasets.parts import Part, find_parts, record_part
from airflow_torch.errors import DataError
from airflow_torch.sources.formats import BINARY, FORMATS, IMAGES
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.pieces import Piece
from airflow_torch.spark.repartition.config import RepartitionConfig
from airflow_torch.storage.hashing import checksum, digest
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)


class SourceFile(NamedTuple):
    listing: Listing
    piece: Piece


@dataclass(frozen=True)
class Unit:
    """Files whose rows get their splits together: one file, or with `stratify` one partition of a window."""

    name: str  # it stays as the content changes
    id: str  # a digest of all that decides its rows
    split: str | None  # where the source names the splits
    files: list[SourceFile]
    folder: str  # new units that have one folder can share a part

    @property
    def size(self) -> int:
        return sum(file.piece.size for file in self.files)


@dataclass(frozen=True)
class PlannedPart:
    units: list[Unit]
    stored: Part | None = None

    @property
    def size(self) -> int:
        return sum(unit.size for unit in self.units)

    @property
    def key(self) -> str:
        return self.units[0].id


@dataclass
class PartRows:
    """What has been written for a part."""

    shards: dict[str, list[Shard]]
    unmatched: int = 0

    def record(
        self, folder: Location, planned: PlannedPart, schema: pa.Schema, columns: Mapping[str, str | None]
    ) -> Part:
        partitions = len({unit.folder for unit in planned.units})
        details = {**columns, "unmatched_rows": self.unmatched, "partitions": partitions}
        ids = [unit.id for unit in planned.units]
        return record_part(folder, schema, self.shards, sources=ids, details=details)

    @classmethod
    def of(cls, part: Part) -> "PartRows":
        return cls(part.splits, part.details["unmatched_rows"])


@dataclass(frozen=True)
class PartStore:
    """Where a task's parts are kept."""

    workspace: Location
    family: str
    may_reuse: bool

    def find(self, units: Sequence[Unit], fits: Callable[[Part], bool]) -> tuple[list[Part], bool]:
        """The parts that hold only these units and fit, and whether another does not fit."""
        ids, misfits = {unit.id for unit in units}, set()

        def accept(part: Part) -> bool:
            if not ids.issuperset(part.sources):
                return False
            if not fits(part):
                misfits.update(part.sources)
            return fits(part)

        parts = list(find_parts(self.workspace, self.family, ids, accept).values()) if self.may_reuse else []
        return parts, bool(misfits.difference(*(part.sources for part in parts)))


def has_units(source: Source) -> bool:
    """A format of Spark's may read more than the files that it is given."""
    listings = source.all_listings
    is_known = source.is_listed and all(listing.format in FORMATS for listing in listings)
    return is_known and any(listing.files for listing in listings)


def why_one_piece(config: RepartitionConfig) -> str | None:
    """What keeps the dataset from being made of parts, as far as the arguments tell."""
    if not has_units(config.source):
        return "the source has no list of files that can be read one by one"
    if config.num_shards:
        return "num_shards spreads every file over all shards"
    if config.stratify and not config.source.window:
        return (
            "stratify deals each class over the whole source, so a change can move any row to another split. "
            "With window, it deals each partition by itself"
        )
    return None


def find_units(config: RepartitionConfig, readings: Mapping[Location, str]) -> list[Unit]:
    """In the source's order. `readings` tells how a file's text is read, where other files have a say."""
    window = config.source.window
    found: dict[tuple[str | None, str], list[tuple[SourceFile, str]]] = {}
    for split, listings in config.source.listings.items():
        for listing in listings:
            form = digest([listing.format, listing.snapshot and listing.snapshot.stored])
            for entry, piece in zip(listing.files or (), listing.partitioned_pieces, strict=True):
                is_dealt = config.stratify and window
                name = str([one.values(piece) for one in window]) if is_dealt else piece.file.uri
                state = [piece.file.uri, piece.size, entry.revision, checksum(piece.deleted), form]
                state += [repr(piece.partition), readings.get(piece.file)]
                found.setdefault((split, name), []).append((SourceFile(listing, piece), digest(state)))
    is_many = bool(window) or len(found) > FEW_PARTS
    return [
        Unit(
            digest(name),
            digest([name, [state for _, state in files]]),
            name[0],
            [file for file, _ in files],
            _folder(files[0][0], is_many),
        )
        for name, files in found.items()
    ]


def _folder(file: SourceFile, is_many: bool) -> str:
    """A partition's files mostly come and go together. A file that is one row is too small for a part."""
    listing, piece = file
    if listing.format == IMAGES:
        return ""
    return (
        repr(piece.partition) if listing.format == BINARY or (is_many and piece.partition) else piece.file.uri
    )


def plan_parts(units: Sequence[Unit], stored: Sequence[Part], *, ordered: bool) -> list[PlannedPart]:
    """Every unit once. With `ordered`, in their order."""
    places = {unit.id: place for place, unit in enumerate(units)}
    planned, taken = [], set[str]()
    for part in sorted(stored, key=lambda part: (-len(part.sources), part.key)):
        own = [places[one] for one in part.sources]
        is_in_order = own == list(range(own[0], own[0] + len(own)))
        if taken.isdisjoint(part.sources) and (is_in_order or not ordered):
            taken.update(part.sources)
            planned.append(PlannedPart([units[place] for place in own], part))
    # Folders of pictures are classes, so their parts are filled in no order of theirs.
    queue = units if ordered else sorted(units, key=attrgetter("folder", "name"))
    if not ordered:
        queue = [unit for unit in queue if unit.id not in taken]
    for (is_taken, _), alike in groupby(queue, lambda unit: (unit.id in taken, unit.folder)):
        planned += [] if is_taken else map(PlannedPart, fill_parts(alike, attrgetter("size")))
    planned.sort(key=lambda part: min(places[unit.id] for unit in part.units))
    if not ordered and all(
        unit.files[0].listing.snapshot and not unit.files[0].piece.partition for unit in units
    ):
        # A table's files have random names, and merging wants the new ones at an end.
        planned.sort(key=lambda part: part.stored.folder.name.partition("-")[2] if part.stored else "~")
    by_name = {part.units[0].name: part for part in planned}
    return [
        by_name[names[0]]
        if len(names) == 1
        else PlannedPart([u for name in names for u in by_name[name].units])
        for names in group_units({name: part.size for name, part in by_name.items()})
    ]


def log_plan(plan: Sequence[PlannedPart]) -> None:
    new = [part for part in plan if not part.stored]
    files = sum(len(unit.files) for part in new for unit in part.units)
    log.info("Keeping %s stored parts, and building %s from %s files.", len(plan) - len(new), len(new), files)


def describe_splits(parts: Sequence[PartRows], config: RepartitionConfig) -> dict[str, object]:
    """For the manifest of a dataset of these parts. Fails if a split is empty."""
    rows = {
        name: sum(shard.rows for part in parts for shard in part.shards.get(name, ()))
        for name in config.splits.names
    }
    unmatched = sum(part.unmatched for part in parts)
    _check_no_empty_split(rows, unmatched, config)
    if unmatched:
        log.warning("%s rows match no predicate of splits, and are left out.", f"{unmatched:,}")
    details = {"seed": config.seed, "shuffle": config.shuffle, "key": config.key, "unmatched_rows": unmatched}
    details |= {"refined": True} if config.refine else {}
    return details | ({"stratify": config.stratify} if config.stratify else {})


def _check_no_empty_split(rows: dict[str, int], unmatched: int, config: RepartitionConfig) -> None:
    after = "" if config.refine is None else " after refine"
    if not unmatched and not any(rows.values()):
        advice = "Check that the data has arrived" + (", and what refine filters out." if after else ".")
        raise DataError(f"The source is empty: it has no rows{after}. {advice}")
    splits = config.splits
    for index, name in enumerate(splits.names):
        if rows[name]:
            continue
        if splits.predicates:
            cause = (
                f"no row matches {splits.predicates[index]!r} and no earlier predicate. Change its predicate"
            )
        elif splits.fractions:
            unit = "key" if config.key else "row"
            cause = f"no {unit} fell into its fraction, {splits.fractions[index]:g}. Raise it, use more data"
        else:
            cause = f"its source has no rows{after}. Check that source"
        raise DataError(f"The split {name!r} is empty: {cause}, or drop the split. Rows by split: {rows}.")
