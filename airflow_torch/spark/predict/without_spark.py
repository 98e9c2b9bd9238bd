"""Scores plain files on this machine's cores, with no JVM. The columns are those that Spark would give.

Whatever only Spark can read is left to it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_torch.prepare.pool import LocalPool
from airflow_torch.sources import columnar
from airflow_torch.sources.file_reader import ReadPiece, ReadReport
from airflow_torch.sources.formats import COLUMNAR, FORMATS
from airflow_torch.sources.listing import Source, unique_files
from airflow_torch.sources.partitions import partition_types
from airflow_torch.sources.pieces import Piece, group_into_tasks
from airflow_torch.spark.internals import from_arrow_schema, to_arrow_type
from airflow_torch.spark.predict.config import PredictConfig
from airflow_torch.spark.predict.shards import (
    GpuAllocation,
    ScoredPartition,
    ShardScorer,
    collect_shards,
    unload_model,
)
from airflow_torch.spark.sources import json_files
from airflow_torch.spark.sources.columnar_files import read_columns, spark_schema
from airflow_torch.spark.sources.own_readers import open_own_reader, reading_tasks
from airflow_torch.spark.sources.spark_readers import why_spark_reader
from airflow_torch.spark.sources.written import WrittenShards, record_reading
from airflow_torch.storage.location import Location

_ROWS_BETWEEN_CHECKS = 1024


class _Pieces(NamedTuple):
    """The work of one task of the pool."""

    number: int
    pieces: list[Piece]
    size: int


@dataclass(frozen=True)
class PlainFiles:
    schema: pa.Schema  # of the files' own columns
    reader: Callable[[list[str]], ReadPiece]  # of some of them
    tasks: list[list[Piece]]
    partitions: dict[str, pa.DataType]  # the columns that the folders' names give
    report: ReadReport


def may_do_without_spark(plan: PredictConfig) -> bool:
    """As far as the arguments tell. Several GPUs take a process each, which Spark provides."""
    source, listings = plan.source, plan.source.all_listings
    formats = {one.format for one in listings}
    if plan.has_expressions or plan.gpus_per_node > 1 or source.schema or not source.is_listed:
        return False
    if len(formats) > 1 or (name := formats.pop()) not in FORMATS or any(one.snapshot for one in listings):
        return False
    if (source.max_bad_rows and name != "csv") or why_spark_reader(name, listings, source):
        return False
    if name == "json":
        return not json_files.parser_options(source.options)
    return FORMATS[name].is_text or not source.options


def open_plain_files(source: Source, pool: LocalPool) -> PlainFiles | None:
    """None where a look at the files shows that it takes Spark."""
    listings, report = source.all_listings, ReadReport()
    name, files = listings[0].format, unique_files(listings)

    def first_pass(function: Callable[[list[Piece]], Any], tasks: list[list[Piece]]) -> list[Any]:
        return list(pool.map(_FirstPass(function), _numbered(tasks)))

    partitions = partition_types(piece.partition for piece in files)
    if name in COLUMNAR:
        footers = source.read_footers(name, files)
        own = columnar.merge_schemas(name, files, footers)
        schema = pa.schema(to_arrow_type(spark_schema(own, columnar.instant_columns(footers))))
        stored = set(map(str.lower, schema.names))
        partitions = {key: kind for key, kind in partitions.items() if key.lower() not in stored}
        tasks = group_into_tasks(files, lambda _: True)
        return PlainFiles(schema, partial(_columnar_reader, name, own, schema), tasks, partitions, report)
    read: ReadPiece
    if FORMATS[name].open_reader:
        own_reader = open_own_reader(source, listings, report, first_pass)
        schema, read, tasks = own_reader.schema, own_reader.read, reading_tasks(own_reader, listings)
        partitions = partitions if own_reader.has_partitions else {}
    else:
        reader, can_cut = json_files.open_json_reader(files, source.options, report)
        scan = json_files.scan_json(reader, tasks := group_into_tasks(files, can_cut), first_pass)
        if not scan.can_use_arrow() or not len(schema := scan.schema()):
            return None
        read = partial(json_files.read_columns, reader, scan, schema, schema.names)
    if set(map(str.lower, partitions)) & set(map(str.lower, schema.names)):
        return None
    return PlainFiles(schema, partial(_selecting_reader, read, schema), tasks, partitions, report)


def score_plain_files(
    plan: PredictConfig,
    files: PlainFiles,
    folder: Location,
    gpus: GpuAllocation | None,
    pool: LocalPool,
    counted: Callable[[Iterable[Any], int], Iterable[Any]],
) -> WrittenShards:
    """`counted` gets the tasks' results as they come, and their number."""
    schema = pa.schema([*files.schema, *files.partitions.items()])
    scorer = ShardScorer.of(plan, columns := from_arrow_schema(schema), folder, gpus)
    if plan.source.all_listings[0].format not in (*COLUMNAR, "csv"):  # nothing else tells them later
        files.report.details["source_columns"] = {one.name: one.dataType.simpleString() for one in columns}
    own = [name for name in scorer.columns if name not in files.partitions]
    partitions = {name: kind for name, kind in files.partitions.items() if name in scorer.columns}
    # With none of the files' columns, one must still tell the number of rows.
    task = _Scoring(scorer, files.reader(own or files.schema.names[:1]), len(own), partitions)
    work = _numbered(files.tasks)
    try:
        results = (task(one, pool.check_stop) for one in work) if gpus else pool.map(task, work)
        scored = list(filter(None, counted(results, len(work))))
    finally:
        unload_model()
    return collect_shards(plan, scored, partial(record_reading, plan.source, files.report, folder))


