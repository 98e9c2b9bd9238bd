"""Reads CoNLL files in Spark's tasks: a row for each sentence, with `tokens` and `tags`."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.conll.parser import Sentence, open_conll
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.sources.read_report import ReadReport
from airflow_torch.spark.sources.task_frames import Framer, files_of, partitions_of, task_frame

_SCHEMA = T.StructType([T.StructField(name, T.ArrayType(T.StringType())) for name in Sentence._fields])
_BATCH_SENTENCES = 1000


def conll_framer(
    session: SparkSession, listings: list[Listing], source: Source, report: ReadReport
) -> Framer:
    if source.schema is not None:
        raise ConfigurationError(
            "CoNLL gives the columns tokens and tags. Leave source_schema out, and change them in refine."
        )
    if unlisted := [listing.location for listing in listings if listing.files is None]:
        raise ConfigurationError(
            f"CoNLL is read in Python, which has no client for {unlisted[0]}. "
            "Install the store's fsspec package, or copy the files to another store."
        )
    files, read = files_of(listings), partial(_sentences, source.options)
    report.record_layouts(files, partial(_layout, source.options))  # which also refuses a wrong option
    partitions = partitions_of(files, source)
    return lambda part: task_frame(session, into_tasks(files_of(part)), read, _SCHEMA, partitions)


def _layout(options: Mapping[str, str], piece: Piece) -> str:
    with piece.open() as stream, open_conll(stream, piece.file, options) as parser:
        return f"CoNLL: {parser.columns or 'no tokens'}"


def _sentences(options: Mapping[str, str], piece: Piece) -> Iterator[list[pa.Array]]:
    with piece.open() as stream, open_conll(stream, piece.file, options) as parser:
        sentences = iter(parser)
        while batch := list(islice(sentences, _BATCH_SENTENCES)):
            yield [pa.array(column, pa.list_(pa.string())) for column in zip(*batch, strict=True)]
