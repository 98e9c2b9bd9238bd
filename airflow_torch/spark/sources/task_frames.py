"""Makes frames of the rows that Python reads in Spark's tasks, with their partition columns."""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.file_reader import ReadPiece, ReadReport
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.partitions import partition_types
from airflow_torch.sources.pieces import Piece, group_into_tasks
from airflow_torch.spark.errors import forward_errors_to_driver
from airflow_torch.spark.internals import from_arrow_type
from airflow_torch.spark.parallel_map import map_on_spark
from airflow_torch.spark.sources.pruning import PartitionTexts, prunable_frame
from airflow_torch.storage.location import Location

FrameBuilder = Callable[["ReadContext", list[Listing]], DataFrame]  # gives the rows in the listings' order

METADATA = "_metadata"
NUMBER = "__airflow_torch_number"
# Up to here, starting a Spark job takes longer than a first pass does.
SMALL_BYTES = 1 << 20
_FEW_FILES = 200

_METADATA_TYPE = from_arrow_type(
    pa.struct({"file_path": "string", "file_name": "string", "file_size": "int64"})
)
_SAFE_IN_PATHS = "/:=@+,&$;!*'()"  # as in Hadoop's paths


@dataclass(frozen=True)
class ReadContext:
    """One reading of a source. Its methods run Python on the source's files, in Spark's tasks."""

    session: SparkSession
    source: Source
    report: ReadReport
    ordered: bool  # whether the rows must come in the order of the listing
    # The files to read, each with what its rows get as NUMBER. The columns are still those of all files.
    numbers: Mapping[Location, int] | None = None
    loaded: dict[object, DataFrame] = field(default_factory=dict)  # what Spark's own readers have looked at

    @cached_property
    def schema(self) -> T.StructType | None:
        """The user's source_schema."""
        schema = None if (text := self.source.schema) is None else T.DataType.fromDDL(text)
        if schema is None or isinstance(schema, T.StructType):
            return schema
        raise ConfigurationError(f"source_schema must be like 'id BIGINT, name STRING', not {text!r}.")

    def partitions(self, files: Sequence[Piece]) -> dict[str, T.DataType]:
        """The columns that these files' paths give, in types that suit every split, and then _metadata."""
        given = {field.name.lower(): field.dataType for field in self.schema or ()}
        plain = (one for one in self.source.all_listings if not one.snapshot)
        types = partition_types(piece.partition for one in plain for piece in one.pieces)
        names = dict.fromkeys(name for piece in files for name in piece.partition)
        columns = {name: given.get(name.lower()) or from_arrow_type(types[name]) for name in names}
        return columns | {METADATA: _METADATA_TYPE} if self.source.has_metadata else columns

    def map_tasks(self, function: Callable[[list[Piece]], Any], tasks: list[list[Piece]]) -> list[Any]:
        sizes = [piece.size for task in tasks for piece in task]
        if len(sizes) <= _FEW_FILES and sum(sizes) <= SMALL_BYTES:
            return list(map(function, tasks))
        return map_on_spark(self.session, function, tasks, code=None)

    def frame(
        self,
        tasks: list[list[Piece]],
        read: ReadPiece,
        schema: T.StructType,
        partitions: dict[str, T.DataType],
        *,
        prunes: bool = False,
    ) -> DataFrame:
        """`read` gives the columns of `schema`, and those of `partitions` follow.

        With `prunes`, a later filter on `partitions` spares the reading of files. Credentials travel inside a
        function, of which a plan shows only the name.
        """
        if self.numbers is not None:
            tasks, partitions = _choose_pieces(tasks, self.numbers), partitions | {NUMBER: T.LongType()}
        # Spark takes a dot in a name for a struct's field.
        plain = T.StructType([T.StructField(f"c{at}", field.dataType) for at, field in enumerate(schema)])
        extra = [f"__airflow_torch_partition_{at}" for at in range(len(partitions))]
        may_prune = prunes and self.source.is_filtered and partitions.keys() - {METADATA, NUMBER}
        build = prunable_frame if may_prune and hasattr(F, "arrow_udf") else _mapped_frame  # Spark 4.1 has it
        frame = build(
            self.session, tasks or [[]], read, plain, extra, partial(_partition_texts, list(partitions))
        )
        values = {
            name: _cast_text(one, kind) for one, (name, kind) in zip(extra, partitions.items(), strict=True)
        }
        frame = frame.toDF(*schema.names, *extra)
        return frame.withColumns(values).drop(*extra) if values else frame


def _choose_pieces(tasks: list[list[Piece]], numbers: Mapping[Location, int]) -> list[list[Piece]]:
    pieces = (piece for task in tasks for piece in task if piece.file in numbers)
    return group_into_tasks(
        [replace(piece, partition=piece.partition | {NUMBER: numbers[piece.file]}) for piece in pieces]
    )


def _partition_texts(names: list[str], piece: Piece) -> list[str | None]:
    values = piece.partition
    if METADATA in names:
        path = quote(piece.spark_path, _SAFE_IN_PATHS)
        described = {"file_path": path, "file_name": path.rpartition("/")[2], "file_size": piece.size}
        values = values | {METADATA: json.dumps(described)}
    return [None if values.get(name) is None else str(values[name]) for name in names]


def _cast_text(column: str, kind: T.DataType) -> Column:
    return F.from_json(column, kind) if isinstance(kind, T.StructType) else F.col(column).cast(kind)


def _mapped_frame(
    session: SparkSession,
    tasks: list[list[Piece]],
    read: ReadPiece,
    schema: T.StructType,
    extra: list[str],
    texts: PartitionTexts,
) -> DataFrame:
    whole = T.StructType([*schema, *(T.StructField(name, T.StringType()) for name in extra)])
    pickled_tasks, names = [pickle.dumps(pieces) for pieces in tasks], whole.names

    def fetch(numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with forward_errors_to_driver():
            for number in (number for batch in numbers for number in batch.column(0).to_pylist()):
                for piece in pickle.loads(pickled_tasks[number]):
                    values = [pa.scalar(text, pa.string()) for text in texts(piece)]
                    for columns in read(piece):
                        columns += [pa.repeat(value, len(columns[0])) for value in values]
                        yield pa.record_batch(columns, names)

    return session.range(0, len(tasks), numPartitions=len(tasks)).mapInArrow(fetch, whole)
