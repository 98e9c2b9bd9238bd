"""Opens a dataset, whichever way it is named."""

import json
import os
from collections.abc import Mapping
from typing import Any

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import MANIFEST_NAME, Manifest
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.settings.environment import DATASET, SNAPSHOT
from airflow_torch.sources.plain_parquet import open_plain
from airflow_torch.storage.location import Location, protocol_of
from airflow_torch.workspace.layout import ATTEMPT_NAME


def dataset_uri(reference: Any) -> str:
    """The URI in an operator's result, a path or a Dataset."""
    if isinstance(reference, Dataset):
        return reference.uri
    uri = reference.get("uri") if isinstance(reference, Mapping) else reference
    if not isinstance(uri, str | os.PathLike) or not os.fspath(uri).strip():
        raise ConfigurationError(
            f"dataset must be an operator's result, its uri, or a path to Parquet, not {reference!r}."
        )
    if os.fspath(uri).startswith("{"):
        raise ConfigurationError(
            "dataset is a result that a template turned into text. Pass task.output, or the result's 'uri'."
        )
    return os.fspath(uri)


def open_dataset(result_or_uri: Any, storage_options: Mapping[str, Any] | None = None) -> Dataset:
    """Open what an operator wrote, plain Parquet (a file, a folder or a glob), or a Delta or Iceberg table.

    :param result_or_uri: an operator's result, its `uri`, or a path
    :param storage_options: passed to fsspec
    """
    if isinstance(result_or_uri, Dataset):
        return result_or_uri
    location = Location.parse(dataset_uri(result_or_uri), storage_options)
    is_the_tasks = location.uri == os.environ.get(DATASET)
    return open_location(location, json.loads(os.environ.get(SNAPSHOT, "{}")) if is_the_tasks else {})


def open_location(location: Location, pin: Mapping[str, str]) -> Dataset:
    """`pin` is that of a table which was opened before, or empty for its newest snapshot."""
    if protocol_of(location.uri) == "iceberg":
        raise ConfigurationError(
            f"Only an operator can ask the catalog for {location}. Pass it as the task's dataset, and open "
            f"{DATASET} here; or name the table's metadata file."
        )
    if (location / MANIFEST_NAME).exists():
        return Dataset(location.uri, location, Manifest.read(location))
    if (location / ATTEMPT_NAME).exists():
        raise DamagedDataError(
            f"{location} has no {MANIFEST_NAME}: the task that wrote it did not finish, or a cleanup has "
            "removed it. Run that task again."
        )
    return open_plain(location, pin)
