"""Reads CoNLL files in Spark's tasks: a row for each sentence, with `tokens` and `tags`."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from airflow_torch.errors import ConfigurationError
from airflow_torch.sources.conll.parser import Sentence, open_conll
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.sources.pieces import Piece, into_tasks
from airflow_torch.spark.sources.task_frames import files_of, in_batches, partitions_of, task_frame

log = logging.getLogger(__name__)

_SCHEMA = T.StructType([T.StructField(name, T.ArrayType(T.StringType())) for name in Sentence._fields])
_DESCRIBED_FILES = 10


def conll_frame(
    session: SparkSession, listings: list[Listing], source: Source, *, ordered: bool
) -> DataFrame:
    """The rows are in the order of the listing, whether or not that is asked for."""
    if source.schema is not None:
        raise ConfigurationError(
            "CoNLL gives the columns tokens and tags. Leave source_schema out, and change them in refine."
        )
    for listing in listings:
        if listing.files is None:
            raise ConfigurationError(
                f"CoNLL is read in Python, which has no client for {listing.location}. "
                "Install the store's fsspec package, or copy the files to another store."
            )
    files = files_of(listings)
    for piece in files[:_DESCRIBED_FILES]:  # this also refuses a wrong option before any job runs
        with piece.open() as stream, open_conll(stream, piece.file, source.options) as parser:
            layout = source.layouts[str(piece.file)] = f"CoNLL: {parser.columns or 'no tokens'}"
        log.info("%s is %s.", piece.file, layout)
    tasks, read = into_tasks(files, lambda _: False), partial(_sentences, source.options)
    return task_frame(session, tasks, read, _SCHEMA, partitions=partitions_of(files, source))


def _sentences(options: Mapping[str, str], piece: Piece) -> Iterator[list[pa.Array]]:
    with piece.open() as stream, open_conll(stream, piece.file, options) as parser:
        for batch in in_batches(parser, lambda sentence: sum(map(len, sentence.tokens + sentence.tags))):
            yield [pa.array(column, pa.list_(pa.string())) for column in zip(*batch, strict=True)]