@dataclass(frozen=True)
class _FirstPass:
    function: Callable[[list[Piece]], Any]
    is_tokenizing = False

    def __call__(self, work: _Pieces, check_stop: Callable[[], None] = lambda: None) -> Any:
        check_stop()
        return self.function(work.pieces)


@dataclass(frozen=True)
class _Scoring:
    scorer: ShardScorer
    read: ReadPiece
    width: int  # how many of the columns that are read go to the scorer
    partitions: dict[str, pa.DataType]
    is_tokenizing = False

    def __call__(
        self, work: _Pieces, check_stop: Callable[[], None] = lambda: None
    ) -> ScoredPartition | None:
        leased = self.scorer.gpus and self.scorer.gpus.leased
        return self.scorer.write(work.number, self._batches(work, check_stop), leased[0] if leased else None)

    def _batches(self, work: _Pieces, check_stop: Callable[[], None]) -> Iterator[pa.RecordBatch]:
        for piece in work.pieces:
            texts = {name: pa.scalar(piece.partition.get(name), pa.string()) for name in self.partitions}
            values = [text.cast(self.partitions[name]) for name, text in texts.items()]
            for columns in self.read(piece):
                constants = [pa.repeat(value, len(columns[0])) for value in values]
                rows = pa.record_batch([*columns[: self.width], *constants], self.scorer.columns)
                for start in range(0, rows.num_rows, _ROWS_BETWEEN_CHECKS):
                    check_stop()
                    yield rows.slice(start, _ROWS_BETWEEN_CHECKS)


def _numbered(tasks: list[list[Piece]]) -> list[_Pieces]:
    return [_Pieces(at, task, sum(one.size // one.count for one in task)) for at, task in enumerate(tasks)]


def _columnar_reader(name: str, own: pa.Schema, for_spark: pa.Schema, names: list[str]) -> ReadPiece:
    own, for_spark = (pa.schema(map(schema.field, names)) for schema in (own, for_spark))
    return partial(read_columns, name, own, None, for_spark)


def _selecting_reader(read: ReadPiece, schema: pa.Schema, names: list[str]) -> ReadPiece:
    return partial(_read_some, read, list(map(schema.get_field_index, names)))


def _read_some(read: ReadPiece, places: list[int], piece: Piece) -> Iterator[list[pa.Array]]:
    return ([columns[place] for place in places] for columns in read(piece))
