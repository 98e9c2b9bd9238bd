"""Puts rows back in the order of their files. Spark itself reads the largest files first."""

import re
from itertools import accumulate

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from airflow_torch.storage.location import ListedFile

_PIECE_BYTES = 32 << 20
_STORE = "^[A-Za-z0-9]+:(//[^/]*)?"  # Spark and fsspec spell the scheme and the host differently
_PATH, _START, _ROW, _OFFSET = (f"__airflow_torch_{name}" for name in ("path", "start", "row", "offset"))
_PIECE, _KEY = "__airflow_torch_piece", "__airflow_torch_key"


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
    """Cuts by byte offset, which unlike a sort needs no sampling pass and is the same on every run."""
    *starts, total = accumulate((entry.size for entry in files), initial=0)
    offsets = {re.sub(_STORE, "", entry.location.uri): at for entry, at in zip(files, starts, strict=True)}
    table = frame.sparkSession.createDataFrame(
        pa.table({_PATH: list(offsets), _OFFSET: list(offsets.values())})
    )
    unknown = F.raise_error(F.concat(F.lit("This file is not in the source's listing: "), F.col(_PATH)))
    with_offsets = frame.join(F.broadcast(table), _PATH, "left").withColumn(
        _OFFSET, F.coalesce(F.col(_OFFSET), unknown) + F.col(_START)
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
