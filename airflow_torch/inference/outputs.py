"""Turns what `predict` returned into columns, of types that Spark reads and that no batch's padding moves."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from airflow_torch.datasets.columns.fields import is_list, prefix_errors
from airflow_torch.datasets.columns.lists import join_lists
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.report import ScoringReport
from airflow_torch.prepare.transform import as_array, as_numpy

DEFAULT_NAME = "prediction"


def output_columns(result: Any, rows: int, report: ScoringReport) -> dict[str, pa.Array]:
    if isinstance(result, tuple) or result is None or (isinstance(result, Mapping) and not result):
        raise ConfigurationError(
            "A prediction must be a tensor, or a dict of tensors by name, and the model gave "
            f"{'a tuple' if isinstance(result, tuple) else repr(result)}. Pass a predict that returns one."
        )
    columns = {}
    for name, values in (result if isinstance(result, Mapping) else {DEFAULT_NAME: result}).items():
        with prefix_errors(f"The output {name!r}"):
            columns[str(name)] = _column(values, rows)
        _count_non_finite(str(name), columns[str(name)], report)
    return columns


def _column(values: Any, rows: int) -> pa.Array:
    if not isinstance(values, torch.Tensor):
        if len(column := as_array(values)) != rows:
            raise _wrong_count(rows, f"{len(column)} values")
        return column.cast(_for_spark(column.type))
    if values.shape[:1] != (rows,):
        raise _wrong_count(rows, f"the shape {tuple(values.shape)}")
    array = as_numpy(values.float() if values.dtype == torch.float16 else values)
    column = pa.array(array.flatten())
    for axis in range(array.ndim - 1, 0, -1):
        column = join_lists(np.full(math.prod(array.shape[:axis]), array.shape[axis]), column)
    return column


def _wrong_count(rows: int, found: str) -> ConfigurationError:
    return ConfigurationError(
        f"it needs one value for each of the batch's {rows} rows, and has {found}. Keep the rows in the "
        "first dimension: squeeze(1), not squeeze(), which drops it where a batch has one row."
    )


def _for_spark(kind: pa.DataType) -> pa.DataType:
    if is_list(kind):
        return pa.list_(_for_spark(kind.value_type))
    return pa.float32() if pa.types.is_float16(kind) else kind


def _count_non_finite(name: str, values: pa.Array, report: ScoringReport) -> None:
    owners = np.arange(len(values))
    while is_list(values.type):
        owners, values = np.repeat(owners, values.value_lengths().fill_null(0).to_numpy()), values.flatten()
    if pa.types.is_floating(values.type):
        is_finite = np.isfinite((values.fill_null(0) if values.null_count else values).to_numpy())
        report.non_finite[name] += 0 if is_finite.all() else len(np.unique(owners[~is_finite]))
        if is_finite.any():
            report.finite.add(name)
