"""Calls the user's `refine`, and reports its failures."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

from pyspark.sql import DataFrame

from airflow_torch.errors import AirflowTorchError, ConfigurationError, UserCodeError
from airflow_torch.packaging.imports import is_user_module
from airflow_torch.settings.arguments import nearest
from airflow_torch.spark.failures import SPARK_ERRORS, reasons
from airflow_torch.spark.sources.task_frames import METADATA


class NoMetadataError(UserCodeError):
    """Only Spark's own readers have the hidden column `_metadata`, and lose it in a union."""


def apply_refine(refine: Callable[..., Any], frame: DataFrame, kwargs: Mapping[str, Any]) -> DataFrame:
    try:
        refined = refine(frame, **kwargs)
        if isinstance(refined, DataFrame):
            _ = refined.schema  # Spark Connect finds a wrong column only now
    except AirflowTorchError:
        raise
    except Exception as error:
        kind = NoMetadataError if METADATA in str(error).partition(";\n")[0] else UserCodeError
        raise kind(_describe(error)) from None
    if not isinstance(refined, DataFrame):
        raise ConfigurationError(f"refine must return a Spark DataFrame, not a {type(refined).__name__}.")
    return refined


def _describe(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    own = (step for step in frames if is_user_module(str(step[0].f_globals.get("__name__"))))
    message = reasons(error) if isinstance(error, SPARK_ERRORS) else error
    where = "".join(traceback.StackSummary.extract(own).format())
    return f"refine raised {type(error).__name__}: {message}{_hint(error)}\n{where}".rstrip()


def _hint(error: Exception) -> str:
    """Spark offers the nearest names for `rows["idd"]`, but not for `rows.idd`."""
    *_, (last, _) = traceback.walk_tb(error.__traceback__)
    rows, name = last.f_locals.get("self"), last.f_locals.get("name")
    if last.f_code.co_name == "__getattr__" and isinstance(rows, DataFrame) and isinstance(name, str):
        return f" It is no column either. {nearest(name, rows.columns)}"
    return ""
