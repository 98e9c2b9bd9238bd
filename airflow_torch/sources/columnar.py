"""Reads Parquet and ORC with Arrow: the columns that files have together, and their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.limits import check_schema
from airflow_torch.datasets.reader import INT96_UNIT
from airflow_torch.datasets.schema_alignment import (
    ColumnMapping,
    align_to_schema,
    drop_deleted,
    physical_names,
)
from airflow_torch.datasets.writer import row_group_extents
from airflow_torch.errors import AirflowTorchError, DataError
from airflow_torch.sources.pieces import Piece

_BATCH_BYTES = 8 << 20
_LARGEST_BUFFERED_GROUP = 256 << 20
# What every reader of Parquet knows.
_COMMON_CODECS = {"UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD"}
_COMMON_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE", "RLE_DICTIONARY", "BIT_PACKED"}
_COMMON_TYPES = {"NONE", "STRING", "INT", "DATE", "DECIMAL", "TIMESTAMP"}

_ChooseColumns = Callable[[pa.Schema], list[str]]
_Column = list[tuple[pa.Field, list[Piece]]]  # as each group of files has it


@dataclass(frozen=True)
class Footer:
    schema: pa.Schema
    instants: frozenset[str]  # the columns with Hive's timestamps, which name no zone and mean UTC
    is_common: bool = True  # whether it keeps to the types, codecs and encodings that every reader knows
    extents: Sequence[tuple[int, int, int]] = ()  # of each row group: rows, offset and bytes
    rows: int = 0


def read_footers(format_name: str, files: Sequence[Piece], *, with_extents: bool = False) -> list[Footer]:
    known: list[tuple[Any, Footer]] = []  # most files repeat the last one's schema, which may be wide

    def read(piece: Piece) -> Footer:
        with _explain_errors(piece, format_name), piece.file.open() as stream:
            if format_name == "orc":
                schema = (orc := _open_orc(stream)).schema
                return Footer(schema, frozenset(schema.names), rows=orc.nrows)
            file = pq.ParquetFile(stream, coerce_int96_timestamp_unit=INT96_UNIT)
        alike = (one for stored, one in known[-4:] if stored.equals(file.schema))
        if (footer := next((one for one in alike if one.schema == file.schema_arrow), None)) is None:
            known.append((file.schema, footer := _parquet_footer(piece, file)))
        footer = replace(footer, rows=file.metadata.num_rows)
        if with_extents:
            return replace(footer, extents=row_group_extents(file.metadata))
        return footer if _has_common_pages(file.metadata) else replace(footer, is_common=False)

    with ThreadPoolExecutor(1 if files and files[0].file.is_local else 16) as pool:
        return list(pool.map(read, files))


def check_same_columns(files: Sequence[Piece], footers: Sequence[Footer]) -> None:
    first = set(map(str.lower, footers[0].schema.names))
    for piece, footer in zip(files, footers, strict=True):
        is_same = footer.schema is footers[0].schema
        if not is_same and (odd := first ^ set(map(str.lower, footer.schema.names))):
            raise DataError(
                f"{piece.file} and {files[0].file} differ: only one has the columns {sorted(odd)[:20]}. "
                "Rewrite them with one schema, or read them with RepartitionOperator, which fills in nulls."
            )


def instant_columns(footers: Sequence[Footer]) -> frozenset[str]:
    return frozenset().union(*{footer.instants for footer in footers})


def merge_schemas(format_name: str, files: Sequence[Piece], footers: Sequence[Footer]) -> pa.Schema:
    """Every column of every file, in a type that holds all of its values."""
    if all(footer.schema is footers[0].schema for footer in footers):
        return footers[0].schema.remove_metadata()
    alike: dict[int, tuple[pa.Schema, list[Piece]]] = {}  # most files share a schema, which may be wide
    for piece, footer in zip(files, footers, strict=True):
        alike.setdefault(id(footer.schema), (footer.schema, []))[1].append(piece)
    columns: dict[str, _Column] = {}
    first_names: dict[str, str] = {}
    for schema, some in alike.values():
        own = set(schema.names)
        for field in schema:
            name = first_names.setdefault(field.name.lower(), field.name)
            columns.setdefault(field.name if name in own else name, []).append((field, some))
    merge = partial(_merge_column, format_name, instant_columns(footers))
    return pa.schema(map(merge, columns, columns.values()))


def read_tables(
    format_name: str, piece: Piece, schema: pa.Schema, stored: Mapping[str, ColumnMapping] | None = None
) -> Iterator[pa.Table]:
    """The columns of `schema`, some rows at a time, less the deleted rows.

    `stored` is given for a file of a Delta or Iceberg table, whose partition fills the columns that it lacks.
    """
    read = _read_parquet if format_name == "parquet" else _read_orc
    constants, stored = {} if stored is None else piece.partition, stored or {}
    with _explain_errors(piece, format_name), piece.open() as stream:
        # If the file has none of the columns, its first still shows the rows.
        parts = read(stream, piece, lambda own: physical_names(own, schema.names, stored) or own.names[:1])
        for first, rows in parts:
            aligned = align_to_schema(rows, schema, stored, constants, str(piece.file))
            yield drop_deleted(aligned, piece.deleted, first)


def _parquet_footer(piece: Piece, file: pq.ParquetFile) -> Footer:
    check_schema(schema := file.schema_arrow, str(piece.file))
    hives = [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]
    instants = (name for name in schema.names if any(f"{path}.".startswith(f"{name}.") for path in hives))
    has_durations = "duration[" in str(schema.types)  # to any other reader, they are plain integers
    return Footer(schema, frozenset(instants), all(map(_is_common_type, file.schema)) and not has_durations)


def _is_common_type(leaf: Any) -> bool:
    kind = leaf.logical_type
    is_odd_decimal = kind.type == "DECIMAL" and leaf.physical_type == "BYTE_ARRAY"
    return kind.type in _COMMON_TYPES and not is_odd_decimal and "nanos" not in str(kind)


def _has_common_pages(metadata: pq.FileMetaData) -> bool:
    group = metadata.row_group(0) if metadata.num_row_groups else None
    chunks = map(group.column, range(group.num_columns)) if group else ()
    return all(
        one.compression in _COMMON_CODECS and _COMMON_ENCODINGS.issuperset(one.encodings) for one in chunks
    )


def _merge_column(format_name: str, instants: frozenset[str], name: str, column: _Column) -> pa.Field:
    def has_values(field: pa.Field, piece: Piece) -> bool:
        return any(t[0].null_count < len(t) for t in read_tables(format_name, piece, pa.schema([field])))

    kinds = [field.type for field, _ in column]
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.field(name, _widen(kinds, name in instants))
    # pandas writes a column of text that is empty on some day as floats, so only files with values count.
    kind, source = None, column[0][1][0]
    for field, files in column:
        if piece := next(filter(partial(has_values, field), files), None):
            try:
                wider = _widen([field.type, kind or field.type], name in instants)
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                raise DataError(
                    f"{piece.file} and {source.file} differ: the column {name!r} is {field.type} in one and "
                    f"{kind} in the other. Rewrite one of them, or give the type in RepartitionOperator's "
                    "source_schema."
                ) from None
            kind, source = wider, source if wider == kind else piece
    return pa.field(name, kind or kinds[0])


def _widen(kinds: list[pa.DataType], is_instant: bool) -> pa.DataType:
    """A type that holds the values of all."""
    if all(kind == kinds[0] for kind in kinds):
        return kinds[0]
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    if is_instant and any(getattr(kind, "tz", None) for kind in kinds):
        kinds = [pa.timestamp(INT96_UNIT, "UTC") if k == pa.timestamp(INT96_UNIT) else k for k in kinds]
    return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive")[0].type


def _read_parquet(stream: Any, piece: Piece, columns: _ChooseColumns) -> Iterator[tuple[int, pa.Table]]:
    """Each with the number of its first row in the file."""
    footer = pq.read_metadata(stream)
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    file = pq.ParquetFile(
        stream,
        metadata=footer,
        pre_buffer=all(group.total_byte_size < _LARGEST_BUFFERED_GROUP for group in groups),
        buffer_size=1 << 20,
        coerce_int96_timestamp_unit=INT96_UNIT,
        page_checksum_verification=True,
    )
    names, share = columns(file.schema_arrow), piece.share(len(groups))
    first = sum(group.num_rows for group in groups[: share.start])
    for index in share:
        rows = max(1, _BATCH_BYTES * groups[index].num_rows // max(groups[index].total_byte_size, 1))
        for batch in file.iter_batches(min(rows, 65_536), [index], names, use_threads=False):
            yield first, pa.Table.from_batches([batch])
            first += len(batch)


def _open_orc(stream: Any) -> Any:
    from pyarrow import orc  # slow to import, and the loader never needs it

    return orc.ORCFile(stream)


def _read_orc(stream: Any, piece: Piece, columns: _ChooseColumns) -> Iterator[tuple[int, pa.Table]]:
    """No table deletes rows of ORC, so they are not numbered."""
    file = _open_orc(stream)
    for index in piece.share(file.nstripes):
        stripe = pa.Table.from_batches([file.read_stripe(index, columns(file.schema))])
        rows = max(1, _BATCH_BYTES * stripe.num_rows // max(stripe.nbytes, 1))
        yield from ((0, stripe.slice(start, rows)) for start in range(0, stripe.num_rows, rows))


@contextmanager
def _explain_errors(piece: Piece, format_name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(
            f"{piece.file} is missing. If a table has been vacuumed, read a later version."
        ) from None
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OSError) as error:
        # Arrow reports bad pages as an OSError with no errno.
        if isinstance(error, AirflowTorchError) or getattr(error, "errno", None):
            raise
        raise DataError(
            f"{piece.file} is not a whole {'ORC' if format_name == 'orc' else 'Parquet'} file ({error}) "
            "Restore or remove it. RepartitionOperator reads other formats."
        ) from error
