"""Publishes a dataset in one step, and finds it again by its reuse key.

The shards are written first, then the manifest, and last the pointer beside the dataset's folder.
"""

import logging
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.attachments import attachments_of
from airflow_torch.datasets.copying import link_split_folders
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.integrity import check_dataset, check_listing
from airflow_torch.datasets.manifest import (
    BAD_ROWS_NAME,
    FORMAT_VERSION,
    Kind,
    Manifest,
    Shard,
    all_shards,
    content_fingerprint,
)
from airflow_torch.datasets.parts import Part, family_folder
from airflow_torch.datasets.unfinished import (
    discard,
    discard_unfinished_parts,
    lock_while_writing,
    remove_unfinished,
)
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.disk_full import explain_disk_full, is_disk_full
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location
from airflow_torch.storage.scratch import remove_abandoned_scratch
from airflow_torch.workspace.layout import CURRENT_NAME, DATASETS, PARTS, UNFINISHED_MARKER, new_dataset_name
from airflow_torch.workspace.usage import current_task, is_removed, mark_in_use

log = logging.getLogger(__name__)

RESULT_VERSION = 1


class PendingDataset:
    """A new folder for a dataset. Readers see nothing of it before `commit` or `commit_parts`."""

    def __init__(self, workspace: Location, key: str) -> None:
        self.workspace = workspace
        self.folder = workspace / DATASETS / key / new_dataset_name()
        self.may_be_published = False
        self._families: list[str] = []

    def part_folder(self, family: str, key: str) -> Location:
        """Where to write the shards of a new part, before `record_part`. Both arguments are digests."""
        folder = family_folder(self.workspace, family)
        if family not in self._families:
            self._families.append(family)
            mark_in_use(folder)
            self.write_marker()
        return folder / f"{key}-{self.folder.name}"

    def write_marker(self) -> None:
        families = {"families": self._families} if self._families else {}
        builder = {"task": task} if (task := current_task()) else {}  # lineage names the dataset after it
        (self.folder / UNFINISHED_MARKER).write_json({"version": FORMAT_VERSION, **families, **builder})

    def commit(
        self,
        kind: Kind,
        schema: pa.Schema,
        splits: dict[str, list[Shard]],
        *,
        features: dict[str, Any] | None = None,
        details: dict[str, Any] | None = None,
    ) -> Dataset:
        """Publish the shards that successful tasks wrote in `folder`, and drop what failed tasks left."""
        features = features or {}
        fingerprint = content_fingerprint(splits, features)
        return self._publish(Manifest(kind, fingerprint, schema, splits, features, details or {}))

    def commit_parts(
        self,
        kind: Kind,
        schema: pa.Schema,
        split_names: Iterable[str],
        parts: Sequence[Part],
        *,
        features: dict[str, Any] | None = None,
        details: dict[str, Any] | None = None,
    ) -> Dataset:
        """Publish the rows of these parts, in this order. Arrow shards must all have `schema`."""
        names = tuple(part.folder.relative_to(self.workspace / DATASETS / PARTS) for part in parts)
        splits = {
            split: [
                replace(shard, part=name)
                for name, part in zip(names, parts, strict=True)
                for shard in part.splits.get(split, ())
            ]
            for split in split_names
        }
        features = features or {}
        fingerprint = content_fingerprint(splits, features)
        return self._publish(Manifest(kind, fingerprint, schema, splits, features, details or {}, names))

    def _publish(self, manifest: Manifest) -> Dataset:
        own = (shard.path for shard in all_shards(manifest.splits) if not shard.part)
        listed = {UNFINISHED_MARKER, BAD_ROWS_NAME, *own}
        for entry in self.folder.files():
            if entry.location.relative_to(self.folder) not in listed:
                entry.location.remove()
        discard_unfinished_parts(self.folder)
        for name, file in attachments_of(manifest.features).items():
            (self.folder / name).write_bytes(file.read())
        dataset = Dataset(self.folder.uri, self.folder, manifest)
        listing = check_listing(self.folder, manifest.splits)
        link_split_folders(dataset)
        manifest.write(self.folder)
        self.may_be_published = True
        try:
            _write_pointer(self.folder, listing)
        except OSError as error:
            # After any other error, such as a lost reply, the pointer may have been written.
            self.may_be_published = not is_disk_full(error)
            raise
        return dataset


@contextmanager
def begin_dataset(workspace: Location, key: str | None) -> Iterator[PendingDataset]:
    """Start a dataset, and remove all but its finished parts if the block fails. No key means no reuse."""
    attempt = PendingDataset(workspace, key or uuid.uuid4().hex)
    mark_in_use(attempt.folder)
    with explain_disk_full(workspace), lock_while_writing(attempt.folder):
        try:
            attempt.write_marker()
            yield attempt
        finally:
            if not attempt.may_be_published:
                with suppress(OSError):
                    discard(attempt.folder)


def clear_leftovers(workspace: Location) -> None:
    """Remove the temporary folders and the unfinished datasets of this host's killed tasks."""
    remove_abandoned_scratch()
    remove_unfinished(workspace / DATASETS)


def find_reusable(workspace: Location, key: str) -> Dataset | None:
    """The dataset last committed under this key, unless a file of it is missing or damaged."""
    pointer = workspace / DATASETS / key / CURRENT_NAME
    if not pointer.exists():
        return None
    try:
        current = check_format_version(pointer.read_json(), FORMAT_VERSION, pointer.uri)
        folder = pointer.parent / str(current.get("attempt"))
        mark_in_use(folder)
        if is_removed(folder):
            return None
        dataset = Dataset(folder.uri, folder, Manifest.read(folder))
        listing = check_dataset(dataset, current.get("listing"))
    except (DamagedDataError, FileNotFoundError) as error:
        log.warning("The stored dataset cannot be reused, so it is built again: %s", error)
        return None
    if listing != current.get("listing"):
        with suppress(OSError):  # it only spares the next task the reading
            if pointer.read_json() == current:
                _write_pointer(folder, listing)
    return dataset


def dataset_result(dataset: Dataset, *, reused: bool) -> dict[str, Any]:
    """What an operator returns."""
    return {
        "version": RESULT_VERSION,
        "uri": dataset.uri,
        "fingerprint": dataset.manifest.fingerprint,
        "rows": dataset.rows,
        "reused": reused,
    }


def _write_pointer(attempt: Location, listing: str) -> None:
    pointer = {"version": FORMAT_VERSION, "attempt": attempt.name, "listing": listing}
    (attempt.parent / CURRENT_NAME).write_json(pointer)
