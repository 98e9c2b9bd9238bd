"""Parts: sets of shards that datasets share, so that a task builds only the rows that are new.

A part's key digests all that decided its rows. Its family digests what it has in common with the parts
that may stand beside it, such as the task's arguments. A task marks the family as in use before it looks
for parts, and cleanup takes no part from a family in use.
"""

import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.attachments import Attachment
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.integrity import REMOTE_THREADS, check_listing, check_shards, is_small
from airflow_torch.datasets.manifest import (
    FORMAT_VERSION,
    Shard,
    all_shards,
    content_fingerprint,
    part_location,
    read_sealed,
    schema_as_text,
    schema_from_text,
    splits_from_json,
    splits_to_json,
    write_sealed,
)
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.directories import subfolders
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import DATASETS, PART_NAME, PART_PATTERN, PARTS
from airflow_torch.workspace.usage import mark_in_use

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    folder: Location
    schema: pa.Schema
    splits: dict[str, list[Shard]]  # with paths in `folder`
    sources: list[str]  # short ids of what it was made from
    details: dict[str, Any]  # its builder's own JSON
    attachment: Attachment | None  # its builder's own file, for what is too large for `details`
    listing: str  # as `check_listing` gave it when the shards were last known to be sound

    @property
    def key(self) -> str:
        return _key_of(self.folder)

    @property
    def family(self) -> str:
        return self.folder.parent.name

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in all_shards(self.splits))

    @property
    def fingerprint(self) -> str:
        return content_fingerprint(self.splits, {})

    def write(self) -> None:
        document = {
            "version": FORMAT_VERSION,
            "schema": schema_as_text(self.schema),
            "splits": splits_to_json(self.splits),
            "sources": self.sources,
            "details": self.details,
            "attachment": self.attachment and self.attachment.name,
            "listing": self.listing,
        }
        write_sealed(self.folder / PART_NAME, document)

    @classmethod
    def read(cls, folder: Location) -> "Part":
        document = read_sealed(folder / PART_NAME, FORMAT_VERSION)
        schema, splits = schema_from_text(document["schema"]), splits_from_json(document["splits"])
        file = Attachment(name, folder=folder) if (name := document["attachment"]) else None
        return cls(
            folder, schema, splits, document["sources"], document["details"], file, document["listing"]
        )


def family_folder(workspace: Location, family: str) -> Location:
    return workspace / DATASETS / PARTS / family


def record_part(
    folder: Location,
    schema: pa.Schema,
    splits: dict[str, list[Shard]],
    *,
    sources: Iterable[str] = (),
    details: dict[str, Any] | None = None,
    attachment: bytes | None = None,
) -> Part:
    """Finish a part in `PendingDataset.part_folder`, and drop what failed tasks left there.

    From here on it outlives a failure or a kill. It may have no rows.
    """
    listed = {shard.path for shard in all_shards(splits)}
    for entry in folder.files():
        if entry.location.relative_to(folder) not in listed:
            entry.location.remove()
    file = None if attachment is None else Attachment.of(attachment)
    if file:
        (folder / file.name).write_bytes(file.read())
    part = Part(folder, schema, splits, list(sources), details or {}, file, check_listing(folder, splits))
    part.write()
    return part


def read_parts(dataset: Dataset) -> list[Part]:
    """In the dataset's order. A dataset that holds its own shards has none."""
    folders = [part_location(dataset.folder, name) for name in dataset.manifest.parts]
    with ThreadPoolExecutor(1 if dataset.folder.is_local else REMOTE_THREADS) as pool:
        return list(pool.map(Part.read, folders))


def find_parts(
    workspace: Location, family: str, keys: Iterable[str], accept: Callable[[Part], bool] = lambda _: True
) -> dict[str, Part]:
    """The newest sound part of each key that `accept` passes. They are safe from cleanup until the task ends.

    It lists the family once, and opens only what is asked for. A key that is among the `sources` of a newer
    part has been merged into that one, and is passed over: a year of hourly runs leaves thousands of those.
    """
    folder, wanted = family_folder(workspace, family), set(keys)
    mark_in_use(folder)
    stored = [one for one in subfolders(folder) if re.fullmatch(PART_PATTERN, one.name)]
    stored.sort(key=lambda one: one.name.partition("-")[2], reverse=True)
    waiting = (one for one in stored if _key_of(one) in wanted)
    found: dict[str, Part] = {}
    read_all = True
    with ThreadPoolExecutor(1 if workspace.is_local else REMOTE_THREADS) as pool:
        while folders := list(islice(waiting, REMOTE_THREADS)):
            parts = [part for part in pool.map(_read_finished, folders) if part and accept(part)]
            read_all = read_all and is_small(*(part.splits for part in chain(found.values(), parts)))
            for part in pool.map(partial(_check, read_all=read_all), parts):
                if part and part.key in wanted:
                    found[part.key] = part
                    wanted -= {part.key, *part.sources}
    return found


def _key_of(folder: Location) -> str:
    return folder.name.partition("-")[0]


def _read_finished(folder: Location) -> Part | None:
    try:
        return Part.read(folder)
    except FileNotFoundError:
        return None
    except DamagedDataError as error:
        log.warning("A stored part cannot be reused: %s", error)
        return None


def _check(part: Part, read_all: bool) -> Part | None:
    try:
        if part.attachment:
            part.attachment.read()
        listing = check_shards(part.folder, part.splits, None if read_all else part.listing)
    except (DamagedDataError, FileNotFoundError) as error:
        log.warning("A stored part cannot be reused: %s", error)
        return None
    if listing != part.listing:
        part = replace(part, listing=listing)
        with suppress(OSError):  # it only spares the next task the reading
            part.write()
    return part
