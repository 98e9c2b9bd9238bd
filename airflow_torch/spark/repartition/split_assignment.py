"""Gives each row its split and its key in the order of rows.

Nothing here is random. Both come from a hash of the seed and of what identifies the row, so a Spark
task that runs again sends every row where it went before.

A change of the assignment needs `_REUSE_KEY_VERSION` in spark/sources/config.py raised, or datasets that were
split the old way are reused.
"""

from functools import reduce
from itertools import accumulate

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.settings.arguments import suggest
from airflow_torch.spark.columns import check_column_names, check_column_type
from airflow_torch.spark.errors import error_messages
from airflow_torch.spark.repartition.config import RepartitionConfig
from airflow_torch.spark.repartition.row_hash import (
    CLASS_SALT,
    COPY_STEP,
    ORDER_SALT,
    SPLIT_SALT,
    content_terms,
    quote,
)
from airflow_torch.spark.repartition.stratify import CLASS, UNIT, count_classes, with_stratified_split
from airflow_torch.spark.sources.task_frames import NUMBER

SPLIT = (
    "__airflow_torch_split"  # an index into the names of the splits; one past them where no predicate holds
)
SORT_KEY = "__airflow_torch_place"

PART = "__airflow_torch_part"

_ROW, _FILE, _CONTENT, _COPY = (f"__airflow_torch_{name}" for name in ("row", "file", "content", "copy"))
_FILE_BITS = 43


def file_number(part: int, name: str) -> int:
    """The NUMBER of a unit's rows. Its lower bits come from a digest, and are the same in any build."""
    return part << _FILE_BITS | int(name, 16) % (1 << _FILE_BITS)


def assign_splits(
    frames: dict[str | None, DataFrame], config: RepartitionConfig, *, gather_parts: bool = False
) -> DataFrame:
    """One frame with the user's columns, then PART, SPLIT and SORT_KEY. Frames without NUMBER are one file.

    :param gather_parts: bring each part into one Spark task, where numbering identical rows takes a shuffle
    """
    assigned = [_assign_split(frame, split, config, gather_parts) for split, frame in frames.items()]
    _check_same_columns(frames)
    return reduce(lambda one, other: one.unionByName(other), assigned)


def _column(name: str) -> Column:
    return F.col(quote(name))


def _assign_split(frame: DataFrame, split: str | None, config: RepartitionConfig, gather: bool) -> DataFrame:
    own, number = frame.drop(NUMBER), F.col(NUMBER) if NUMBER in frame.columns else F.lit(0).cast("long")
    _check_columns(own, config)
    terms = ", ".join(content_terms(own.dtypes))  # as text, since each Column takes a call to the JVM
    content = F.expr(f"xxhash64(bigint('{config.seed}'), {SPLIT_SALT}, {terms})")
    places = {PART: F.shiftright(number, _FILE_BITS).cast("int"), _FILE: number % (1 << _FILE_BITS)}
    frame = frame.withColumns(places).drop(NUMBER)
    classes = (
        count_classes(frame.select(_class_hash(config).alias(CLASS)), config) if config.stratify else None
    )
    may_come_in_any_order = config.refine is not None or not config.source.listings  # as after a join
    if config.shuffle and may_come_in_any_order and not config.splits_by_content:
        frame = frame.sortWithinPartitions(content)
    frame = frame.withColumn(_ROW, F.monotonically_increasing_id())
    if config.splits_by_content:
        frame = frame.withColumn(_CONTENT, content)
        frame = frame.repartition(PART) if gather else frame
        copies = Window.partitionBy(_CONTENT, _FILE, PART).orderBy(_ROW)
        frame = frame.withColumn(_COPY, F.row_number().over(copies) - 1)
    if classes is None:
        index = _split_index(frame, config) if split is None else F.lit(config.splits.names.index(split))
    else:
        unit = _key_hash(frame, config) if config.key else F.xxhash64(_CONTENT, _COPY)
        frame = frame.withColumns({CLASS: _class_hash(config), UNIT: unit})
        frame, index = with_stratified_split(frame, classes, SPLIT, config).drop(CLASS, UNIT), F.col(SPLIT)
    identity = map(F.col, (_CONTENT, _COPY, _FILE) if config.splits_by_content else (_ROW,))
    sort_key = _hash(config.seed, ORDER_SALT, *identity) if config.shuffle else F.col(_ROW)
    return frame.withColumns({SPLIT: index.cast("byte"), SORT_KEY: sort_key}).drop(
        _ROW, _FILE, _CONTENT, _COPY
    )


