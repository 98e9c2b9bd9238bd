"""The manifest: the list of shards that makes a folder a dataset."""

import base64
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from airflow_torch.datasets.attachments import FeatureStates
from airflow_torch.datasets.schema_alignment import ColumnMapping
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import DATASET_PATTERN, PARTS

FORMAT_VERSION = 1  # of the other files, and of a manifest without parts
MANIFEST_VERSION = 2
MANIFEST_NAME = "manifest.json"
# Left by a reader that met damage, so that every shard is read before the dataset is reused.
SUSPECT_NAME = "suspect.json"
# The rows of a CSV source that were left out, for people to read.
BAD_ROWS_NAME = "bad_rows.json"

Kind = Literal["parquet", "arrow"]


class Block(NamedTuple):
    """The unit of reading: a Parquet row group or an Arrow record batch, with its range in the file."""

    rows: int
    offset: int
    size: int
    checksum: str | None  # None in plain Parquet, which we did not write


@dataclass(frozen=True)
class Shard:
    path: str  # relative to `home`
    size: int
    checksum: str | None
    blocks: tuple[Block, ...]
    footer_checksum: str | None = None  # of the bytes after the last block
    partition: dict[str, Any] = field(default_factory=dict)  # Hive columns in the path of plain Parquet
    revision: str | None = None  # of plain Parquet, where it stands in for a checksum
    # Of a table's file. Its blocks count only the rows that are not deleted.
    deleted: bytes = field(default=b"", repr=False)
    stored: dict[str, ColumnMapping] = field(default_factory=dict, repr=False)
    part: str = ""  # <family>/<folder>, if it lies in a part and not in its dataset's folder

    def home(self, dataset: Location) -> Location:
        """The folder that holds it: its part's, or the dataset's own."""
        return part_location(dataset, self.part) if self.part else dataset

    def file(self, dataset: Location) -> Location:
        return self.home(dataset) / self.path

    @property
    def missing(self) -> str:
        """What an error says of it when its file is not there."""
        advice = " (a dataset of parts can be moved only with `airflow-torch copy`)"
        return "is missing" + (advice if self.part else "")

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "rows": self.rows,
            "bytes": self.size,
            "checksum": self.checksum,
            "footer_checksum": self.footer_checksum,
            "blocks": [list(block) for block in self.blocks],
            **({"part": self.part} if self.part else {}),
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Shard":
        blocks = tuple(Block(*block) for block in entry["blocks"])
        stored = entry["path"], entry["bytes"], entry["checksum"], blocks, entry["footer_checksum"]
        return cls(*stored, part=entry.get("part", ""))


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    fingerprint: str
    schema: pa.Schema
    splits: dict[str, list[Shard]]
    features: dict[str, Any] = field(default_factory=dict)  # the fitted state, by feature name
    details: dict[str, Any] = field(default_factory=dict)  # how it was made, for people to read
    parts: tuple[str, ...] = ()  # as in `Shard.part`; also those that have no rows

    @property
    def rows(self) -> dict[str, int]:
        return {split: sum(shard.rows for shard in shards) for split, shards in self.splits.items()}

    @property
    def has_content_fingerprint(self) -> bool:
        """False where the fingerprint also covers the reuse key. Stored runs know such a dataset by that."""
        return self.fingerprint == content_fingerprint(self.splits, self.features)

    def write(self, folder: Location) -> None:
        document = {
            "version": MANIFEST_VERSION if self.parts else FORMAT_VERSION,
            "kind": self.kind,
            "fingerprint": self.fingerprint,
            "schema": schema_as_text(self.schema),
            "splits": splits_to_json(self.splits),
            "features": self.features,
            "details": self.details,
            **({"parts": self.parts} if self.parts else {}),
        }
        write_sealed(folder / MANIFEST_NAME, document)

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        document = read_sealed(folder / MANIFEST_NAME, MANIFEST_VERSION)
        return cls(
            kind=document["kind"],
            fingerprint=document["fingerprint"],
            schema=schema_from_text(document["schema"]),
            splits=splits_from_json(document["splits"]),
            features=FeatureStates.of(document["features"], folder),
            details=document["details"],
            parts=tuple(document.get("parts", ())),
        )


def part_location(dataset: Location, part: str) -> Location:
    """The folder of a part of the dataset in this folder."""
    if dataset.is_local and not re.search(f"/{DATASET_PATTERN}$", dataset.uri):  # it may be a link to one
        dataset = Location(os.path.realpath(dataset.uri))
    return dataset.parent.parent / PARTS / part


def write_sealed(file: Location, document: dict[str, Any]) -> None:
    """With a digest of the document, which `read_sealed` checks."""
    file.write_json({**document, "digest": digest(document)})


def read_sealed(file: Location, newest_version: int) -> dict[str, Any]:
    document = check_format_version(file.read_json(), newest_version, file.uri)
    if document.pop("digest", None) != digest(document):
        raise DamagedDataError(f"{file} has changed since it was written. Run the task that made it again.")
    return document


def mark_suspect(folder: Location) -> None:
    with suppress(Exception):  # a reader may have no right to write
        (folder / SUSPECT_NAME).write_json({"version": FORMAT_VERSION}, durable=False)


def all_shards(splits: dict[str, list[Shard]]) -> list[Shard]:
    return [shard for shards in splits.values() for shard in shards]


def splits_to_json(splits: dict[str, list[Shard]]) -> dict[str, Any]:
    return {split: [shard.to_json() for shard in shards] for split, shards in splits.items()}


def splits_from_json(splits: dict[str, Any]) -> dict[str, list[Shard]]:
    return {split: list(map(Shard.from_json, shards)) for split, shards in splits.items()}


def content_fingerprint(splits: dict[str, list[Shard]], features: dict[str, Any]) -> str:
    """The same for an identical rebuild, whatever led to it. The files hold the schema."""
    return digest(
        [{split: [shard.checksum for shard in shards] for split, shards in splits.items()}, features]
    )


def schema_as_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
