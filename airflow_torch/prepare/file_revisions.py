"""Tells whether the files that a dataset's rows point to have changed, without reading them."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.prepare.files import THREADS, Files
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)


def files_revision(files: Files, dataset: Dataset, check_stop: Callable[[], None]) -> str | None:
    """None if that cannot be told. A remote folder is listed whole: one request covers a thousand files."""
    state = hashlib.sha256()
    folders: dict[Location, None] = {}
    for file in _locations(files, dataset, check_stop):
        if not file.is_local:
            folders[file.parent] = None
        elif (revision := file.revision()) is None:
            return _unknown(file)
        else:
            state.update(f"{revision}\n".encode())
    listed = list(folders)
    with ThreadPoolExecutor(THREADS, "prepare-list") as pool:
        for start in range(0, len(listed), THREADS):
            check_stop()
            some = listed[start : start + THREADS]
            for folder, revision in zip(some, pool.map(Location.revision, some), strict=True):
                if revision is None:
                    return _unknown(folder)
                state.update(f"{revision}\n".encode())
    return state.hexdigest()


def _locations(files: Files, dataset: Dataset, check_stop: Callable[[], None]) -> Iterator[Location]:
    for reader in (reader for split in dataset.rows for reader in dataset.readers(split)):
        for index in range(len(reader.shard.blocks)):
            for table in reader.stream(index, files.sources):
                check_stop()
                for column in files.sources:
                    yield from (files.locate(column, uri) for uri in table[column].drop_null().to_pylist())


def _unknown(place: Location) -> str | None:
    log.warning("This dataset will not be reused, because this host cannot tell when %s changes.", place)
    return None
