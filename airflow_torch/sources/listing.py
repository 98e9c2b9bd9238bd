"""Finds a source's files. Spark, prepare and the loader then read these files and no others."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_torch.datasets.integrity import list_shards
from airflow_torch.datasets.manifest import MANIFEST_NAME, Manifest, content_fingerprint
from airflow_torch.errors import ConfigurationError, DamagedDataError, DataError
from airflow_torch.sources import columnar
from airflow_torch.sources.formats import (
    BINARY,
    BY_EXTENSION,
    COLUMNAR,
    FORMATS,
    IMAGES,
    TEXT,
    detect_format,
    extension,
    normalize_format,
)
from airflow_torch.sources.images import ImageFolder, find_images
from airflow_torch.sources.partitions import common_folder, is_hidden, matches_glob, partition_values
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.tables.detect import SINK, TableFinder
from airflow_torch.sources.tables.sink import committed_files
from airflow_torch.sources.tables.snapshot import Snapshot
from airflow_torch.storage.credentials import Credentials, locate
from airflow_torch.storage.location import ListedFile, Location, is_inside, protocol_of, resolve_location
from airflow_torch.workspace.layout import UNFINISHED_MARKER
from airflow_torch.workspace.usage import find_enclosing_folders, mark_enclosing_in_use

if TYPE_CHECKING:
    from airflow_torch.sources.window import PartitionRange

log = logging.getLogger(__name__)

_SMALL_BYTES = 512 << 20
_SAMPLED_FILES = 16  # of each extension
_SPARKS_OWN_STORES = ("file", "hdfs", "viewfs", "webhdfs")


class EmptySourceError(DataError):
    """There is no file with content at the path."""


@dataclass(frozen=True)
class Listing:
    """One path, URI or glob. `files` is None where only Spark can reach the store."""

    location: Location
    folder: Location  # what the names of Hive partitions start from
    format: str
    files: list[ListedFile] | None
    manifest: Manifest | None = field(default=None, repr=False)  # where an operator wrote them
    snapshot: Snapshot | None = None  # where they are a table's
    images: ImageFolder | None = field(default=None, repr=False)  # where they are pictures and their shards

    @cached_property
    def pieces(self) -> list[Piece]:
        """Each file, whole."""
        if self.images:
            labels = self.images.labels
            return [
                Piece(one.location, one.size, {"label": labels[one.location]}) for one in self.files or ()
            ]
        if self.manifest:  # its parts lie outside its folder
            return [Piece(one.location, one.size, {}) for one in self.files or ()]
        paths = ((one, one.location.relative_to(self.folder)) for one in self.files or ())
        return [Piece(one.location, one.size, partition_values(path)) for one, path in paths]

    @property
    def partitioned_pieces(self) -> list[Piece]:
        """Each file, whole. A table's have the partition values of its log, whatever their folders say."""
        return self.snapshot.files if self.snapshot else self.pieces

    @property
    def must_be_fetched(self) -> bool:
        """Whether Python reads it for Spark, which has no jar for its store."""
        is_foreign = protocol_of(self.location.uri) not in _SPARKS_OWN_STORES
        return is_foreign and self.files is not None and self.format in FORMATS

    def would_include(self, file: Location) -> bool:
        """Whether a later listing would find this file, once it is there."""
        # A link further down in the source shows only once the file is there.
        same_name = (entry.location for entry in self.files or () if entry.location.name == file.name)
        return _reaches(self.location, file) or resolve_location(file) in map(resolve_location, same_name)


@dataclass(frozen=True)
class Source:
    """Files by split (None, where they are yet to be split), or else a table, a query or a database."""

    listings: dict[str | None, list[Listing]] = field(default_factory=dict)
    table: str | None = None
    sql: str | None = None
    options: dict[str, str] = field(default_factory=dict, repr=False)  # names in lower case
    schema: str | None = None
    max_bad_rows: int = 0
    jdbc: dict[str, str] = field(default_factory=dict, repr=False)  # the reader's options, password included
    has_metadata: bool = False  # whether its rows get the column _metadata
    is_filtered: bool = False  # whether the job may want only some of its partitions
    window: tuple["PartitionRange", ...] = ()  # to which the listings have been narrowed
    files_outside_window: int = 0
    footers: dict[Location, columnar.Footer] = field(default_factory=dict, repr=False, compare=False)

    def read_footers(self, format_name: str, files: Sequence[Piece]) -> list[columnar.Footer]:
        """Each is read once."""
        new = [piece for piece in files if piece.file not in self.footers]
        self.footers.update(
            zip((one.file for one in new), columnar.read_footers(format_name, new), strict=True)
        )
        return [self.footers[piece.file] for piece in files]

    @property
    def all_listings(self) -> list[Listing]:
        """The listings of every split."""
        return [listing for part in self.listings.values() for listing in part]

    @property
    def is_listed(self) -> bool:
        """Whether a change of the data would show in the listing."""
        listings = self.all_listings
        return bool(listings) and all(listing.files is not None for listing in listings)

    @property
    def is_remote(self) -> bool:
        """Whether its rows may come from another host, as those of a table or a query may."""
        return not self.listings or any(
            not one.location.is_local or (one.manifest and one.manifest.details.get("remote_source"))
            for one in self.all_listings
        )

    @property
    def remote_folders(self) -> list[Location]:
        """Those that the executors' Python must reach. It reads text and tables from HDFS too."""
        remote = (one for one in self.all_listings if one.files is not None and not one.location.is_local)
        return [
            one.folder
            for one in remote
            if one.must_be_fetched or one.format in (*TEXT, IMAGES) or one.snapshot
        ]

    @property
    def is_small(self) -> bool:
        files = (entry for listing in self.all_listings for entry in listing.files or ())
        return self.is_listed and sum(entry.size for entry in files) < _SMALL_BYTES


