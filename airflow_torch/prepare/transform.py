"""Calls the user's transform, and turns what it returns into Arrow."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_torch.datasets.columns.fields import is_list, prefix_errors
from airflow_torch.datasets.columns.lists import decoded, is_number, join_lists, nest
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.packaging.fingerprint import fingerprint_kwargs
from airflow_torch.settings.functions import check_kwargs, user_code_error

STORED_TRANSFORM_KEY = "stored_transform"  # in a manifest's details: its source, for the models to take

# A row can grow a great deal, as from a path to an image. So the first call is small, and later ones
# are sized by what came back.
_FIRST_ROWS = 256
_MAX_ROWS = 65_536
_OUTPUT_BYTES = 16 << 20


@dataclass(frozen=True)
class Transform:
    function: Callable[..., Any]
    kwargs: Mapping[str, Any]

    @classmethod
    def from_arguments(cls, function: Any, kwargs: Any) -> "Transform | None":
        if function is None:
            if kwargs:
                raise ConfigurationError(
                    "transform_kwargs is set, but transform is not. Pass the function too."
                )
            return None
        return cls(function, check_kwargs("transform", function, kwargs, "of an Arrow batch", "a batch"))

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def kwargs_digest(self) -> str | None:
        """Stored in their place, since they may hold a secret. None where they cannot be read."""
        return fingerprint_kwargs(self.kwargs)

    def map_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rows = _FIRST_ROWS
        for batch in batches:
            while batch.num_rows:
                piece, batch = batch.slice(0, rows), batch.slice(rows)
                result = self(piece)
                fitting = _OUTPUT_BYTES * piece.num_rows // max(result.nbytes, 1)
                rows = max(1, min(fitting, 4 * rows, _MAX_ROWS))
                yield result

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        try:
            result = self.function(batch, **self.kwargs)
        except (Exception, SystemExit) as error:
            raise user_code_error(f"The transform {self.name}", error) from None
        return _as_batch(result)


def output_title(name: str) -> str:
    return f"The transform's output {name!r}"


def common_schema(one: pa.Schema, other: pa.Schema) -> pa.Schema:
    """Types that hold both results. Those guessed from Python lists vary: [1], then [0.5], then []."""
    if odd := sorted(set(one.names) ^ set(other.names)):
        raise DataError(f"The transform returned {odd} for some batches only. Return the same keys for all.")
    fields = []
    for field in one:
        with prefix_errors(output_title(field.name)):
            fields.append((field.name, _common_type(field.type, other.field(field.name).type)))
    return pa.schema(fields)


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema == schema:
        return batch
    columns = []
    for field in schema:
        try:
            columns.append(batch.column(field.name).cast(field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"{output_title(field.name)} is {field.type} in some batches, which cannot hold a value "
                f"of another ({error}). Return arrays of one dtype."
            ) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if is_list(one) and is_list(other):
        sizes = getattr(one, "list_size", -1), getattr(other, "list_size", -1)
        if min(sizes) >= 0 and sizes[0] != sizes[1]:
            raise DataError(
                f"its rows have {sizes[0]} values in one batch and {sizes[1]} in another. Pad all to one "
                "size, or return a list of unpadded rows, which the loader pads."
            )
        return pa.list_(_common_type(one.value_type, other.value_type), min(sizes))
    if is_number(one) and is_number(other):
        return pa.from_numpy_dtype(np.result_type(one.to_pandas_dtype(), other.to_pandas_dtype()))
    raise DataError(f"it is {one} in one batch and {other} in another. Return one type.")


def _as_batch(result: Any) -> pa.RecordBatch:
    if isinstance(result, pa.RecordBatch | pa.Table):
        result = dict(zip(result.schema.names, result.columns, strict=True))
    if not hasattr(result, "items") or not all(isinstance(name, str) for name, _ in result.items()):
        raise ConfigurationError(
            f"The transform must return a dict of arrays by name, and returned {result!r:.200}. "
            "To drop every row of a batch, return {}."
        )
    columns = {}
    for name, values in result.items():
        with prefix_errors(output_title(name)):
            columns[name] = as_array(values)
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The transform's outputs must have equally many rows, and have {lengths}.")
    return pa.RecordBatch.from_pydict(columns)


def as_array(values: Any) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, pa.Array):
        return decoded(values)
    if (
        isinstance(values, str | bytes | Mapping | set)
        or not hasattr(values, "__len__")
        or not _dimensions(values)
    ):
        raise ConfigurationError(f"it must be an array or a list with one entry a row, not {values!r:.200}.")
    try:
        if _is_tensor(values) or (isinstance(values, np.ndarray) and not values.dtype.hasobject):
            return _from_numpy(as_numpy(values))
        return _from_rows(values) if isinstance(values, list | tuple) else decoded(pa.array(values))
    except ConfigurationError:
        raise
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"it cannot become an array ({error}). Return values of one type.") from None


def _from_rows(rows: list[Any] | tuple[Any, ...]) -> pa.Array:
    """Rows that are arrays may differ in their first dimension."""
    if rows and all(_is_tensor(row) or isinstance(row, np.ndarray) for row in rows):
        arrays = [as_numpy(row) for row in rows]
        if not any(array.ndim for array in arrays):
            return _from_numpy(np.stack(arrays))
        # An empty row is float64 unless told otherwise, and must not make the others so.
        filled = [array for array in arrays if len(array)]
        items = _from_numpy(np.concatenate(filled)) if filled else pa.nulls(0)
        return join_lists(np.array([len(array) for array in arrays]), items)
    return pa.array(rows)


def _from_numpy(array: np.ndarray) -> pa.Array:
    # A copy, because the transform may fill the same buffer again before this one is written.
    return nest(pa.array(array.flatten()), array.shape[1:])


def as_numpy(values: Any) -> np.ndarray:
    if not _is_tensor(values):
        return values
    # Neither numpy nor Arrow has bfloat16, and float32 holds it exactly.
    return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(force=True)


def _is_tensor(values: Any) -> bool:
    return hasattr(values, "detach") and hasattr(values, "numpy")


def _dimensions(values: Any) -> int:
    return getattr(values, "ndim", 1)
