"""What an operator wrote, as a source: its manifest says which files there are, and what they hold."""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.integrity import check_listing
from airflow_torch.datasets.manifest import Manifest, content_fingerprint
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.storage.location import FileEntry, Location
from airflow_torch.workspace.usage import ours_around


def is_result(source: Any) -> bool:
    """Whether it is what an operator returned, rather than `{split: source}`."""
    return isinstance(source, Mapping) and {"version", "uri", "fingerprint"} <= source.keys()


def files_of_dataset(folder: Location, entries: list[FileEntry]) -> tuple[list[FileEntry], Manifest]:
    """Those of every split."""
    manifest = Manifest.read(folder)
    if manifest.kind != "parquet":
        raise ConfigurationError(
            f"{folder} is a prepared dataset, whose rows are encoded. Name the rows that it was made from."
        )
    check_listing(Dataset(folder.uri, folder, manifest))
    listed = {entry.location: entry for entry in entries}
    return [listed[folder / shard.path] for shards in manifest.splits.values() for shard in shards], manifest


def as_own_split(folder: Location, entries: list[FileEntry]) -> Manifest | None:
    """The manifest of these files alone, if they are a whole split of an operator's, as predictions are."""
    if folder.parent not in (dataset for _, dataset in ours_around(folder)):
        return None
    try:
        manifest = Manifest.read(folder.parent)
    except (FileNotFoundError, DamagedDataError):
        return None
    shards = sorted(manifest.splits.get(folder.name, ()), key=attrgetter("path"))
    is_whole = [(entry.location, entry.size) for entry in entries] == [
        (folder.parent / shard.path, shard.size) for shard in shards
    ]
    if not (is_whole and manifest.goes_by_content):
        return None
    splits = {"train": shards}
    return replace(manifest, fingerprint=content_fingerprint(splits, {}), splits=splits)
