"""Finds in Spark's plan what the rows depend on besides the source: other data, the clock or chance.

The analyzed plan has views, subqueries and SQL text resolved, and the clock not yet replaced by its time.
Its text is the only form that Spark Connect gives too. A false match only costs a rebuild.

PySpark 4.3 drops the seed in `sample(0.1, seed=7)`, which then counts as unseeded: write `fraction=0.1`.
"""

import io
import re
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import pairwise

from pyspark.sql import DataFrame

from airflow_torch.errors import ConfigurationError
from airflow_torch.spark.session import override_conf

SOURCE = "airflow_torch_source"
_WHOLE_PLAN = {
    "spark.sql.debug.maxToStringFields": "2000000000",
    "spark.sql.maxPlanStringLength": "2000000000",
}
_PLANS = re.compile(
    r"^== Analyzed Logical Plan ==\n(.*)^== Optimized Logical Plan ==$(.*)^== Physical Plan ==$", re.M | re.S
)
_NODE = re.compile(r"^([ :]*[+:]- )(.*)", re.M)
# Leaves whose rows come from the program.
_IN_MEMORY = ("LocalRelation", "LogicalRDD", "OneRowRelation", "Range", "CTERelationRef", "UnionLoopRef")
_DAY = "(now|today|tomorrow|yesterday)"
_CLOCK = re.compile(
    r"\b(current_(date|time|timestamp)|localtimestamp)\b(?![#:])|\b(now|curdate|getdate)\("
    rf"|\b(cast|\w*to_date|\w*to_timestamp\w*)\({_DAY}[ ,]|\b(date|timestamp\w*)\s*['\"]{_DAY}",
    re.I,
)
# Where the user gave no seed, Spark has chosen one of 63 or 64 bits.
_CHANCE = re.compile(
    r"\b(?:(rand|randn|random|randstr|uniform|uuid|shuffle|stratified_sample)\(|(Sample) )"
    r"[^\n]*?(?<![\d.#])\d{12,}(?![\d.])"
)


def tag_as_source(source: DataFrame) -> DataFrame:
    """So that `find_other_input` knows it, however often the plan uses it."""
    return source.alias(SOURCE)


def find_other_input(rows: DataFrame, sql: str, *, sources_count: bool) -> str | None:
    """The first that is found, in words. `sql` is the user's text: a parsed DATE 'today' is a plain date."""
    if not (plan := explain(rows)[0]):
        return "what this Spark does not show"
    if clock := _CLOCK.search(f"{plan}\n{sql}"):
        return f"the clock ({clock[0].rstrip('( ,')})"
    if chance := _CHANCE.search(plan):
        return f"random numbers without a seed ({chance[1] or chance[2]})"
    if sources_count and any(not leaf.startswith(_IN_MEMORY) for leaf in _other_leaves(plan)):
        return "another source, whose state source_version could name"
    return None


def check_file_names(rows: DataFrame) -> None:
    """For a frame that refine has made."""
    plan = explain(rows)[0]
    if re.search(r"Deduplicate \[[^\n]*\b_metadata#", plan):
        raise ConfigurationError(
            "refine drops duplicates among rows that have the column _metadata, in which those of two files "
            "differ. Call .drop('_metadata') first, or name the columns to compare."
        )
    # It is empty text once the rows have passed through Python, or have been put in order.
    if "input_file_name()" in plan and re.search(
        r"MapInArrow fetch|__airflow_torch_(partition|offset)", plan
    ):
        raise ConfigurationError(
            "refine calls input_file_name(), which would be empty for this source. Use the column "
            "_metadata.file_path, as in rows.withColumn('file', F.col('_metadata.file_path'))."
        )


def explain(rows: DataFrame) -> tuple[str, str]:
    """The analyzed plan and the optimised one, or nothing."""
    with override_conf(rows.sparkSession, _WHOLE_PLAN), redirect_stdout(io.StringIO()) as printed:
        rows.explain(extended=True)
    return (found[1], found[2]) if (found := _PLANS.search(printed.getvalue())) else ("", "")


def plan_nodes(plan: str) -> list[tuple[int, str]]:
    """Each with its depth. The line before the first branch is the root."""
    root = plan[: branch.start() if (branch := _NODE.search(plan)) else None].splitlines()[-1]
    return [(0, root), *((len(indent), text) for indent, text in _NODE.findall(plan))]


def _other_leaves(plan: str) -> Iterator[str]:
    nodes = [*plan_nodes(plan), (0, "")]
    source_depth = None
    for (depth, text), (next_depth, _) in pairwise(nodes):
        if source_depth is None or depth <= source_depth:
            source_depth = depth if text == f"SubqueryAlias {SOURCE}" else None
        if source_depth is None and next_depth <= depth:
            yield text
