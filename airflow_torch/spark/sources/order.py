"""Tells which file a row of Spark's own readers is from, and puts rows back in the order of their files."""

import posixpath
import re
from collections.abc import Mapping
from itertools import accumulate
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from airflow_torch.spark.sources.task_frames import NUMBER
from airflow_torch.storage.location import ListedFile, Location

_PIECE_BYTES = 32 << 20
_STORE = "^[A-Za-z0-9]+:(//[^/]*)?"  # Spark and fsspec spell the scheme and the host differently
_PATH, _START, _ROW, _OFFSET = (f"__airflow_torch_{name}" for name in ("path", "start", "row", "offset"))
_PIECE, _KEY, _FILE = "__airflow_torch_piece", "__airflow_torch_key", "__airflow_torch_file_path"


def with_file(frame: DataFrame) -> DataFrame:
    """`frame` must come straight from a reader of files."""
    return frame.withColumn(_FILE, frame.metadataColumn("_metadata")["file_path"])


def number_files(frame: DataFrame, numbers: Mapping[Location, int]) -> DataFrame:
    """Puts NUMBER in the place of what `with_file` added. It goes by Spark's own spelling of each path."""
    by_path = {posixpath.normpath(re.sub(_STORE, "", file.uri)): number for file, number in numbers.items()}
    known = {
        spelling: by_path.get(posixpath.normpath(unquote(re.sub(_STORE, "", uri))))
        for uri in frame.inputFiles()
        for spelling in (uri, uri.replace(":///", ":/", 1))
    }
    columns = pa.schema({_FILE: pa.string(), NUMBER: pa.int64()})
    table = frame.sparkSession.createDataFrame(pa.table([list(known), list(known.values())], schema=columns))
    numbered = frame.join(F.broadcast(table), _FILE, "left")
    return numbered.withColumn(NUMBER, F.coalesce(NUMBER, _unknown_file(_FILE))).drop(_FILE)


def _unknown_file(path: str) -> Column:
    return F.raise_error(F.concat(F.lit("This file is not in the source's listing: "), F.col(path)))


def with_position(frame: DataFrame) -> DataFrame:
    """`frame` must come straight from a reader of files."""
    file = frame.metadataColumn("_metadata")
    path = F.url_decode(F.replace(file["file_path"], F.lit("+"), F.lit("%2B")))
    return frame.withColumns(
        {
            _PATH: F.regexp_replace(path, _STORE, ""),
            _START: file["file_block_start"],
            _ROW: F.monotonically_increasing_id(),
        }
    )


def in_listed_order(frame: DataFrame, files: list[ListedFile]) -> DataFrame:
    """Spark reads the largest files first. Unlike a sort, this takes no sample, so every run is alike."""
    *starts, total = accumulate((entry.size for entry in files), initial=0)
    offsets = {re.sub(_STORE, "", entry.location.uri): at for entry, at in zip(files, starts, strict=True)}
    table = frame.sparkSession.createDataFrame(
        pa.table({_PATH: list(offsets), _OFFSET: list(offsets.values())})
    )
    with_offsets = frame.join(F.broadcast(table), _PATH, "left").withColumn(
        _OFFSET, F.coalesce(F.col(_OFFSET), _unknown_file(_PATH)) + F.col(_START)
    )
    # Spark places a row by a hash, so each partition gets a key that hashes to it. Among 64 keys for each,
    # one is all but sure to.
    count = total // _PIECE_BYTES + 1
    candidates = frame.sparkSession.range(64 * count)
    keys = candidates.groupBy(F.pmod(F.hash("id"), F.lit(count)).alias(_PIECE)).agg(F.min("id").alias(_KEY))
    return (
        with_offsets.withColumn(_PIECE, F.floor(F.col(_OFFSET) / _PIECE_BYTES).cast("int"))
        .join(F.broadcast(keys), _PIECE, "left")
        .repartition(count, _KEY)
        .sortWithinPartitions(_OFFSET, _PATH, _ROW)
        .drop(_PATH, _START, _ROW, _OFFSET, _PIECE, _KEY)
    )
