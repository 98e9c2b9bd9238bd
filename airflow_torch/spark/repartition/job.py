"""Reads, refines, splits, shuffles and writes, in one Spark query, or in a few rounds of parts.

Above a terabyte or so, raise `spark.sql.adaptive.coalescePartitions.initialPartitionNum`.
"""

import logging
import pickle
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.datasets.commit import PendingDataset
from airflow_torch.spark.artifacts import is_local_session
from airflow_torch.spark.columns import parquet_type
from airflow_torch.spark.errors import translate_spark_errors
from airflow_torch.spark.internals import to_arrow_type
from airflow_torch.spark.repartition.config import DEFAULT_SHARD_BYTES, RepartitionConfig
from airflow_torch.spark.repartition.parts import (
    PartRows,
    PartStore,
    PlannedPart,
    describe_splits,
    find_units,
    has_units,
    log_plan,
    plan_parts,
    why_one_piece,
)
from airflow_torch.spark.repartition.split_assignment import (
    PART,
    SORT_KEY,
    SPLIT,
    assign_splits,
    check_keys_apart,
    file_number,
)
from airflow_torch.spark.repartition.task import REPORT_SCHEMA, PartitionWriter
from airflow_torch.spark.repartition.without_spark import describe_stored_columns
from airflow_torch.spark.session import override_conf
from airflow_torch.spark.sources.reading import READ_CONF
from airflow_torch.spark.sources.rows import SourceFrames, SourceRows, open_source_rows
from airflow_torch.spark.sources.written import WrittenShards, record_reading
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_BUCKETS = "spark.sql.adaptive.coalescePartitions.initialPartitionNum"
_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_NO_PARTS = (
    "no stored part has these files, arguments and code. If a date in refine_kwargs or splits is all that "
    "changed, choose the partitions with window instead"
)
_NARROW_COLUMNS = 1000
_SHARDS_PER_TASK = 4  # a task's last shard is short
_SMALLEST_TASK_BYTES = 8 << 20
# A kill loses only the round that is under way. On a cluster, a small one would leave most cores idle.
_MOST_ROUNDS = 8
_LOCAL_ROUND_BYTES, _CLUSTER_ROUND_BYTES = 32 << 20, 16 << 30


