"""The manifest: the list of shards that makes a folder a dataset."""

import base64
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from airflow_torch.datasets.attachments import FeatureStates
from airflow_torch.datasets.schema_alignment import ColumnMapping
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location

FORMAT_VERSION = 1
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
    path: str  # relative to the dataset's folder
    size: int
    checksum: str | None
    blocks: tuple[Block, ...]
    footer_checksum: str | None = None  # of the bytes after the last block
    partition: dict[str, Any] = field(default_factory=dict)  # Hive columns in the path of plain Parquet
    revision: str | None = None  # of plain Parquet, where it stands in for a checksum
    # Of a table's file. Its blocks count only the rows that are not deleted.
    deleted: bytes = field(default=b"", repr=False)
    stored: dict[str, ColumnMapping] = field(default_factory=dict, repr=False)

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
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Shard":
        blocks = tuple(Block(*block) for block in entry["blocks"])
        return cls(entry["path"], entry["bytes"], entry["checksum"], blocks, entry["footer_checksum"])


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    fingerprint: str
    schema: pa.Schema
    splits: dict[str, list[Shard]]
    features: dict[str, Any] = field(default_factory=dict)  # the fitted state, by feature name
    details: dict[str, Any] = field(default_factory=dict)  # how it was made, for people to read

    @property
    def rows(self) -> dict[str, int]:
        return {split: sum(shard.rows for shard in shards) for split, shards in self.splits.items()}

    @property
    def has_content_fingerprint(self) -> bool:
        """False where the fingerprint also covers the reuse key. Stored runs know such a dataset by that."""
        return self.fingerprint == content_fingerprint(self.splits, self.features)

    def write(self, folder: Location) -> None:
        document = {
            "version": FORMAT_VERSION,
            "kind": self.kind,
            "fingerprint": self.fingerprint,
            "schema": schema_as_text(self.schema),
            "splits": {split: [shard.to_json() for shard in shards] for split, shards in self.splits.items()},
            "features": self.features,
            "details": self.details,
        }
        (folder / MANIFEST_NAME).write_json({**document, "digest": digest(document)})

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        file = folder / MANIFEST_NAME
        document = check_format_version(file.read_json(), FORMAT_VERSION, file.uri)
        if document.pop("digest", None) != digest(document):
            raise DamagedDataError(
                f"{file} has changed since it was written. Run the task that made it again."
            )
        return cls(
            kind=document["kind"],
            fingerprint=document["fingerprint"],
            schema=schema_from_text(document["schema"]),
            splits={name: list(map(Shard.from_json, shards)) for name, shards in document["splits"].items()},
            features=FeatureStates.of(document["features"], folder),
            details=document["details"],
        )


def content_fingerprint(splits: dict[str, list[Shard]], features: dict[str, Any]) -> str:
    """The same for an identical rebuild, whatever led to it. The files hold the schema."""
    return digest(
        [{split: [shard.checksum for shard in shards] for split, shards in splits.items()}, features]
    )


def schema_as_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