def _hash(seed: int, salt: int, *values: Column) -> Column:
    return F.xxhash64(F.lit(seed).cast("long"), F.lit(salt), *values)


def _key_hash(frame: DataFrame, config: RepartitionConfig) -> Column:
    """As text, a key keeps its split when its column grows from INT to BIGINT, or with a null to DOUBLE."""
    kinds = {name.lower(): kind for name, kind in frame.dtypes}
    texts = []
    for name in config.key:
        value, text = _column(name), _column(name).cast("string")
        if kinds[name.lower()].startswith(("float", "double", "decimal")):
            whole = value.try_cast("long")
            text = F.when(whole == value, whole.cast("string")).otherwise(text)
        texts.append(text)
    return _hash(config.seed, SPLIT_SALT, *texts)


def _class_hash(config: RepartitionConfig) -> Column:
    """Null is a class of its own. In a window, each partition has its own classes."""
    values = [_column(name).cast("string") for name in config.stratify]
    partition = [F.col(_FILE)] if config.source.window else []
    return _hash(config.seed, CLASS_SALT, *values, *map(F.isnull, values), *partition)


def _split_index(frame: DataFrame, config: RepartitionConfig) -> Column:
    splits = config.splits
    if splits.predicates:
        conditions = [F.expr(predicate) for predicate in splits.predicates]
    else:
        identity = _key_hash(frame, config) if config.key else _CONTENT
        share = F.shiftrightunsigned(identity, 11) / float(1 << 53)
        share = share if config.key else (share + F.col(_COPY) * COPY_STEP) % 1.0
        conditions = [share < bound for bound in accumulate(splits.fractions[:-1])]
    if not conditions:
        return F.lit(0)
    index = F.when(conditions[0], 0)
    for number, condition in enumerate(conditions[1:], start=1):
        index = index.when(condition, number)
    return index.otherwise(len(conditions))


def _check_same_columns(frames: dict[str | None, DataFrame]) -> None:
    (first, wanted), *others = ((split, {n.lower(): t for n, t in f.dtypes}) for split, f in frames.items())
    for split, found in others:
        for name in sorted(wanted.keys() | found.keys()):
            if wanted.get(name) != found.get(name):
                raise DataError(
                    f"All splits need the same columns, but {name!r} is {wanted.get(name, 'missing')} in "
                    f"{first!r} and {found.get(name, 'missing')} in {split!r}. "
                    "Make them agree with source_schema, or in refine."
                )


def check_keys_apart(rows: DataFrame, config: RepartitionConfig) -> None:
    """`rows` are those of the whole source."""
    names = config.splits.names
    shared = (
        rows.where(F.col(SPLIT) < len(names))
        .groupBy(*map(_column, config.key))
        .agg(F.min(SPLIT).alias(SPLIT), F.max(SPLIT).alias(SORT_KEY))
        .where(F.col(SPLIT) != F.col(SORT_KEY))
        .first()
    )
    if shared is not None:
        *values, one, other = shared
        raise DataError(
            f"No key may be in two splits, and {dict(zip(config.key, values, strict=True))} is in "
            f"{names[one]!r} and {names[other]!r}. Split by fractions, or leave key out."
        )


def _check_columns(frame: DataFrame, config: RepartitionConfig) -> None:
    """The frame's columns, and the names that refer to them, before any row is read."""
    check_column_names(columns := frame.columns)
    for argument, names in {"key": config.key, "stratify": config.stratify}.items():
        for name in (name for name in names if name.lower() not in map(str.lower, columns)):
            raise ConfigurationError(
                f"{argument} names {name!r}, which is not a column. {suggest(name, columns)}"
            )
    for column in frame.schema:
        check_column_type(column.name, column.dataType)
    for split, predicate in zip(config.splits.names, config.splits.predicates, strict=False):
        try:
            _ = frame.select(F.expr(predicate)).schema
        except AnalysisException as error:
            raise ConfigurationError(
                f"The predicate of split {split!r}, {predicate!r}, cannot be used: {error_messages(error)}"
            ) from None
