"""Deals each class's rows, or keys, to the splits in their fractions."""

from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from airflow_torch.errors import DataError
from airflow_torch.spark.repartition.config import RepartitionConfig

MOST_CLASSES = 1_000_000
CLASS, UNIT = "__airflow_torch_class", "__airflow_torch_unit"  # hashes; a unit is a row, or a key

_ROWS = "__airflow_torch_class_rows"
_PART_ROWS = 50_000  # a larger class is dealt in parts, so that no one task gets most of the table


def count_classes(frame: DataFrame, config: RepartitionConfig) -> pa.Table:
    """A pass over a frame that has CLASS."""
    counts = frame.groupBy(CLASS).agg(F.count("*").alias(_ROWS)).limit(MOST_CLASSES + 1).toArrow()
    rows, alone = pc.sum(counts[_ROWS]).as_py() or 0, len(counts.filter(pc.field(_ROWS) == 1))
    if len(counts) > MOST_CLASSES:
        found = f"has over {MOST_CLASSES:,} values"
    elif 2 * alone > rows and not config.source.window:  # where a small partition may well look so
        found = f"has a value of its own in {alone:,} of {rows:,} rows"
    else:
        return counts
    raise DataError(
        f"stratify needs a column of classes, and {', '.join(map(repr, config.stratify))} {found}. Put "
        "numbers into bins in refine, or leave stratify out. For an id that must stay in one split, use key."
    )


def with_stratified_split(
    frame: DataFrame, counts: pa.Table, name: str, config: RepartitionConfig
) -> DataFrame:
    """Adds the split's index to a frame that has CLASS and UNIT."""
    counted = frame.join(F.broadcast(frame.sparkSession.createDataFrame(counts)), CLASS, "left")
    index = _deal(config.splits.fractions, is_one_of_many=bool(config.source.window))
    if not config.key:
        return counted.withColumn(name, index).drop(_ROWS)
    # A key with rows of several classes counts for the rarest, whose share is the hardest to keep.
    keys = counted.groupBy(UNIT).agg(F.min(F.struct(_ROWS, CLASS)).alias(name)).select(UNIT, f"{name}.*")
    return frame.join(keys.select(UNIT, index.alias(name)), UNIT, "left").fillna({name: 0})


def _deal(fractions: tuple[float, ...], *, is_one_of_many: bool) -> Column:
    part = F.pmod(UNIT, F.ceil(F.col(_ROWS) / _PART_ROWS))
    alike = Window.partitionBy(CLASS, part).orderBy(UNIT)
    rank = F.row_number().over(alike) - 1
    size = F.count("*").over(alike.rowsBetween(Window.unboundedPreceding, Window.unboundedFollowing))
    # Each class rounds its own way, or a small split would get none of many small classes.
    offset = F.shiftrightunsigned(F.xxhash64(CLASS, part), 11) / float(1 << 53)
    # The largest split gets a class's first row, so that no class is met only in validation. Done in each
    # partition of a window, that would keep a rare class out of the other splits.
    order = sorted(range(len(fractions)), key=lambda split: -fractions[split])
    index = F.when(F.lit(False) if is_one_of_many else rank == 0, order[0])
    for split, bound in zip(order, accumulate(fractions[split] for split in order[:-1]), strict=False):
        index = index.when((rank + offset) / size < bound, split)
    return index.otherwise(order[-1])
