"""Reads, refines, splits, shuffles and writes, in one Spark query with one shuffle."""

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
from airflow_torch.spark.failures import clean_errors
from airflow_torch.spark.repartition.config import DEFAULT_SHARD_BYTES, RepartitionConfig
from airflow_torch.spark.repartition.split_assignment import PLACE, SPLIT, draw
from airflow_torch.spark.repartition.task import REPORT_SCHEMA, PartitionWriter, WrittenPartition
from airflow_torch.spark.session import overridden
from airflow_torch.spark.sources.reading import READ_CONF
from airflow_torch.spark.sources.rows import Rows, Written, refined_rows
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

_BUCKETS = "spark.sql.adaptive.coalescePartitions.initialPartitionNum"
_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_NARROW_COLUMNS = 1000
_SHARDS_PER_TASK = 4  # a task's last shard is short
_SMALLEST_TASK_BYTES = 8 << 20


@dataclass(frozen=True)
class RepartitionJob:
    plan: RepartitionConfig
    rows: DataFrame
    read: Rows

    @property
    def is_reusable(self) -> bool:
        return self.read.is_all_in_key(self.rows)

    def write(self, folder: Location) -> Written:
        plan = self.plan
        reports = _write(_arrange(self.rows, plan), plan, folder)
        shards = {
            name: [shard for report in reports for shard in report.shards.get(name, ())]
            for name in plan.splits.names
        }
        unmatched = sum(report.unmatched_rows for report in reports)
        _check_filled(shards, unmatched, plan)
        if unmatched:
            log.warning("%s rows match no predicate of splits, and are left out.", f"{unmatched:,}")
        details = {"seed": plan.seed, "shuffle": plan.shuffle, "key": plan.key, "unmatched_rows": unmatched}
        return Written(reports[0].schema, shards, details | self.read.record(folder))


@contextmanager
def repartition_job(
    session: SparkSession, plan: RepartitionConfig, *, keep: Collection[str]
) -> Iterator[RepartitionJob]:
    """The job, to be written inside the block. `keep` names the Spark settings that the user chose."""
    conf = {key: value for key, value in _conf(plan).items() if key not in keep}
    with (
        overridden(session, conf),
        clean_errors("repartition the source"),
        refined_rows(session, plan, ordered=not plan.shuffle) as read,
    ):
        rows = draw(read.frames, plan)
        with overridden(session, {} if _BATCH_BYTES in keep else _unmeasured_batches(rows)):
            yield RepartitionJob(plan, rows, read)


def _unmeasured_batches(rows: DataFrame) -> dict[str, str]:
    """Spark adds up a batch's bytes after every row, unless this says no limit. Numbers need none."""
    kinds = [field.dataType for field in rows.schema]
    fixed = T.NumericType | T.BooleanType | T.DateType | T.TimestampType | T.TimestampNTZType
    is_narrow = len(kinds) <= _NARROW_COLUMNS and all(isinstance(kind, fixed) for kind in kinds)
    return {_BATCH_BYTES: str(2**31 - 1)} if is_narrow else {}


def _conf(plan: RepartitionConfig) -> dict[str, str]:
    """Spark merges the shuffle's buckets into tasks by their measured bytes.

    Its defaults go by the number of cores, with which the same seed would give other data elsewhere.
    """
    task_bytes = max(_SHARDS_PER_TASK * (plan.shard_bytes or DEFAULT_SHARD_BYTES), _SMALLEST_TASK_BYTES)
    return READ_CONF | {
        "spark.sql.adaptive.enabled": "true",
        "spark.sql.adaptive.coalescePartitions.enabled": "true",
        "spark.sql.adaptive.advisoryPartitionSizeInBytes": str(task_bytes),
        "spark.sql.adaptive.coalescePartitions.minPartitionNum": "1" if plan.shard_bytes else "8",
        "spark.sql.adaptive.coalescePartitions.minPartitionSize": str(_SMALLEST_TASK_BYTES),
        _BUCKETS: "1024",
        # Without shuffle, shards are cut by a sample whose seed differs within a session. It holds all rows
        # of a small table, which is thus cut alike each time.
        "spark.sql.execution.rangeExchange.sampleSizePerPartition": str(102_400 // (plan.num_shards or 1024)),
        "spark.sql.files.minPartitionNum": "8",
        # Above this many paths, Spark starts a task for each just to look it up.
        "spark.sql.sources.parallelPartitionDiscovery.threshold": "1000000" if _is_local(plan) else "32",
    }


def _is_local(plan: RepartitionConfig) -> bool:
    return all(listing.location.is_local for listing in plan.source.all_listings)


def _arrange(rows: DataFrame, plan: RepartitionConfig) -> DataFrame:
    count: list[Any] = [plan.num_shards] if plan.num_shards else []
    if not plan.shuffle:
        return rows.repartitionByRange(*count, F.col(PLACE)).sortWithinPartitions(SPLIT, PLACE)
    # Sorting by bucket keeps the order the same however the buckets are merged. One number sorts fastest.
    buckets = plan.num_shards or int(rows.sparkSession.conf.get(_BUCKETS) or 1)
    place_bits = 56 - buckets.bit_length()
    order = F.expr(
        f"shiftleft(bigint({SPLIT}), 56) | shiftleft(bigint(pmod(hash({PLACE}), {buckets})), {place_bits}) "
        f"| shiftrightunsigned({PLACE}, {64 - place_bits})"
    )
    return rows.repartition(*count, F.col(PLACE)).sortWithinPartitions(order)


def _write(rows: DataFrame, plan: RepartitionConfig, folder: Location) -> list[WrittenPartition]:
    rows = rows.drop(PLACE)
    columns = rows.columns[:-1]
    shard_bytes = None if plan.num_shards else plan.shard_bytes or DEFAULT_SHARD_BYTES
    writer = PartitionWriter(folder, columns, plan.splits.names, shard_bytes, plan.shuffle)
    # mapInArrow takes a dot in a name for a struct's field.
    plain = rows.toDF(*(f"c{index}" for index in range(len(columns) + 1)))
    reports = [pickle.loads(row[0]) for row in plain.mapInArrow(writer.write, REPORT_SCHEMA).collect()]
    return sorted(reports, key=attrgetter("partition"))


def _check_filled(shards: dict[str, list[Shard]], unmatched: int, plan: RepartitionConfig) -> None:
    rows = {name: sum(shard.rows for shard in part) for name, part in shards.items()}
    after = "" if plan.refine is None else " after refine"
    if not unmatched and not any(rows.values()):
        cure = "Check that the data has arrived" + (", and what refine filters out." if after else ".")
        raise DataError(f"The source is empty: it has no rows{after}. {cure}")
    splits = plan.splits
    for index, name in enumerate(splits.names):
        if rows[name]:
            continue
        if splits.predicates:
            cause = (
                f"no row matches {splits.predicates[index]!r} and no earlier predicate. Change its predicate"
            )
        elif splits.fractions:
            unit = "key" if plan.key else "row"
            cause = f"no {unit} fell into its fraction, {splits.fractions[index]:g}. Raise it, use more data"
        else:
            cause = f"its source has no rows{after}. Check that source"
        raise DataError(f"The split {name!r} is empty: {cause}, or drop the split. Rows by split: {rows}.")
