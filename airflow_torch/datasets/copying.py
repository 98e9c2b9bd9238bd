"""Puts the shards of a dataset's parts into one folder, as links or as copies."""

import os
from contextlib import suppress
from pathlib import Path

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import Manifest, Shard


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