def unique_files(listings: Iterable[Listing]) -> list[Piece]:
    """Each once, though several splits may name it."""
    return list({piece.file: piece for listing in listings for piece in listing.pieces}.values())


def list_source(
    source: Any,
    *,
    start: Path,
    format_name: str | None,
    credentials: Credentials | None = None,
    options: Mapping[str, str] | None = None,
    workspace: Location | None = None,
    tables: TableFinder | None = None,
) -> list[Listing]:
    """`source` is a path, URI, glob or result, or a list of them. Relative paths begin at `start`."""
    names = list(source) if isinstance(source, list | tuple) else [source]
    if not names:
        raise DataError("The source is empty: it is a list that names no file.")
    locations = [_locate(name, start, credentials) for name in names]
    if workspace:
        for location in locations:
            check_workspace_outside(location, workspace)
    tables, format_name = tables or TableFinder(), format_name and normalize_format(format_name)
    listings = [
        _list_split_of_parts(one) or list_files(one, format_name, options or {}, tables, len(locations) > 1)
        for one in locations
    ]
    counts = Counter(entry.location for listing in listings for entry in listing.files or ())
    if twice := next((file for file, count in counts.items() if count > 1), None):
        raise ConfigurationError(f"source names {twice} twice, which would repeat its rows.")
    return listings


def check_workspace_outside(location: Location, workspace: Location) -> None:
    shard = resolve_location(workspace / "datasets/key/attempt/train/part-00000.parquet")
    is_visible = not any(map(is_hidden, shard.relative_to(resolve_location(location)).split("/")))
    if is_visible and _reaches(location, shard) and not is_inside(location, workspace / "datasets"):
        raise ConfigurationError(
            f"The workspace {workspace} lies inside the source {location}, so what tasks write would be read "
            "as rows. Move the workspace out of it, or narrow the source with a glob."
        )


def _reaches(source: Location, file: Location) -> bool:
    """Whether the path or glob names this file or a folder above it, as written or once resolved."""
    pairs = ((file, source), (resolve_location(file), resolve_location(source)))
    return any(matches_glob(path.uri.split("/"), glob.uri.split("/")) for path, glob in pairs)


def _locate(name: Any, start: Path, credentials: Credentials | None) -> Location:
    name = name["uri"] if is_operator_result(name) else name
    if not isinstance(name, str | os.PathLike) or not os.fspath(name).strip():
        raise ConfigurationError(
            f"source must be a path, a URI, a glob, a list of them or {{split: source}}, not {name!r}."
        )
    text = os.fspath(name)
    is_uri = "://" in text or text.startswith("file:")
    location = locate(text if is_uri else start / Path(text).expanduser(), credentials)
    mark_enclosing_in_use(location)
    return location


def list_files(
    location: Location,
    format_name: str | None,
    options: Mapping[str, str],
    tables: TableFinder,
    is_one_of_several: bool = False,
) -> Listing:
    """`options` are a reader's, with their names in lower case."""
    try:
        location.check_client()
    except ConfigurationError as error:
        if location.options or format_name == IMAGES:  # Spark would use another identity, or has no reader
            raise
        log.info("Only Spark can reach %s, so its files are not listed: %s", location, error)
        format_name = format_name or BY_EXTENSION.get(extension(location), "parquet")
        return Listing(location, location, format_name, None)
    table = tables.find(location, format_name)
    if table and table.kind != SINK:
        snapshot = tables.read(table, location, options)
        return Listing(location, snapshot.folder or location, "parquet", snapshot.entries, snapshot=snapshot)
    entries = committed_files(table.root, location) if table else location.files()
    if {location / UNFINISHED_MARKER, location / MANIFEST_NAME} <= {entry.location for entry in entries}:
        return Listing(location, location, "parquet", *_list_dataset(location))
    folder = common_folder(location, entries)
    tables.check_no_table_inside(location, folder, entries)
    if format_name == IMAGES:
        return _list_images(location, folder, entries, is_one_of_several)
    return _list_plain_files(location, folder, entries, format_name)


