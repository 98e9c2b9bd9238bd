"""Gathers a dataset's shards in one folder: its own, for other programs to read, or a new one elsewhere."""

import logging
import os
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from airflow_torch.datasets.attachments import attachments_of
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.integrity import check_listing, download_shard, list_shards
from airflow_torch.datasets.manifest import BAD_ROWS_NAME, FORMAT_VERSION, Manifest, Shard
from airflow_torch.datasets.prefetch import Prefetcher
from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.disk_full import explain_disk_full
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import UNFINISHED_MARKER

log = logging.getLogger(__name__)

_THREADS = 4


def own_paths(manifest: Manifest) -> dict[str, Shard]:
    """Each shard by a path in the dataset's own folder. Those of one split sort in their stored order."""
    return {
        f"{split}/part-{number:05d}-{shard.path.rpartition('-')[2]}" if shard.part else shard.path: shard
        for split, shards in manifest.splits.items()
        for number, shard in enumerate(shards)
    }


def link_split_folders(dataset: Dataset) -> None:
    """On a disk, other programs then find each split's files in <uri>/<split>."""
    if not (dataset.folder.is_local and dataset.manifest.parts):
        return
    with suppress(OSError):  # a file system without links
        for path, shard in own_paths(dataset.manifest).items():
            link = Path(dataset.folder.uri, path)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(os.path.relpath(shard.file(dataset.folder).uri, link.parent))


def fill_split_folders(dataset: Dataset) -> None:
    """Where there are no links, as on an object store, put copies in <uri>/<split> for a script to read."""
    if not dataset.manifest.parts or dataset.manifest.kind != "parquet":
        return
    there = {entry.location for entry in dataset.folder.files()}
    paths = own_paths(dataset.manifest)
    if missing := {path: shard for path, shard in paths.items() if dataset.folder / path not in there}:
        log.info(
            "Copying %d shards into %s, where the script may look for them.", len(missing), dataset.folder
        )
        _copy_shards(dataset, missing, dataset.folder)


def copy_dataset(dataset: Dataset, target: Location) -> Dataset:
    """A copy that needs nothing outside its folder. One that was broken off can be made again."""
    manifest, paths = dataset.manifest, own_paths(dataset.manifest)
    if any(shard.checksum is None for shard in paths.values()):
        raise ConfigurationError(f"No operator wrote {dataset.uri}. Copy it with its store's own tool.")
    marker = {"version": FORMAT_VERSION, "copy_of": manifest.fingerprint}
    file = target / UNFINISHED_MARKER
    is_taken = target.children() or (target.exists() and not target.is_folder())
    if is_taken and not (file.exists() and file.read_json() == marker):
        raise ConfigurationError(f"{target} is not empty, and nothing is overwritten. Name a new folder.")
    with explain_disk_full(target):
        file.write_json(marker)
        _copy_shards(dataset, paths, target)
        for name, attachment in attachments_of(manifest.features).items():
            (target / name).write_bytes(attachment.read())
        with suppress(FileNotFoundError):
            (target / BAD_ROWS_NAME).write_bytes((dataset.folder / BAD_ROWS_NAME).read_bytes())
        moved = {
            (shard.part, shard.path): replace(shard, path=path, part="") for path, shard in paths.items()
        }
        splits = {
            split: [moved[shard.part, shard.path] for shard in shards]
            for split, shards in manifest.splits.items()
        }
        check_listing(target, splits)
        replace(manifest, splits=splits, parts=()).write(target)
    return Dataset(target.uri, target, Manifest.read(target))


def _copy_shards(dataset: Dataset, paths: dict[str, Shard], target: Location) -> None:
    def copy(path: str) -> None:
        with (target / path).atomic_write() as draft:
            download_shard(dataset.folder, paths[path], draft)

    list_shards(dataset.folder, dataset.manifest.splits)
    with closing(Prefetcher(_THREADS, "copy")) as threads:
        list(threads.results((partial(copy, path) for path in paths), depth=_THREADS))
