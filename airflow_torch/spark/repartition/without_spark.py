"""Adds a few Parquet files to stored parts inside the task, since starting Spark takes longer than that.

It gives each row the split that Spark would, and leaves to Spark whatever it is not sure of.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.commit import PendingDataset
from airflow_torch.datasets.parts import Part
from airflow_torch.datasets.schema_alignment import align_to_schema
from airflow_torch.sources import columnar
from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.sources.listing import Source, unique_files
from airflow_torch.sources.partitions import partition_types
from airflow_torch.spark.repartition.config import DEFAULT_SHARD_BYTES, RepartitionConfig
from airflow_torch.spark.repartition.parts import (
    PartRows,
    PartStore,
    PlannedPart,
    SourceFile,
    describe_splits,
    find_units,
    log_plan,
    plan_parts,
    why_one_piece,
)
from airflow_torch.spark.repartition.row_hash import can_hash, shares
from airflow_torch.spark.repartition.shard_sizing import write_shards
from airflow_torch.spark.settings import SparkSettings
from airflow_torch.spark.sources.written import WrittenShards, record_reading
from airflow_torch.storage.hashing import digest

log = logging.getLogger(__name__)

MOST_FILE_BYTES = 128 << 20
MOST_MEMORY_BYTES = 512 << 20


@dataclass(frozen=True)
class SmallAddition:
    config: RepartitionConfig
    family: str
    plan: list[PlannedPart]
    example: Part  # a stored one, whose columns the new ones get
    tables: dict[str, pa.Table]  # the rows of each new unit, by its id

    def write(self, attempt: PendingDataset) -> WrittenShards:
        log_plan(self.plan)
        parts = [part.stored or self._build(attempt, part) for part in self.plan]
        details = describe_splits(list(map(PartRows.of, parts)), self.config)
        details |= record_reading(self.config.source, ReadReport(), attempt.folder)
        built = sum(map(len, self.tables.values()))
        return WrittenShards.of_parts(self.config.splits.names, parts, details, built)

    def _build(self, attempt: PendingDataset, part: PlannedPart) -> Part:
        config, folder = self.config, attempt.part_folder(self.family, part.key)
        rows = pa.concat_tables(self.tables[unit.id] for unit in part.units)
        splits = np.concatenate([self._splits(self.tables[unit.id], unit.split) for unit in part.units])
        shards, size = {}, config.shard_size or DEFAULT_SHARD_BYTES
        for index, name in enumerate(config.splits.names):
            chosen = np.flatnonzero(splits == index)
            if config.shuffle:
                np.random.default_rng([config.seed % 2**64, int(part.units[0].name, 16)]).shuffle(chosen)
            batches = rows.take(chosen).to_batches()
            shards[name] = list(write_shards(folder, name, 0, batches, size, uniform=config.shuffle))
        return PartRows(shards).record(folder, part, self.example.schema, self.example.details)

    def _splits(self, rows: pa.Table, split: str | None) -> np.ndarray:
        splits = self.config.splits
        if len(splits.fractions) < 2 or not len(rows):
            return np.full(len(rows), splits.names.index(split) if split else 0)
        bounds = list(accumulate(splits.fractions[:-1]))
        return np.searchsorted(bounds, shares(rows, self.config.seed, self.config.key), side="right")


def find_small_addition(
    config: RepartitionConfig, settings: SparkSettings, store: PartStore
) -> SmallAddition | None:
    """None where it takes Spark."""
    needs_spark = config.has_expressions or config.stratify or config.must_check_keys or why_one_piece(config)
    if needs_spark or any(name.startswith("spark.sql.") for name in settings.conf):
        return None
    if not store.may_reuse or (columns := describe_stored_columns(config.source)) is None:
        return None
    units = find_units(config, {})
    stored, has_misfits = store.find(units, lambda part: part.details["stored_columns"] == columns)
    plan = plan_parts(units, stored, ordered=not config.shuffle)
    new = [unit for part in plan if not part.stored for unit in part.units]
    example = next((part for part in stored if part.rows), None)
    if example is None or has_misfits or sum(unit.size for unit in new) > MOST_FILE_BYTES:
        return None
    if new and len(config.splits.fractions) > 1 and not can_hash(example.schema, config.key):
        return None
    tables, room = {}, MOST_MEMORY_BYTES
    merged = _merge_plain_files(config.source)
    for unit in new:
        found = [example.schema.empty_table()]
        for table in _read(unit.files[0], merged.get(unit.split), example.schema):
            found.append(table)
            if (room := room - table.nbytes) < 0:
                return None
        tables[unit.id] = pa.concat_tables(found)
    log.info("Little is new, so Spark is not started.")
    return SmallAddition(config, store.family, plan, example, tables)


def describe_stored_columns(source: Source) -> str | None:
    """A digest of all that decides the columns that Spark would find. None where only Spark can tell."""
    listings = source.all_listings
    if tables := [listing.snapshot for listing in listings if listing.snapshot]:
        return digest([_columns(tables[0].schema), tables[0].partitions]) if len(listings) == 1 else None
    if (
        source.options
        or source.schema
        or source.max_bad_rows
        or {one.format for one in listings} != {"parquet"}
    ):
        return None
    files = unique_files(listings)
    footers = source.read_footers("parquet", files)
    partitions = partition_types(piece.partition for piece in files)
    schemas = _merge_plain_files(source).values()
    names = [name.lower() for schema in schemas for name in schema.names]
    if len({tuple(piece.partition) for piece in files}) > 1 or set(map(str.lower, partitions)) & set(names):
        return None
    return digest([list(map(_columns, schemas)), str(partitions), sorted(columnar.instant_columns(footers))])


def _columns(schema: pa.Schema) -> list[tuple[str, str]]:
    return [(field.name, str(field.type)) for field in schema]


def _merge_plain_files(source: Source) -> dict[str | None, pa.Schema]:
    by_split = {
        split: unique_files(listings)
        for split, listings in source.listings.items()
        if not listings[0].snapshot
    }
    return {
        split: columnar.merge_schemas("parquet", files, source.read_footers("parquet", files))
        for split, files in by_split.items()
    }


def _read(file: SourceFile, merged: pa.Schema | None, schema: pa.Schema) -> Iterator[pa.Table]:
    table, piece = file.listing.snapshot, file.piece
    if table:
        constants, tables = {}, columnar.read_tables("parquet", piece, table.schema, table.stored)
    else:
        texts = ((name, pa.scalar(text, pa.string())) for name, text in piece.partition.items())
        constants = {name: text.cast(schema.field(name).type).as_py() for name, text in texts}
        tables = columnar.read_tables("parquet", piece, merged)
    return (align_to_schema(rows, schema, {}, constants, str(piece.file)) for rows in tables)
