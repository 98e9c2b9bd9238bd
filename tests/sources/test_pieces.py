"""However a file is cut for Spark's tasks, each row is read once and in order."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.schema_alignment import deletion_bitmap
from airflow_torch.sources import columnar
from airflow_torch.sources.pieces import Piece, group_into_tasks
from airflow_torch.storage.location import Location


def pieces(path, count):
    return Piece(Location.parse(path), path.stat().st_size, {}).cut(count)


def test_row_groups(tmp_path):
    table = pa.table({"id": range(50)})
    pq.write_table(table, tmp_path / "a", row_group_size=10)
    for count in (1, 2, 7):
        parts = (
            p
            for piece in pieces(tmp_path / "a", count)
            for p in columnar.read_tables("parquet", piece, table.schema)
        )
        assert [number for part in parts for number in part["id"].to_pylist()] == list(range(50))


def test_large_files_are_cut_and_small_ones_share_a_task():
    files = [Piece(Location(f"/{n}"), size, {}) for n, size in enumerate([10, 10, 4 << 30])]
    tasks = group_into_tasks(files, lambda _: True)
    assert [piece.file.name for piece in tasks[0]] == ["0", "1"]
    assert [(piece.index, piece.count) for (piece,) in tasks[1:]] == [(index, 32) for index in range(32)]


def test_a_tables_deleted_rows_are_left_out_of_any_piece(tmp_path):
    table, gone = pa.table({"id": range(50)}), [3, 10, 29, 49]
    pq.write_table(table, tmp_path / "a", row_group_size=10)
    for count in (1, 2, 7):
        cut = (
            replace(piece, deleted=deletion_bitmap(np.array(gone))) for piece in pieces(tmp_path / "a", count)
        )
        rows = pa.concat_tables(
            part for piece in cut for part in columnar.read_tables("parquet", piece, table.schema, {})
        )
        assert rows["id"].to_pylist() == [number for number in range(50) if number not in gone]
