"""Reads, refines, splits, shuffles and writes, in one Spark query with one shuffle.

Above a terabyte or so, raise `spark.sql.adaptive.coalescePartitions.initialPartitionNum`.
"""

import logging
import pickle
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.datasets.manifest import Shard
from airflow_torch.errors import DataError
from airflow_torch.spark.errors import translate_spark_errors
from airflow_torch.spark.repartition.config import DEFAULT_SHARD_BYTES, RepartitionConfig
from airflow_torch.spark.repartition.split_assignment import SORT_KEY, SPLIT, assign_splits
from airflow_torch.spark.repartition.task import REPORT_SCHEMA, PartitionWriter, WrittenPartition
from airflow_torch.spark.session import override_conf
from airflow_torch.spark.sources.reading import READ_CONF
from airflow_torch.spark.sources.rows import SourceFrames, WrittenShards, open_source_frames
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_BUCKETS = "spark.sql.adaptive.coalescePartitions.initialPartitionNum"
_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_NARROW_COLUMNS = 1000
_SHARDS_PER_TASK = 4  # a task's last shard is short
_SMALLEST_TASK_BYTES = 8 << 20


@dataclass(frozen=True)
class RepartitionJob:
    config: RepartitionConfig
    rows: DataFrame
    source_rows: SourceFrames

    @property
    def is_reusable(self) -> bool:
        return self.source_rows.is_covered_by_reuse_key(self.rows)

    def write(self, folder: Location) -> WrittenShards:
        config = self.config
        reports = _write(_arrange(self.rows, config), config, folder)
        shards = {
            name: [shard for report in reports for shard in report.shards.get(name, ())]
            for name in config.splits.names
        }
        unmatched = sum(report.unmatched_rows for report in reports)
        _check_no_empty_split(shards, unmatched, config)
        if unmatched:
            log.warning("%s rows match no predicate of splits, and are left out.", f"{unmatched:,}")
        details = {
            "seed": config.seed,
            "shuffle": config.shuffle,
            "key": config.key,
            "unmatched_rows": unmatched,
            **({"stratify": config.stratify} if config.stratify else {}),
        }
        return WrittenShards(reports[0].schema, shards, details | self.source_rows.record(folder))


@contextmanager
def repartition_job(
    session: SparkSession, config: RepartitionConfig, *, user_conf_keys: Collection[str]
) -> Iterator[RepartitionJob]:
    """The job, to write inside the block. `user_conf_keys` are the Spark settings that the user set."""
    conf = {key: value for key, value in _conf(config).items() if key not in user_conf_keys}
    with (
        override_conf(session, conf),
        translate_spark_errors("repartition the source"),
        open_source_frames(session, config, ordered=not config.shuffle) as source_rows,
    ):
        rows = assign_splits(source_rows.frames, config)
        with override_conf(session, {} if _BATCH_BYTES in user_conf_keys else _batch_size_conf(rows)):
            yield RepartitionJob(config, rows, source_rows)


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
    task_bytes = max(_SHARDS_PER_TASK * (config.shard_size or DEFAULT_SHARD_BYTES), _SMALLEST_TASK_BYTES)
    return READ_CONF | {
        "spark.sql.adaptive.enabled": "true",
        "spark.sql.adaptive.coalescePartitions.enabled": "true",
        "spark.sql.adaptive.advisoryPartitionSizeInBytes": str(task_bytes),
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


def _write(rows: DataFrame, config: RepartitionConfig, folder: Location) -> list[WrittenPartition]:
    rows = rows.drop(SORT_KEY)
    columns = rows.columns[:-1]
    shard_bytes = None if config.num_shards else config.shard_size or DEFAULT_SHARD_BYTES
    writer = PartitionWriter(folder, columns, config.splits.names, shard_bytes, config.shuffle)
    # mapInArrow takes a dot in a name for a struct's field.
    plain = rows.toDF(*(f"c{index}" for index in range(len(columns) + 1)))
    reports = [pickle.loads(row[0]) for row in plain.mapInArrow(writer.write, REPORT_SCHEMA).collect()]
    return sorted(reports, key=attrgetter("partition"))


def _check_no_empty_split(shards: dict[str, list[Shard]], unmatched: int, config: RepartitionConfig) -> None:
    rows = {name: sum(shard.rows for shard in part) for name, part in shards.items()}
    after = "" if config.refine is None else " after refine"
    if not unmatched and not any(rows.values()):
        advice = "Check that the data has arrived" + (", and what refine filters out." if after else ".")
        raise DataError(f"The source is empty: it has no rows{after}. {advice}")
    splits = config.splits
    for index, name in enumerate(splits.names):
        if rows[name]:
            continue
        if splits.predicates:
            cause = (
                f"no row matches {splits.predicates[index]!r} and no earlier predicate. Change its predicate"
            )
        elif splits.fractions:
            unit = "key" if config.key else "row"
            cause = f"no {unit} fell into its fraction, {splits.fractions[index]:g}. Raise it, use more data"
        else:
            cause = f"its source has no rows{after}. Check that source"
        raise DataError(f"The split {name!r} is empty: {cause}, or drop the split. Rows by split: {rows}.")
