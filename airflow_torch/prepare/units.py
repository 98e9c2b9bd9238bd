"""Divides prepare's input into units, each of which becomes one part of its output."""

from collections import Counter
from dataclasses import dataclass

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.grouping import group_units
from airflow_torch.datasets.manifest import Shard, all_shards, content_fingerprint
from airflow_torch.datasets.parts import Part, read_parts
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.storage.hashing import checksum, digest


@dataclass(frozen=True)
class Unit:
    """A part of a dataset; or a file of plain Parquet or of a table, or a run of small ones."""

    key: str  # equal keys mean equal rows
    sources: list[str]  # ids of the files or partitions behind it, which outlast a merge
    splits: dict[str, list[ShardReader]]
    partitions: int  # how many it holds; or files, where the source has none

    @property
    def readers(self) -> list[ShardReader]:
        return [reader for readers in self.splits.values() for reader in readers]

    @property
    def rows(self) -> int:
        return sum(reader.shard.rows for reader in self.readers)


def units_of(dataset: Dataset) -> list[Unit]:
    """In the order of the rows."""

    def unit(key: str, sources: list[str], shards: dict[str, list[Shard]], partitions: int) -> Unit:
        place = dataset.manifest.kind, dataset.schema
        splits = {
            name: [ShardReader(dataset.folder, s, *place) for s in some] for name, some in shards.items()
        }
        return Unit(key, sources or [key], splits, max(partitions, 1))

    if (files := dataset.manifest.splits.get("train")) and files[0].checksum is None:
        by_path = {file.path: file for file in files}
        runs = [[by_path[path] for path in run] for run in group_units({f.path: f.size for f in files})]
        ids = [[_file_id(dataset, file) for file in run] for run in runs]
        return [
            unit(digest(names), names, {"train": run}, len(run)) for names, run in zip(ids, runs, strict=True)
        ]
    parts: list[Part | None] = [part for part in read_parts(dataset) if part.rows]
    units, repeats = [], Counter[str]()
    for shards, part in zip(dataset.parts(), parts or [None], strict=True):
        # Two files may hold the same rows, and each needs a part.
        repeats[content := content_fingerprint(shards, {})] += 1
        sources = [digest([part.family, one]) for one in part.sources] if part else []
        partitions = part.details.get("partitions", len(sources)) if part else 1
        units.append(unit(digest([content, repeats[content]]), sources, shards, partitions))
    return units


def may_grow(dataset: Dataset) -> bool:
    """Whether a later input may have some of its units: not for one file, or a dataset without parts."""
    first = all_shards(dataset.manifest.splits)[0]
    is_plain_folder = first.checksum is None and first.file(dataset.folder).uri != dataset.uri
    return is_plain_folder or bool(dataset.manifest.parts)


def _file_id(dataset: Dataset, file: Shard) -> str:
    revision = [file.size, file.revision, file.blocks, checksum(file.deleted)]
    return digest([file.file(dataset.folder).uri, *revision, repr(file.partition), file.stored])
