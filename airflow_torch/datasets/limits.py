"""The most columns, levels of nesting and bytes in a row that a dataset may have."""

import pyarrow as pa

from airflow_torch.errors import DataError

MAX_COLUMNS = 20_000
MAX_NESTING = 32
MAX_ROW_BYTES = 256 << 20


def check_column_count(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise DataError(
            f"{where} has {count:,} columns, and at most {MAX_COLUMNS:,} are allowed. "
            "Select fewer, or gather them in a list column."
        )


def check_nesting(name: str, levels: int, where: str) -> None:
    if levels > MAX_NESTING:
        raise DataError(
            f"{where} has over {MAX_NESTING} levels of lists, structs and maps in column {name!r}, "
            "and no more are allowed. Flatten it or leave it out."
        )


def check_schema(schema: pa.Schema, where: str) -> None:
    check_column_count(len(schema), where)
    for column in schema:
        kinds, levels = [column.type], 0
        while kinds := [child for kind in kinds for child in _children(kind)]:
            levels += 1
            check_nesting(column.name, levels, where)


def check_row_bytes(size: int, what: str) -> None:
    if size > MAX_ROW_BYTES:
        raise DataError(
            f"{what} takes {size:,} bytes, and a row may take at most {MAX_ROW_BYTES:,}. "
            "Cut it into several rows, or leave it out."
        )


def check_rows(batch: pa.RecordBatch, size: int) -> None:
    """`size` is the batch's bytes. Only a batch over the limit can hold such a row, and is looked into."""
    if size <= MAX_ROW_BYTES:
        return
    if half := batch.num_rows // 2:
        for part in batch.slice(0, half), batch.slice(half):
            check_rows(part, part.nbytes)
    else:
        _, name = max(zip((column.nbytes for column in batch.columns), batch.schema.names, strict=True))
        check_row_bytes(size, f"A row whose largest column is {name!r}")


def _children(kind: pa.DataType) -> list[pa.DataType]:
    if pa.types.is_map(kind):
        return [kind.key_type, kind.item_type]
    return [kind.field(index).type for index in range(kind.num_fields)]
