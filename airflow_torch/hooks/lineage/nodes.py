"""Describes what a task has read or written as a node of the graph: a stable name, and this run's version."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import Manifest, all_shards
from airflow_torch.hooks.lineage.names import Name, location_name, source_name
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.sources.columnar import read_footers
from airflow_torch.sources.formats import COLUMNAR
from airflow_torch.sources.listing import Listing, Source, unique_files
from airflow_torch.sources.partitions import partition_types
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.tables.dataset import table_dataset
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import ListedFile, Location
from airflow_torch.workspace.layout import DATASETS, RUNS, UNFINISHED_MARKER
from airflow_torch.workspace.model_files import model_at
from airflow_torch.workspace.usage import find_enclosing_folders

log = logging.getLogger(__name__)

_MOST_COUNTED_FILES = 256  # each takes a read of its footer


@dataclass
class Node:
    name: Name
    kind: str | None = None  # FILE, TABLE or MODEL
    version: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    rows: int | None = None
    size: int | None = None
    files: int | None = None
    folder: Name | None = None  # where this version lies, if the name does not say

    def take_figures(self, manifest: Manifest) -> "Node":
        shards = all_shards(manifest.splits)
        self.columns, self.rows = _columns(manifest.schema), sum(manifest.rows.values())
        self.size, self.files = sum(shard.size for shard in shards), len(shards)
        return self


@contextmanager
def optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("The task's lineage lacks %s: %s", what, error)


def describe_location(location: Location) -> Node:
    """An operator's result, or a model or a prepared dataset that lies anywhere."""
    node = _in_workspace(location)
    if node and node.kind == "FILE":
        with optional("a dataset's columns and rows"):
            node.take_figures(Manifest.read(_enclosing_folder(location) or location))
        return node
    if (model := model_at(location)) is None:
        return node or Node(source_name(location), "FILE")
    node = node or Node(location_name(model.parent), "MODEL", _files_version(model.files()))
    node.folder = node.folder and location_name(model.parent)
    with optional("a model's columns"):
        inputs = ModelInputs.read_beside(model)
        node.columns = _columns(inputs.schema) if inputs and inputs.schema else {}
    return node


def describe_dataset(dataset: Dataset) -> Node:
    location, manifest = Location(dataset.uri, dataset.folder.options), dataset.manifest
    if dataset.table_version:
        node = _table(manifest.details["tables"][0], location)
    else:
        node = _in_workspace(location) or Node(source_name(location), "FILE", manifest.fingerprint)
    return node.take_figures(manifest)


def describe_files(source: Source, details: Mapping[str, Any]) -> list[Node]:
    """`details` are those of the dataset that was made of them."""
    groups: dict[tuple[Name, str | None], tuple[Node, list[Listing]]] = {}
    for listings in source.listings.values():
        for listing in listings:
            node = _name_listing(listing, is_one_of_several=len(listings) > 1)
            groups.setdefault((node.name, node.version), (node, []))[1].append(listing)
    for node, listings in groups.values():
        with optional("a source's columns and rows"):
            _add_figures(node, listings, details)
        if len(groups) == 1 and {one.format for one in listings} == {"csv"}:
            node.rows = details.get("csv", {}).get("rows")
    return [node for node, _ in groups.values()]


def _name_listing(listing: Listing, *, is_one_of_several: bool) -> Node:
    if listing.snapshot:
        return _table(listing.snapshot.described, listing.location)
    # A list of files is as a rule another one each day, so they go by their folder.
    place = listing.folder if is_one_of_several else listing.location
    return _in_workspace(listing.location) or Node(source_name(place), "FILE")


def _add_figures(node: Node, listings: Sequence[Listing], details: Mapping[str, Any]) -> None:
    first = listings[0]
    node.columns = details.get("source_columns", {})
    if first.files is None:
        return
    entries = list({one.location: one for listing in listings for one in listing.files or ()}.values())
    node.version = node.version or _files_version(entries)
    node.size, node.files = sum(one.size for one in entries), len(entries)
    can_count = len(entries) <= _MOST_COUNTED_FILES
    if first.snapshot:
        node.columns = _columns(first.snapshot.schema)
        if can_count:
            tables = (table_dataset("", one.folder, one.snapshot) for one in listings if one.snapshot)
            node.rows = sum(table.rows["train"] for table in tables)
    elif first.format in COLUMNAR:
        can_count, files = can_count and first.format == "parquet", unique_files(listings)
        footers = read_footers(first.format, files if can_count else files[-1:], with_extents=can_count)
        node.columns = _columns(footers[-1].schema) | _partition_columns(files)
        if can_count:
            node.rows = sum(rows for footer in footers for rows, _, _ in footer.extents)
    elif "csv" in details:
        node.columns = {name: column["type"] for name, column in details["csv"]["columns"].items()}
        node.columns |= _partition_columns(unique_files(listings))


def _partition_columns(files: Sequence[Piece]) -> dict[str, str]:
    return {name: str(kind) for name, kind in partition_types(one.partition for one in files).items()}


def _in_workspace(location: Location) -> Node | None:
    """Each run writes a new folder, so a result goes by the task that built it, whoever reads it."""
    if (folder := _enclosing_folder(location)) is None:
        return None
    *above, dag, _, task, _ = folder.uri.split("/")
    if folder.name.isdigit() and above[-1] == RUNS:
        kind, path = "MODEL", [*above[:-1], "models", dag, task.partition("@")[0]]
    elif folder.parent.parent.name == DATASETS:
        builder = (folder / UNFINISHED_MARKER).read_json().get("task", [folder.parent.name])
        kind, path = "FILE", [folder.parent.parent.uri, *builder]
    else:
        return None
    name = location_name(Location("/".join(path), location.options))
    return Node(name, kind, folder.uri, folder=source_name(location))


def _enclosing_folder(location: Location) -> Location | None:
    return next((folder for _, folder in find_enclosing_folders(location)), None)


def _table(described: Mapping[str, Any], near: Location) -> Node:
    """By its folder and its own version, as Spark's integration reports it."""
    version = described.get("version", described.get("snapshot_id"))
    name = location_name(Location.parse(described["table"], near.options))
    return Node(name, "TABLE", None if version is None else str(version))


def _files_version(entries: Sequence[ListedFile]) -> str:
    return digest([[entry.location.uri.partition("?")[0], entry.size, entry.revision] for entry in entries])


def _columns(schema: pa.Schema) -> dict[str, str]:
    return {column.name: str(column.type) for column in schema}
