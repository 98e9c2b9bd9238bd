"""Writes one shard, block by block, and describes it for the manifest."""

import uuid
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.limits import check_rows, check_schema
from airflow_torch.datasets.manifest import Block, Kind, Shard
from airflow_torch.storage.disk_full import explain_disk_full
from airflow_torch.storage.hashing import checksum, file_checksum
from airflow_torch.storage.location import Location

# Bytes in memory. Parquet needs longer runs of a column to encode it well.
BLOCK_BYTES: dict[Kind, int] = {"arrow": 1 << 20, "parquet": 4 << 20}

# As a compression: zstd for a shard whose first block shrinks by a quarter, else none.
IF_WORTH_IT = "auto"
_LEAST_SAVING = 0.25
_SAMPLE_ROWS = 4096

_Extent = tuple[int, int, int]  # rows, offset, size


def write_shard(
    folder: Location,
    split: str,
    number: int,
    batches: Iterable[pa.RecordBatch],
    *,
    kind: Kind,
    compression: str | None = None,
    block_bytes: int | None = None,
) -> Shard | None:
    """Write batches of one schema as a shard, or nothing if they hold no row.

    Each call picks a new file name, so a repeated Spark task never touches its twin's file.
    """
    blocks = _cut_blocks(batches, block_bytes, kind)
    first = next(blocks, None)
    if first is None:
        return None
    check_schema(first.schema, "The output")
    if compression == IF_WORTH_IT:
        compression = "zstd" if _shrinks(first) else None
    path = f"{split}/part-{number:05d}-{uuid.uuid4().hex[:8]}.{kind}"
    write = _write_arrow if kind == "arrow" else _write_parquet
    with explain_disk_full(folder), (folder / path).atomic_write() as draft:
        extents = write(draft, chain([first], blocks), compression)
        return _describe(draft, path, extents)


def default_block_bytes(kind: Kind, columns: int) -> int:
    """A reader pays for each column of each block, so those of a wide table are larger."""
    return max(BLOCK_BYTES[kind], columns << 13 if kind == "parquet" else 0)


def _shrinks(block: pa.Table) -> bool:
    plain = pa.concat_batches(block.to_batches()).serialize()
    return pa.Codec("zstd", 1).compress(plain).size <= (1 - _LEAST_SAVING) * plain.size


def _cut_blocks(batches: Iterable[pa.RecordBatch], block_bytes: int | None, kind: Kind) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    room = 0.0
    for batch in batches:
        block_bytes = block_bytes or default_block_bytes(kind, batch.num_columns)
        room = room if held else float(block_bytes)
        size = batch.nbytes
        check_rows(batch, size)
        row_bytes = max(size / max(batch.num_rows, 1), 0.125)
        start = 0
        while start < batch.num_rows:
            piece = batch.slice(start, max(int(room / row_bytes), 1))
            held.append(piece)
            start += piece.num_rows
            room -= piece.num_rows * row_bytes
            if room < row_bytes:
                yield pa.Table.from_batches(held)
                held, room = [], float(block_bytes)
    if held:
        yield pa.Table.from_batches(held)


def _write_arrow(path: Path, blocks: Iterator[pa.Table], compression: str | None) -> list[_Extent]:
    extents, first = [], next(blocks)
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, first.schema, options=options) as writer:
        for block in chain([first], blocks):
            start = sink.tell()
            writer.write_batch(pa.concat_batches(block.to_batches()))
            extents.append((block.num_rows, start, sink.tell() - start))
    # The file's magic and schema went out with the first batch.
    with pa.memory_map(str(path)) as source:
        source.seek(8)
        pa.ipc.read_message(source)
        rows, _, end = extents[0]
        extents[0] = (rows, source.tell(), end - source.tell())
    return extents


def parquet_writer(sink: Any, sample: pa.Table, compression: str | None) -> pq.ParquetWriter:
    """A dictionary of values that seldom repeat takes five times as long to write, and more room."""
    head = sample.slice(0, _SAMPLE_ROWS)
    varied = {
        field.name
        for field, column in zip(head.schema, head.columns, strict=True)
        if (pa.types.is_primitive(field.type) or pa.types.is_string(field.type))
        and not pa.types.is_null(field.type)
        and 2 * len(column.unique()) > len(column)
    }
    # Nested columns go by their leaves' paths, which only Parquet knows.
    pq.write_table(sample.slice(0, 0), empty := pa.BufferOutputStream())
    leaves = [leaf.path for leaf in pq.read_metadata(pa.BufferReader(empty.getvalue())).schema]
    repeating = [path for path in leaves if path not in varied]
    return pq.ParquetWriter(sink, sample.schema, compression=compression or "none", use_dictionary=repeating)


def _write_parquet(path: Path, blocks: Iterator[pa.Table], compression: str | None) -> list[_Extent]:
    first = next(blocks)
    with parquet_writer(path, first, compression) as writer:
        for block in chain([first], blocks):
            writer.write_table(block, row_group_size=block.num_rows)
    return row_group_extents(pq.read_metadata(path))


def row_group_extents(metadata: pq.FileMetaData) -> list[_Extent]:
    extents = []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = [group.column(index) for index in range(group.num_columns)]
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        end = max(start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True))
        extents.append((group.num_rows, min(starts), end - min(starts)))
    return extents


def _describe(file: Path, path: str, extents: list[_Extent]) -> Shard:
    blocks = []
    with file.open("rb") as stream:
        for rows, offset, size in extents:
            stream.seek(offset)
            blocks.append(Block(rows, offset, size, checksum(stream.read(size))))
        footer = checksum(stream.read())
    return Shard(path, file.stat().st_size, file_checksum(file), tuple(blocks), footer)
