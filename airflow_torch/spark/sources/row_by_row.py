"""Tells whether `refine` treats each row by itself, and carries the number of a row's file past it.

What is not known to go row by row does not count as such, which only costs a full build.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_torch.spark.internals import is_connect, jobs_started
from airflow_torch.spark.sources.dependencies import SOURCE, explain, find_other_input, plan_nodes
from airflow_torch.spark.sources.task_frames import NUMBER

_ROW_BY_ROW = {"Project", "Filter", "Generate", "ResolvedHint", "SubqueryAlias", "View"}
_ONLY_REORDER = {"Sort", "Repartition", "RepartitionByExpression"}
_HIDING_JOIN = f"Join FullOuter, ({NUMBER}#"
# 101 is a plain UDF that travels as Arrow, and `fill` is our own reader.
_BATCH_UDF = re.compile(r"ArrowEvalPython \[(?!fill\(id#)[^\n]*, (?!101$)\d+$", re.M)


def hide_number(source: DataFrame) -> DataFrame:
    """The key of an outer join stays within reach of any later select, though no `columns` or `*` shows it.

    Spark optimises the join away, since its other side is empty.
    """
    nothing = source.sparkSession.range(0).toDF(NUMBER).where(F.lit(False))
    return source.join(nothing, NUMBER, "full").drop(NUMBER)


def reveal_number(refined: DataFrame) -> DataFrame | None:
    """None where a view or an alias has cut it off."""
    try:
        revealed = refined.withColumn(NUMBER, F.col(f"{SOURCE}.{NUMBER}"))
        _ = revealed.schema
    except PySparkException:
        return None
    return revealed


@contextmanager
def watch_queries(session: SparkSession) -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether a query has run in the block. Its result may hide in a literal."""
    if not is_connect(session):
        before = jobs_started(session)
        yield lambda: jobs_started(session) > before
        return
    calls = []
    handler: Any = lambda **_: calls.append(True)  # noqa: E731
    session.registerProgressHandler(handler)
    try:
        yield lambda: bool(calls)
    finally:
        session.removeProgressHandler(handler)


def why_not_row_by_row(refined: DataFrame, predicates: Sequence[str], *, ordered: bool) -> str | None:
    """For a frame that is made from `hide_number`'s, and the SQL that will be applied to it."""
    try:
        rows = refined.select(*map(F.expr, predicates)) if predicates else refined
        analyzed, optimized = explain(rows)
    except PySparkException:
        return "a predicate of splits needs more than the rows' columns"
    if other := find_other_input(rows, "\n".join(predicates), sources_count=False):
        return f"Spark's plan reads {other}"
    if step := _find_other_step(analyzed, _ROW_BY_ROW if ordered else _ROW_BY_ROW | _ONLY_REORDER):
        return f"Spark's plan is not row by row: it has {step}"
    if _BATCH_UDF.search(optimized):
        return "Spark's plan is not row by row: it has a pandas or Arrow UDF, which sees many rows at once"
    if not _is_deterministic(rows):
        return "Spark's plan is not row by row: it has an expression such as rand() or input_file_name()"
    return None


def _find_other_step(plan: str, allowed: set[str]) -> str | None:
    """The plan must be one chain of allowed steps down to the source."""
    nodes = plan_nodes(plan)
    for at, (depth, text) in enumerate(nodes):
        if text.startswith(_HIDING_JOIN):
            is_chain = all(one[0] < other[0] for one, other in pairwise(nodes[: at + 1]))
            return None if is_chain and all(below > depth for below, _ in nodes[at + 1 :]) else "a subquery"
        if (name := text.partition(" ")[0]) not in allowed:
            return f"the step {name}"
    return "no source"


def _is_deterministic(rows: DataFrame) -> bool:
    """Spark's own verdict, which it gives by refusing any other subquery in a join's condition."""
    session = rows.sparkSession
    try:
        _ = session.range(1).join(session.range(1), rows.exists()).schema
    except PySparkException:
        return False
    return True
