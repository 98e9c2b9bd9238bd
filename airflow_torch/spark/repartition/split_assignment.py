"""Gives each row its split and its key in the order of rows.

Nothing here is random. Both come from a hash of the seed and of what identifies the row, so a Spark
task that runs again sends every row where it went before.

A change of the assignment needs `_REUSE_KEY_VERSION` in spark/sources/config.py raised, or datasets that were
split the old way are reused.
"""

from functools import reduce
from itertools import accumulate

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.settings.arguments import suggest
from airflow_torch.spark.columns import check_column_names, check_column_type
from airflow_torch.spark.errors import error_messages
from airflow_torch.spark.repartition.config import RepartitionConfig
from airflow_torch.spark.repartition.stratify import CLASS, UNIT, count_classes, with_stratified_split

SPLIT = (
    "__airflow_torch_split"  # an index into the names of the splits; one past them where no predicate holds
)
SORT_KEY = "__airflow_torch_place"

_ROW = "__airflow_torch_row"
_SPLIT_SALT, _ORDER_SALT, _CLASS_SALT = 1, 2, 3


def assign_splits(frames: dict[str | None, DataFrame], config: RepartitionConfig) -> DataFrame:
    """One frame with the user's columns, then SPLIT and SORT_KEY."""
    assigned = [_assign_split(frame, split, config) for split, frame in frames.items()]
    _check_same_columns(frames)
    rows = reduce(lambda one, other: one.unionByName(other), assigned)
    if config.key and not config.splits.fractions and len(config.splits.names) > 1:
        _check_keys_apart(rows, config)
    return rows


def _column(name: str) -> Column:
    return F.col(_quote(name))


def _quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _assign_split(frame: DataFrame, split: str | None, config: RepartitionConfig) -> DataFrame:
    _check_columns(frame, config)
    classes = (
        count_classes(frame.select(_class_hash(config).alias(CLASS)), config) if config.stratify else None
    )
    if config.shuffle and (config.refine is not None or not config.source.listings):
        # After a join or a grouping, the same rows reach a task in any order.
        frame = frame.sortWithinPartitions(_content_hash(frame))
    # A position, unlike content, tells identical rows apart.
    frame = frame.withColumn(_ROW, F.monotonically_increasing_id())
    if classes is None:
        index = _split_index(config) if split is None else F.lit(config.splits.names.index(split))
    else:
        frame = frame.withColumns({CLASS: _class_hash(config), UNIT: _unit_hash(config)})
        frame, index = with_stratified_split(frame, classes, SPLIT, config).drop(CLASS, UNIT), F.col(SPLIT)
    sort_key = _hash(config.seed, _ORDER_SALT, F.col(_ROW)) if config.shuffle else F.col(_ROW)
    return frame.withColumns({SPLIT: index.cast("byte"), SORT_KEY: sort_key}).drop(_ROW)


def _hash(seed: int, salt: int, *values: Column) -> Column:
    return F.xxhash64(F.lit(seed).cast("long"), F.lit(salt), *values)


def _unit_hash(config: RepartitionConfig) -> Column:
    """As text, a key keeps its split when its column grows from INT to BIGINT."""
    identity = [_column(name).cast("string") for name in config.key] or [F.col(_ROW)]
    return _hash(config.seed, _SPLIT_SALT, *identity)


def _class_hash(config: RepartitionConfig) -> Column:
    """Null is a class of its own."""
    values = [_column(name).cast("string") for name in config.stratify]
    return _hash(config.seed, _CLASS_SALT, *values, *map(F.isnull, values))


def _content_hash(frame: DataFrame) -> Column:
    """Spark cannot hash a map or a variant, and skips nulls, so that (1, null) would equal (null, 1)."""
    terms = []
    for name, kind in frame.dtypes:
        value = _quote(name)
        terms += [f"isnull({value})", f"string({value})" if "map<" in kind or "variant" in kind else value]
    return F.expr(f"xxhash64({', '.join(terms)})")


def _split_index(config: RepartitionConfig) -> Column:
    splits = config.splits
    if splits.predicates:
        conditions = [F.expr(predicate) for predicate in splits.predicates]
    else:
        share = F.shiftrightunsigned(_unit_hash(config), 11) / float(1 << 53)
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


def _check_keys_apart(rows: DataFrame, config: RepartitionConfig) -> None:
    """Predicates and sources do not go by the key, so here it takes a pass to keep the promise."""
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
