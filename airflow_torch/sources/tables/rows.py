"""Reads a table's file: less its deleted rows, and under the columns' present names."""

from collections.abc import Iterator, Mapping
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.schema_alignment import Stored, aligned, live_rows, stored_names
from airflow_torch.sources.columnar import stored_tables
from airflow_torch.sources.pieces import Piece


def live_tables(piece: Piece, schema: pa.Schema, stored: Mapping[str, Stored]) -> Iterator[pa.Table]:
    """The columns of `schema`, some rows at a time."""
    first = None
    for rows in stored_tables("parquet", piece, partial(stored_names, names=schema.names, stored=stored)):
        first = _first_row(piece) if first is None else first
        yield live_rows(aligned(rows, schema, stored, piece.partition, str(piece.file)), piece.deleted, first)
        first += len(rows)


def _first_row(piece: Piece) -> int:
    """Its number in the file, where that matters."""
    if not (piece.deleted and piece.index):
        return 0
    with piece.open() as stream:
        footer = pq.read_metadata(stream)
    return sum(footer.row_group(at).num_rows for at in range(piece.share(footer.num_row_groups).start))