def _list_images(
    location: Location, folder: Location, entries: list[ListedFile], is_one_of_several: bool
) -> Listing:
    images = find_images(folder, entries, is_one_of_several=is_one_of_several)
    if not images.labels:
        others = "".join(f" {file} is {reason}." for reason, file in images.left_out.examples.items())
        raise EmptySourceError(
            f"The source is empty: there is no picture and no tar shard at {location}.{others} Check the "
            "path, and unpack a zip file first."
        )
    return Listing(
        location, folder, IMAGES, [one for one in entries if one.location in images.labels], images=images
    )


def _list_plain_files(
    location: Location, folder: Location, entries: list[ListedFile], format_name: str | None
) -> Listing:
    # An extension that the other files have shows that _x.txt is data. Cameras write _DSC0001.JPG.
    usual = (e.location for e in entries if format_name == BINARY or not e.location.name.startswith("_"))
    known = (ending for ending, name in BY_EXTENSION.items() if format_name in (None, name))
    endings = {*known, *map(extension, usual)} - {""}
    files = [entry for entry in entries if entry.location == location or _is_data(entry, folder, endings)]
    if not (filled := [entry for entry in files if entry.size]):
        found = "no file that has content" if files else "no data file" if location.exists() else "nothing"
        raise EmptySourceError(
            f"The source is empty: there is {found} at {location}. Check the path and what fills it."
        )
    if format_name is None or format_name in TEXT:
        format_name = _common_format(location, filled, format_name)
    if format_name == BINARY and (empty := [entry.location for entry in files if not entry.size]):
        log.warning("%s files have 0 bytes and give no row, such as %s.", f"{len(empty):,}", empty[0])
    for entry in files:
        if not entry.size and format_name in COLUMNAR and extension(entry.location) in BY_EXTENSION:
            raise DataError(f"{entry.location} has 0 bytes, so it is not a whole file. Restore or remove it.")
    return Listing(location, folder, format_name, filled, _find_split_manifest(location, filled))


def _is_data(entry: ListedFile, folder: Location, endings: set[str]) -> bool:
    """Spark would skip _x.csv as it does _SUCCESS; we do not."""
    *folders, name = entry.location.relative_to(folder).split("/")
    if any(map(is_hidden, folders)) or name.startswith(".") or name.endswith(("._COPYING_", "_$folder$")):
        return False
    return not name.startswith("_") or extension(entry.location) in endings


def _common_format(location: Location, files: list[ListedFile], given: str | None) -> str:
    by_ending = defaultdict(list)
    for entry in files:
        by_ending[extension(entry.location)].append(entry.location)
    sample = [file for alike in by_ending.values() for file in alike[:_SAMPLED_FILES]]
    with ThreadPoolExecutor(16) as pool:
        formats = dict(zip(pool.map(partial(detect_format, given=given), sample), sample, strict=True))
    if len(formats) > 1:
        found = " and ".join(f"{name} ({file.name})" for name, file in formats.items())
        raise ConfigurationError(
            f"A source must have one format, and {location} holds {found}. Narrow it with a glob."
        )
    return next(iter(formats))


def is_operator_result(source: Any) -> bool:
    """Whether it is what an operator returned, rather than `{split: source}`."""
    return isinstance(source, Mapping) and {"version", "uri", "fingerprint"} <= source.keys()


def _list_dataset(folder: Location) -> tuple[list[ListedFile], Manifest]:
    """The files of every split of a dataset that an operator wrote."""
    manifest = Manifest.read(folder)
    if manifest.kind != "parquet":
        raise ConfigurationError(
            f"{folder} is a prepared dataset, whose rows are encoded. Name the rows that it was made from."
        )
    return list_shards(folder, manifest.splits), manifest


def _read_parent_manifest(folder: Location) -> Manifest | None:
    if folder.parent not in (dataset for _, dataset in find_enclosing_folders(folder)):
        return None
    try:
        return Manifest.read(folder.parent)
    except (FileNotFoundError, DamagedDataError):
        return None


def _list_split_of_parts(folder: Location) -> Listing | None:
    """<uri>/<split> holds only links, and on an object store nothing."""
    whole = _read_parent_manifest(folder)
    if not (whole and whole.parts and whole.kind == "parquet" and folder.name in whole.splits):
        return None
    splits = {"train": whole.splits[folder.name]}
    manifest = replace(whole, fingerprint=content_fingerprint(splits, {}), splits=splits)
    return Listing(folder, folder, "parquet", list_shards(folder.parent, splits), manifest)


def _find_split_manifest(folder: Location, entries: list[ListedFile]) -> Manifest | None:
    """The manifest of these files alone, if they are a whole split of an operator's, as predictions are."""
    if (manifest := _read_parent_manifest(folder)) is None:
        return None
    shards = sorted(manifest.splits.get(folder.name, ()), key=attrgetter("path"))
    is_whole = [(entry.location, entry.size) for entry in entries] == [
        (folder.parent / shard.path, shard.size) for shard in shards
    ]
    if not (is_whole and manifest.has_content_fingerprint):
        return None
    splits = {"train": shards}
    return replace(manifest, fingerprint=content_fingerprint(splits, {}), splits=splits)
