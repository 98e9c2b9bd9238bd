"""The second pass: typed columns from any piece of the surveyed files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from airflow_torch.sources.delimited.blocks import BlockReader, CutInQuotesError
from airflow_torch.sources.delimited.cells import present
from airflow_torch.sources.delimited.columns import Column
from airflow_torch.sources.delimited.dialect import Dialect
from airflow_torch.sources.delimited.options import CsvOptions
from airflow_torch.sources.delimited.scan import ScannedPiece
from airflow_torch.sources.delimited.value_formats import Spelling
from airflow_torch.sources.pieces import Piece, into_tasks

_Chosen = tuple[int | None, Spelling | None]  # a column's place in a file, and its spelling there


class _Layout(NamedTuple):
    dialect: Dialect
    columns: tuple[_Chosen, ...]
    bad_rows: int
    cuts: int


class TableReader:
    """It travels to the executors, so files that are written alike share one layout."""

    def __init__(self, files: Sequence[ScannedPiece], columns: Sequence[Column], options: CsvOptions) -> None:
        self.schema = pa.schema([(column.name, column.type) for column in columns])
        self._options = options
        self._layouts: dict[str, _Layout] = {}
        shared: dict[_Layout, _Layout] = {}
        for index, file in enumerate(files):
            chosen = tuple((column.parts[index].place, column.spellings[index]) for column in columns)
            layout = _Layout(file.dialect, chosen, len(file.bad_rows), file.cuts)
            self._layouts[file.piece.file.uri] = shared.setdefault(layout, layout)

    def tasks(self, files: Sequence[Piece]) -> list[list[Piece]]:
        counts = ((file, layout.cuts) for file in files if (layout := self._layouts.get(file.file.uri)))
        pieces = [replace(file, index=at, count=count) for file, count in counts for at in range(count)]
        return into_tasks(pieces)

    def read(self, piece: Piece) -> Iterator[list[pa.Array]]:
        layout, bad_rows = self._layouts[piece.file.uri], 0
        try:
            with piece.open() as stream:
                for block in BlockReader(piece, stream, layout.dialect, self._options):
                    if (bad_rows := bad_rows + len(block.bad_rows)) > layout.bad_rows:
                        raise piece.changed()
                    if block.columns:
                        typed = partial(self._typed, piece, block.columns)
                        yield list(map(typed, layout.columns, self.schema.types))
        except CutInQuotesError:
            raise piece.changed() from None

    def _typed(self, piece: Piece, texts: list[pa.Array], chosen: _Chosen, kind: pa.DataType) -> pa.Array:
        (place, spelling), is_checked = chosen, not self._options.is_permissive
        if place is None:
            return pa.nulls(len(texts[0]), kind)
        if kind in (pa.string(), pa.binary()):
            return present(texts[place], self._options, is_text=True).cast(kind)
        values = present(texts[place], self._options)
        typed = spelling.read(values, is_checked=is_checked) if spelling else pa.nulls(len(values), kind)
        if typed.null_count > values.null_count and is_checked:
            raise piece.changed()
        return typed