@dataclass(frozen=True)
class Query:
    """Writes one part, or several at once."""

    config: RepartitionConfig
    rows: DataFrame  # the user's columns, then the part and the split as one number
    sets_batch_size: bool

    @classmethod
    def of(
        cls, frames: SourceFrames, config: RepartitionConfig, sizes: Sequence[int], sets_batch_size: bool
    ) -> "Query":
        """`sizes` are the bytes of each part's files."""
        task_bytes = _task_bytes(config)
        if not config.shard_size:
            task_bytes = min(max(sum(sizes) // 8, 2 * _SMALLEST_TASK_BYTES), task_bytes)
        tasks = [size // task_bytes + 1 for size in sizes]
        is_numbered = config.splits_by_content and config.shuffle and not config.stratify
        gather = is_numbered and len(tasks) > 1 and max(tasks) == 1
        rows = assign_splits(frames.frames, config, gather_parts=gather)
        slot = F.col(PART) * (len(config.splits.names) + 1) + F.col(SPLIT)
        arranged = (
            _arrange_parts(rows, slot, config, tasks, gather) if len(tasks) > 1 else _arrange(rows, config)
        )
        return cls(config, arranged.withColumn(SORT_KEY, slot).drop(PART, SPLIT), sets_batch_size)

    def write(self, folders: list[Location]) -> tuple[pa.Schema, list[PartRows]]:
        config, rows, columns = self.config, self.rows, self.rows.columns[:-1]
        shard_bytes = None if config.num_shards else config.shard_size or DEFAULT_SHARD_BYTES
        writer = PartitionWriter(folders, columns, config.splits.names, shard_bytes, config.shuffle)
        # mapInArrow takes a dot in a name for a struct's field.
        plain = rows.toDF(*(f"c{index}" for index in range(len(columns) + 1)))
        with override_conf(rows.sparkSession, _batch_size_conf(rows) if self.sets_batch_size else {}):
            reports = [
                pickle.loads(row[0]) for row in plain.mapInArrow(writer.write, REPORT_SCHEMA).collect()
            ]
        parts = [PartRows({name: [] for name in config.splits.names}) for _ in folders]
        for report in sorted(reports, key=attrgetter("partition")):
            for index, written in report.parts.items():
                parts[index].unmatched += written.unmatched
                for name, shards in written.shards.items():
                    parts[index].shards[name] += shards
        if reports:
            return reports[0].schema, parts
        return pa.schema(
            (f.name, parquet_type(to_arrow_type(f.dataType))) for f in rows.schema.fields[:-1]
        ), parts


@dataclass(frozen=True)
class WholeJob:
    """Builds a dataset that holds its own shards."""

    frames: SourceFrames
    query: Query

    @property
    def is_reusable(self) -> bool:
        return self.frames.is_covered_by_reuse_key(self.query.rows)

    def write(self, attempt: PendingDataset) -> WrittenShards:
        schema, (part,) = self.query.write([attempt.folder])
        details = describe_splits([part], self.query.config) | self.frames.record(attempt.folder)
        return WrittenShards(schema, part.shards, details)


@dataclass(frozen=True)
class PartsJob:
    """Builds the parts that are not stored yet."""

    config: RepartitionConfig
    source: SourceRows
    family: str
    plan: list[PlannedPart]
    rounds: list[tuple[list[PlannedPart], Query]]
    columns: dict[str, str | None]  # for each part's details
    is_reusable = True

    def write(self, attempt: PendingDataset) -> WrittenShards:
        log_plan(self.plan)
        parts = {part.key: part.stored for part in self.plan if part.stored}
        rows, built = list(map(PartRows.of, parts.values())), 0
        details = {} if self.rounds else describe_splits(rows, self.config)
        for planned, query in self.rounds:
            folders = [attempt.part_folder(self.family, part.key) for part in planned]
            schema, written = query.write(folders)
            rows += written
            if len(rows) == len(self.plan):  # first, so that a small job that fails leaves nothing
                details = describe_splits(rows, self.config)
            for part, folder, own in zip(planned, folders, written, strict=True):
                parts[part.key] = own.record(folder, part, schema, self.columns)
                built += parts[part.key].rows
        details |= record_reading(self.config.source, self.source.report, attempt.folder)
        ordered = [parts[part.key] for part in self.plan]
        return WrittenShards.of_parts(self.config.splits.names, ordered, details, built)


@contextmanager
def repartition_job(
    session: SparkSession,
    config: RepartitionConfig,
    store: PartStore | None,
    *,
    user_conf_keys: Collection[str],
) -> Iterator[WholeJob | PartsJob]:
    """The job, to write inside the block. `user_conf_keys` are the Spark settings that the user set."""
    conf = {key: value for key, value in _conf(config).items() if key not in user_conf_keys}
    with (
        override_conf(session, conf),
        translate_spark_errors("repartition the source"),
        open_source_rows(session, config, ordered=not config.shuffle) as source,
    ):
        planner = _Planner(config, source, _BATCH_BYTES not in user_conf_keys)
        if store is None or (why := why_one_piece(config)):
            if store:
                log.info("Building in full, since %s.", why)
            yield planner.in_one_piece()
        else:
            yield planner.in_parts(
                store, _LOCAL_ROUND_BYTES if is_local_session(session) else _CLUSTER_ROUND_BYTES
            )


@dataclass(frozen=True)
class _Planner:
    config: RepartitionConfig
    source: SourceRows
    sets_batch_size: bool

    def in_one_piece(self) -> WholeJob:
        """Identical rows are numbered in each file here too, so that they get the splits that parts have."""
        if not (self.config.splits_by_content and has_units(self.config.source)):
            return self._whole_job(self.source.whole())
        return self._whole_job(self._read([PlannedPart(find_units(self.config, {}))]))

    def in_parts(self, store: PartStore, round_bytes: int) -> WholeJob | PartsJob:
        config, columns = self.config, digest(self.source.describe_columns())
        units = find_units(config, self.source.report.readings)
        stored, has_misfits = store.find(units, lambda part: part.details["columns"] == columns)
        plan = plan_parts(units, stored, ordered=not config.shuffle)
        rounds = []
        for parts in _cut_rounds([part for part in plan if not part.stored], round_bytes):
            if (frames := self._read(parts)).why_unnumbered:
                log.info("Building in full, since %s.", frames.why_unnumbered)
                return self._whole_job(frames)
            rounds.append(
                (parts, Query.of(frames, config, [part.size for part in parts], self.sets_batch_size))
            )
        if config.must_check_keys:
            is_whole = len(rounds) == 1 and len(rounds[0][0]) == len(plan)
            check_keys_apart(
                assign_splits((frames if is_whole else self.source.whole()).frames, config), config
            )
        if not stored and store.may_reuse:
            why = "the source's columns or their types have changed" if has_misfits else _NO_PARTS
            log.info("Building in full, since %s.", why)
        details = {"columns": columns, "stored_columns": describe_stored_columns(config.source)}
        return PartsJob(config, self.source, store.family, plan, rounds, details)

    def _read(self, parts: Sequence[PlannedPart]) -> SourceFrames:
        numbers: dict[str | None, dict[Location, int]] = {}
        for index, part in enumerate(parts):
            for unit in part.units:
                files = (file.piece.file for file in unit.files)
                numbers.setdefault(unit.split, {}).update(dict.fromkeys(files, file_number(index, unit.name)))
        return self.source.numbered(numbers, self.config.splits.predicates)

    def _whole_job(self, frames: SourceFrames) -> WholeJob:
        if self.config.must_check_keys:
            check_keys_apart(assign_splits(frames.frames, self.config), self.config)
        return WholeJob(frames, Query.of(frames, self.config, [0], self.sets_batch_size))


def _cut_rounds(parts: Sequence[PlannedPart], least_bytes: int) -> list[list[PlannedPart]]:
    total, done = sum(part.size for part in parts), 0
    count = min(max(total // least_bytes, 1), _MOST_ROUNDS)
    rounds: dict[int, list[PlannedPart]] = {}
    for part in parts:
        rounds.setdefault(done * count // total, []).append(part)
        done += part.size
    return list(rounds.values())


def _task_bytes(config: RepartitionConfig) -> int:
    return max(_SHARDS_PER_TASK * (config.shard_size or DEFAULT_SHARD_BYTES), _SMALLEST_TASK_BYTES)


def _batch_size_conf(rows: DataFrame) -> dict[str, str]:
    """Spark adds up a batch's bytes after every row, unless this says no limit. Numbers need none."""
    kinds = [field.dataType for field in rows.schema]
    fixed = T.NumericType | T.BooleanType | T.DateType | T.TimestampType | T.TimestampNTZType
    is_narrow = len(kinds) <= _NARROW_COLUMNS and all(isinstance(kind, fixed) for kind in kinds)
    return {_BATCH_BYTES: str(2**31 - 1)} if is_narrow else {}


def _conf(config: RepartitionConfig) -> dict[str, str]:
    """Spark merges the shuffle's buckets into tasks by their measured bytes.

    Its defaults go by the number of cores, with which the same seed would give other data elsewhere.
    """
    return READ_CONF | {
        "spark.sql.adaptive.enabled": "true",
        "spark.sql.adaptive.coalescePartitions.enabled": "true",
        "spark.sql.adaptive.advisoryPartitionSizeInBytes": str(_task_bytes(config)),
        "spark.sql.adaptive.coalescePartitions.minPartitionNum": "1" if config.shard_size else "8",
        "spark.sql.adaptive.coalescePartitions.minPartitionSize": str(_SMALLEST_TASK_BYTES),
        _BUCKETS: "1024",
        # Without shuffle, shards are cut by a sample whose seed differs within a session. It holds all rows
        # of a small table, which is thus cut alike each time.
        "spark.sql.execution.rangeExchange.sampleSizePerPartition": str(
            102_400 // (config.num_shards or 1024)
        ),
        "spark.sql.files.minPartitionNum": "8",
        # Above this many paths, Spark starts a task for each just to look it up.
        "spark.sql.sources.parallelPartitionDiscovery.threshold": "1000000" if _is_local(config) else "32",
    }


def _is_local(config: RepartitionConfig) -> bool:
    return all(listing.location.is_local for listing in config.source.all_listings)


def _arrange(rows: DataFrame, config: RepartitionConfig) -> DataFrame:
    count: list[Any] = [config.num_shards] if config.num_shards else []
    if not config.shuffle:
        return rows.repartitionByRange(*count, F.col(SORT_KEY)).sortWithinPartitions(SPLIT, SORT_KEY)
    # Sorting by bucket keeps the order the same however the buckets are merged. One number sorts fastest.
    buckets = config.num_shards or int(rows.sparkSession.conf.get(_BUCKETS) or 1)
    key_bits = 56 - buckets.bit_length()
    order = F.expr(
        f"shiftleft(bigint({SPLIT}), 56) | shiftleft(bigint(pmod(hash({SORT_KEY}), {buckets})), {key_bits}) "
        f"| shiftrightunsigned({SORT_KEY}, {64 - key_bits})"
    )
    return rows.repartition(*count, F.col(SORT_KEY)).sortWithinPartitions(order)


def _arrange_parts(
    rows: DataFrame, slot: Column, config: RepartitionConfig, tasks: list[int], is_gathered: bool
) -> DataFrame:
    """Each part goes to only as many `tasks` as it needs, since each of them writes it a shard."""
    if not config.shuffle:
        return rows.repartitionByRange(F.col(SORT_KEY)).sortWithinPartitions(slot, SORT_KEY)
    if not is_gathered:
        own_tasks = F.expr(f"array({', '.join(map(str, tasks))})[{PART}]")
        rows = rows.repartition(F.col(PART), F.pmod(SORT_KEY, own_tasks))
    key_bits = 63 - (len(tasks) * (len(config.splits.names) + 1)).bit_length()
    return rows.sortWithinPartitions(
        F.shiftleft(slot.cast("long"), key_bits) + F.shiftrightunsigned(SORT_KEY, 64 - key_bits)
    )
