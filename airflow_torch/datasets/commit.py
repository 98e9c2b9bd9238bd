"""Publishes a dataset in one step, and finds it again by its reuse key.

datasets/<key>/<attempt>/<split>/part-*   shards
datasets/<key>/<attempt>/manifest.json    written after them
datasets/<key>/current.json               written last; names the attempt
"""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from airflow_torch.contracts.digests import digest
from airflow_torch.contracts.versions import check_version
from airflow_torch.datasets.dataset import ATTEMPT_NAME, Dataset
from airflow_torch.datasets.manifest import FORMAT_VERSION, Kind, Manifest, Shard
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

RESULT_VERSION = 1
_POINTER_NAME = "current.json"


class Attempt:
    """A new folder for shards. Readers see nothing of it before `commit`."""

    def __init__(self, workspace: Location, key: str) -> None:
        self._key = key
        self.folder = _home(workspace, key) / f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}"
        self.may_be_published = False

    def commit(
        self,
        kind: Kind,
        schema: pa.Schema,
        splits: dict[str, list[Shard]],
        *,
        features: dict[str, Any] | None = None,
        details: dict[str, Any] | None = None,
    ) -> Dataset:
        """Publish the shards that successful tasks returned, and drop what failed tasks left."""
        listed = {ATTEMPT_NAME, *(shard.path for shards in splits.values() for shard in shards)}
        for entry in self.folder.files():
            if entry.location.relative_to(self.folder) not in listed:
                entry.location.remove()
        content = {split: [shard.checksum for shard in shards] for split, shards in splits.items()}
        manifest = Manifest(kind, digest([self._key, content]), schema, splits, features or {}, details or {})
        dataset = Dataset(self.folder.uri, self.folder, manifest)
        _check_files(dataset)
        manifest.write(self.folder)
        self.may_be_published = True
        pointer = {"version": FORMAT_VERSION, "attempt": self.folder.name}
        (self.folder.parent / _POINTER_NAME).write_json(pointer)
        return dataset


@contextmanager
def new_attempt(workspace: Location, key: str | None) -> Iterator[Attempt]:
    """Start a dataset, and remove its files if the block fails. With no key it is never reused."""
    attempt = Attempt(workspace, key or uuid.uuid4().hex)
    try:
        (attempt.folder / ATTEMPT_NAME).write_json({"version": FORMAT_VERSION})
        yield attempt
    finally:
        if not attempt.may_be_published:
            with suppress(OSError):
                attempt.folder.remove()


def find_reusable(workspace: Location, key: str) -> Dataset | None:
    """The dataset last committed under this key, unless a file of it is missing or has another size."""
    pointer = _home(workspace, key) / _POINTER_NAME
    if not pointer.exists():
        return None
    try:
        folder = pointer.parent / check_version(pointer.read_json(), FORMAT_VERSION, pointer.uri)["attempt"]
        dataset = Dataset(folder.uri, folder, Manifest.read(folder))
        _check_files(dataset)
    except (DamagedDataError, FileNotFoundError) as error:
        log.warning("The stored dataset cannot be reused, so it is built again: %s", error)
        return None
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


def _home(workspace: Location, key: str) -> Location:
    return workspace / "datasets" / key


def _check_files(dataset: Dataset) -> None:
    sizes = {entry.location.relative_to(dataset.folder): entry.size for entry in dataset.folder.files()}
    for shards in dataset.manifest.splits.values():
        for shard in shards:
            if sizes.get(shard.path) != shard.size:
                found = f"has {sizes[shard.path]} bytes" if shard.path in sizes else "is missing"
                raise DamagedDataError(f"Shard {dataset.folder / shard.path} of {shard.size} bytes {found}.")
