"""Opens a format's own reader, for Spark's tasks and for the task's own cores alike."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from airflow_torch.sources.file_reader import FileReader, ReadReport, ReadRequest
from airflow_torch.sources.formats import FORMATS
from airflow_torch.sources.listing import Listing, Source, unique_files
from airflow_torch.sources.pieces import Piece, group_into_tasks

MapTasks = Callable[[Callable[[list[Piece]], Any], list[list[Piece]]], Iterable[Any]]  # runs a first pass


def open_own_reader(
    source: Source,
    listings: Sequence[Listing],
    report: ReadReport,
    map_tasks: MapTasks,
    schema: pa.Schema | None = None,
    time_zone: str = "UTC",
) -> FileReader:
    """The listings have one format, which has an `open_reader`."""
    for images in (one.images for one in listings if one.images):
        images.record(report)
    open_reader, files = FORMATS[listings[0].format].open_reader, unique_files(listings)
    assert open_reader is not None
    return open_reader(
        ReadRequest(files, source.options, report, schema, source.max_bad_rows, time_zone, map_tasks)
    )


def reading_tasks(reader: FileReader, listings: Iterable[Listing]) -> list[list[Piece]]:
    files = unique_files(listings)
    return group_into_tasks(
        [piece for one in files for piece in one.cut(reader.piece_counts.get(one.file, 0))]
    )
