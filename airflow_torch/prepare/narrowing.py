"""Stores signed integers in the narrowest type that holds them. The loader casts them back."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.datasets.columns.fields import innermost, is_list
from airflow_torch.datasets.columns.packing import with_leaf
from airflow_torch.datasets.columns.to_numpy import DTYPE_KEY, tensor_dtype

# Unsigned first, so that shards with 0 to 100 and 0 to 200 agree.
_TYPES = [np.dtype(name) for name in ("uint8", "int8", "uint16", "int16", "int32", "int64")]


class Narrower:
    """For the packed batches of one task. A column's type only ever widens, so it changes a few times."""

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[int, int]] = {}

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        pairs = list(zip(batch.schema, batch.columns, strict=True))
        fields = [self._narrow_field(*pair) if _can_narrow(pair[0]) else pair[0] for pair in pairs]
        columns = [values.cast(field.type) for field, (_, values) in zip(fields, pairs, strict=True)]
        return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))

    def _narrow_field(self, field: pa.Field, values: pa.Array) -> pa.Field:
        while is_list(values.type):
            values = values.flatten()
        found, (low, high) = pc.min_max(values).as_py(), self._ranges.get(field.name, (0, 0))
        low, high = self._ranges[field.name] = min(low, found["min"] or 0), max(high, found["max"] or 0)
        return _stored_as(field, next(t for t in _TYPES if np.iinfo(t).min <= low <= high <= np.iinfo(t).max))


def narrow_schema(packed: pa.Schema, shards: Sequence[pa.Schema]) -> pa.Schema:
    """`packed`, with each integer in a type that holds those of every shard."""
    fields = []
    for field in packed:
        leaves = {innermost(shard.field(field.name).type) for shard in shards}
        types = [leaf.to_pandas_dtype() for leaf in leaves if pa.types.is_integer(leaf)]
        fields.append(_stored_as(field, np.result_type(*types)) if types and _can_narrow(field) else field)
    return pa.schema(fields)


def _can_narrow(field: pa.Field) -> bool:
    """Ids from a vocabulary are narrow already, in a type that is the same for every shard."""
    leaf = innermost(field.type)
    return pa.types.is_signed_integer(leaf) and tensor_dtype(field) in (None, str(leaf))


def _stored_as(field: pa.Field, dtype: np.dtype) -> pa.Field:
    leaf = innermost(field.type)
    if dtype.itemsize >= leaf.byte_width:
        return field
    kind = with_leaf(field.type, pa.from_numpy_dtype(dtype))
    return pa.field(field.name, kind, metadata={DTYPE_KEY: str(leaf)})
