"""Checks a frame's columns, and the names that refer to them, before any row is read."""

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import nearest
from airflow_torch.spark.columns import check_names, check_type
from airflow_torch.spark.failures import reasons
from airflow_torch.spark.repartition.config import RepartitionConfig


def check_columns(frame: DataFrame, plan: RepartitionConfig) -> None:
    check_names(columns := frame.columns)
    for name in plan.key:
        if name.lower() not in map(str.lower, columns):
            raise ConfigurationError(f"key names {name!r}, which is not a column. {nearest(name, columns)}")
    for column in frame.schema:
        check_type(column.name, column.dataType)
    for split, predicate in zip(plan.splits.names, plan.splits.predicates, strict=False):
        try:
            _ = frame.select(F.expr(predicate)).schema
        except AnalysisException as error:
            raise ConfigurationError(
                f"The predicate of split {split!r}, {predicate!r}, cannot be used: {reasons(error)}"
            ) from None
