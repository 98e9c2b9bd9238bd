"""Gives the rows of a file that we did not write the columns of its table, less those that are deleted."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from airflow_torch.errors import DataError

_FIELD_ID = b"PARQUET:field_id"


class ColumnMapping(NamedTuple):
    """How files know a column that may have been renamed since: by its id, or without ids by a name."""

    id: int | None
    names: tuple[str, ...]
    children: tuple["ColumnMapping", ...] = ()  # a struct's fields, a list's item, or a map's key and value


def physical_names(file: pa.Schema, names: Sequence[str], stored: Mapping[str, ColumnMapping]) -> list[str]:
    """The file's columns that hold these."""
    known = file.names
    if not stored and set(known).issuperset(names):
        return list(names)
    positions = _find_positions(file, [(name, stored.get(name)) for name in names])
    return [known[position] for position in positions if position is not None]


def align_to_schema(
    rows: pa.Table,
    schema: pa.Schema,
    stored: Mapping[str, ColumnMapping],
    constants: Mapping[str, Any],
    file: str,
) -> pa.Table:
    """A column that the file lacks has its value in `constants`, or is null."""
    if not stored and rows.schema == schema:
        return pa.Table.from_batches(rows.to_batches(), schema)
    columns, found = [], rows.columns
    positions = _find_positions(rows.schema, [(name, stored.get(name)) for name in schema.names])
    for field, position in zip(schema, positions, strict=True):
        if position is None:
            columns.append(pa.repeat(pa.scalar(constants.get(field.name), field.type), rows.num_rows))
            continue
        try:
            chunks = [_convert(chunk, field.type, stored.get(field.name)) for chunk in found[position].chunks]
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"Column {field.name!r} of {file} has a value that {field.type} cannot hold ({error}). Give "
                "it another type in RepartitionOperator's source_schema, such as BIGINT for nanoseconds."
            ) from None
        columns.append(pa.chunked_array(chunks, field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def deletion_bitmap(positions: np.ndarray) -> bytes:
    """A bit for each row of a file, as far as the last that is deleted."""
    bits = np.zeros(positions.max(initial=-1) + 1, bool)
    bits[positions] = True
    return np.packbits(bits).tobytes()


def live_mask(deleted: bytes, first: int, count: int) -> np.ndarray:
    """For `count` rows of the file, from its row `first`."""
    part = np.frombuffer(deleted[first // 8 : (first + count) // 8 + 1] + b"\0", np.uint8)
    return np.unpackbits(part, count=first % 8 + count)[first % 8 :] == 0


def drop_deleted(rows: pa.Table, deleted: bytes, first: int) -> pa.Table:
    return rows.filter(live_mask(deleted, first, rows.num_rows)) if deleted else rows


def _find_positions(
    fields: Iterable[pa.Field], wanted: Sequence[tuple[str, ColumnMapping | None]]
) -> list[int | None]:
    listed = list(fields)
    ids = {
        int(one.metadata[_FIELD_ID]): at for at, one in enumerate(listed) if _FIELD_ID in (one.metadata or ())
    }
    names = {one.name: at for at, one in enumerate(listed)}
    in_any_case = {name.lower(): at for name, at in names.items()}

    def position(name: str, stored: ColumnMapping | None) -> int | None:
        if stored is None:
            return names.get(name, in_any_case.get(name.lower()))
        if ids and stored.id is not None:
            return ids.get(stored.id)
        return next((names[one] for one in stored.names if one in names), None)

    return [position(*one) for one in wanted]


def _convert(values: pa.Array, kind: pa.DataType, stored: ColumnMapping | None) -> pa.Array:
    if values.type == kind and not (stored and stored.children):
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if not (pa.types.is_nested(kind) and pa.types.is_nested(values.type)):
        return values.cast(kind)
    inner: Sequence[ColumnMapping | None] = stored.children if stored else [None] * max(kind.num_fields, 2)
    if pa.types.is_struct(kind) and pa.types.is_struct(values.type):
        positions = _find_positions(
            values.type, [(field.name, one) for field, one in zip(kind, inner, strict=False)]
        )
        members = [
            pa.nulls(len(values), field.type) if at is None else _convert(values.field(at), field.type, one)
            for field, one, at in zip(kind, inner, positions, strict=False)
        ]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=values.is_null())
    if pa.types.is_map(kind) and pa.types.is_map(values.type):
        keys = _convert(values.keys, kind.key_type, inner[0])
        items = _convert(values.items, kind.item_type, inner[1])
        return pa.MapArray.from_arrays(
            pa.array(values.offsets.to_numpy()), keys, items, kind, mask=values.is_null()
        )
    if hasattr(kind, "value_field") and hasattr(values.type, "value_field"):  # any kinds of list
        ends = np.cumsum(values.value_lengths().fill_null(0), dtype=np.int64)
        items = _convert(values.flatten(), kind.value_type, inner[0])
        values = pa.LargeListArray.from_arrays(np.insert(ends, 0, 0), items, mask=values.is_null())
    return values.cast(kind)
