"""Finds a column by name, or a struct's field as "address.zip". A real column of that name wins.

In a list of structs, a field is the list of its values.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.columns.vectors import is_vector
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.settings.arguments import suggest


def has_field(schema: pa.Schema, name: str) -> bool:
    return bool(_path(schema, name))


def field_of(schema: pa.Schema, name: str) -> pa.Field:
    first, *rest = _path(schema, name)
    field = schema.field(first)
    for index in rest:
        field = _child(field, innermost(field.type).field(index))
    return field


def values_of(rows: pa.RecordBatch, name: str) -> pa.Array:
    first, *rest = _path(rows.schema, name)
    values = rows.column(first)
    for index in rest:
        values = _child_values(values, index)
    return values


def select(rows: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    return pa.record_batch(
        [values_of(rows, name) for name in names], schema=select_schema(rows.schema, names)
    )


def select_schema(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    return pa.schema([field_of(schema, name) for name in names])


def top_columns(schema: pa.Schema, names: Sequence[str]) -> list[str]:
    """The columns that hold these names."""
    tops = (n if schema.get_field_index(n) >= 0 else schema.field(_path(schema, n)[0]).name for n in names)
    return list(dict.fromkeys(tops))


def children(field: pa.Field) -> list[pa.Field]:
    """The fields one level down, with their dotted names. Only structs, and lists of them, have any."""
    return [_child(field, member) for member in _members(field.type) or ()]


def struct_members(field: pa.Field) -> list[pa.Field]:
    """The children that become tensors in its place. A Spark ML vector is one tensor, and has none."""
    return [] if is_vector(innermost(field.type)) else children(field)


def all_names(fields: pa.Schema | list[pa.Field]) -> Iterator[str]:
    for field in fields:
        yield field.name
        yield from all_names(children(field))


def nearest_fields(name: str, schema: pa.Schema) -> str:
    return suggest(name, all_names(schema))


def innermost(kind: pa.DataType) -> pa.DataType:
    """The type inside any lists."""
    return innermost(kind.value_type) if is_list(kind) else kind


def _path(parent: pa.Schema | pa.StructType, name: str) -> list[int]:
    """Empty if there is no such field. Names may hold dots themselves, so the longest is tried first."""
    if (index := parent.get_field_index(name)) >= 0:
        return [index]
    cut = len(name)
    while (cut := name.rfind(".", 0, cut)) >= 0:
        index = parent.get_field_index(name[:cut])
        members = _members(parent.field(index).type) if index >= 0 else None
        if members is not None and (rest := _path(members, name[cut + 1 :])):
            return [index, *rest]
    return []


def _child(parent: pa.Field, member: pa.Field) -> pa.Field:
    kind = _in_lists(parent.type, member.type)
    return pa.field(f"{parent.name}.{member.name}", kind, metadata=member.metadata)


def _members(kind: pa.DataType) -> pa.StructType | None:
    return inner if pa.types.is_struct(inner := innermost(kind)) else None


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _in_lists(outer: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    if not is_list(outer):
        return leaf
    inner = _in_lists(outer.value_type, leaf)
    if pa.types.is_large_list(outer):
        return pa.large_list(inner)
    return pa.list_(inner, getattr(outer, "list_size", -1))


def _child_values(values: Any, index: int) -> pa.Array:
    """Null wherever the struct is."""
    if pa.types.is_struct(values.type):
        import pyarrow.compute as pc  # slow to import, and most loaders never need it

        return pc.struct_field(values, [index])
    kind = _in_lists(values.type, innermost(values.type).field(index).type)
    buffers, items = values.buffers()[: kind.num_buffers], _child_values(values.values, index)
    return pa.Array.from_buffers(kind, len(values), buffers, values.null_count, values.offset, [items])


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Say which column or feature an error about values is about."""
    try:
        yield
    except (ConfigurationError, DataError) as error:
        raise type(error)(f"{prefix}: {error}") from None
