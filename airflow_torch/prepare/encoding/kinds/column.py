"""`Column`: the values as they are, packed. Only the size of Spark ML vectors is learned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.columns.fields import values_of
from airflow_torch.datasets.columns.packing import pack
from airflow_torch.datasets.columns.vectors import as_lists, common_size, is_vector, size_of
from airflow_torch.errors import DataError
from airflow_torch.prepare.encoding.fitted import ColumnFitter, Fitted, column_errors
from airflow_torch.settings.arguments import as_choice

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_DTYPES_BY_ALIAS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64"}


def _check_dtype(name: str, given: Any) -> str:
    text = np.dtype(given).name if isinstance(given, type) else str(given).removeprefix("torch.")
    return as_choice(name, _DTYPES_BY_ALIAS.get(text, text), (*_DTYPES, "uint16", "uint32", "uint64"))


class VectorSizeFitter(ColumnFitter):
    def __init__(self, title: str, options: Mapping[str, Any], empty: pa.Array) -> None:
        super().__init__(title, options, empty)
        self.needs_rows = is_vector(empty.type)
        self.size = 0
        lists = as_lists(empty, 1) if self.needs_rows else empty
        self.output_type = pack(lists, options["dtype"], options["fill"]).type

    def add(self, values: pa.Array) -> None:
        self.size = common_size(self.size, size_of(values))

    def merge(self, other: Self) -> None:
        self.size = common_size(self.size, other.size)

    def dump(self) -> dict[str, Any]:
        return {"size": self.size}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.size = state["size"]


@dataclass(frozen=True)
class FittedColumn(Fitted):
    kind = "column"
    option_checks: ClassVar = {"dtype": _check_dtype, "fill": lambda _, value: str(value).strip()}
    fitter = VectorSizeFitter

    dtype: str | None = None
    fill: str | None = None  # as text, because JSON has no NaN or infinity
    size: int | None = None  # of Spark ML vectors

    @classmethod
    def fit(cls, fitters: list[VectorSizeFitter], columns: list[str], earlier: Self | None) -> Self:
        [fitter] = fitters
        if fitter.needs_rows and not fitter.size:
            raise DataError(f"{fitter.title}: all its vectors in 'train' are null. Leave it out.")
        return cls(columns, fitter.options["dtype"], fitter.options["fill"], fitter.size or None)

    def encode(self, name: str, batch: pa.RecordBatch) -> pa.Array:
        with column_errors(name, self.columns[0]):
            values = values_of(batch, self.columns[0])
            if is_vector(values.type):
                values = as_lists(values, self.size or 0)
            return pack(values, self.dtype, self.fill)
