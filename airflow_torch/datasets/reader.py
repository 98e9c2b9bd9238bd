"""Reads one shard a block at a time, and checks each block against the manifest."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.manifest import FORMAT_VERSION, SUSPECT_NAME, Kind, Shard
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.checksums import checksum
from airflow_torch.storage.location import Location


class ShardReader:
    """Holds no open file, so it pickles, and threads may share it."""

    def __init__(self, folder: Location, shard: Shard, kind: Kind, schema: pa.Schema) -> None:
        self.location = folder / shard.path
        self.shard = shard
        self._folder = folder
        self._kind = kind
        self._schema = schema
        self._footer: pq.FileMetaData | None = None

    def read(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        """The rows of one block."""
        names = self._schema.names if columns is None else list(columns)
        with self._naming_damage():
            if self._kind == "arrow":
                batch = pa.ipc.read_record_batch(pa.py_buffer(self._block_bytes(index)), self._schema)
                return pa.Table.from_batches([batch.select(names)])
            if self.shard.checksum is None:
                with self._open_plain() as file:
                    return self._conform(file.read_row_group(index, self._stored(names)), names)
            window = _Window(self._block_bytes(index), self.shard.blocks[index].offset, self.shard.size)
            file = pq.ParquetFile(window, metadata=self._checked_footer(), pre_buffer=False)
            return self._conform(file.read_row_group(index, names, use_threads=False), names)

    def stream(self, index: int, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The rows of one block, in pieces of bounded size: a foreign row group can be of any size."""
        if self.shard.checksum is not None:
            yield self.read(index, columns)
            return
        names = self._schema.names if columns is None else list(columns)
        with self._naming_damage(), self._open_plain() as file:
            group = file.metadata.row_group(index)
            rows = max(1, min(65_536, (4 << 20) * group.num_rows // max(group.total_byte_size, 1)))
            for batch in file.iter_batches(rows, [index], self._stored(names), use_threads=False):
                yield self._conform(pa.Table.from_batches([batch]), names)

    def _block_bytes(self, index: int) -> bytes:
        block = self.shard.blocks[index]
        return self._checked_range(block.offset, block.offset + block.size, block.checksum, f"block {index}")

    def _checked_footer(self) -> pq.FileMetaData:
        if self._footer is None:
            last = self.shard.blocks[-1]
            tail = self._checked_range(
                last.offset + last.size, self.shard.size, self.shard.footer_checksum, "its footer"
            )
            self._footer = pq.read_metadata(pa.BufferReader(b"PAR1" + tail))
        return self._footer

    def _checked_range(self, start: int, end: int, expected: str | None, part: str) -> bytes:
        content = self.location.read_bytes(start, end)
        if checksum(content) != expected:
            raise self._damaged(f"is damaged: {part} does not match its checksum")
        return content

    @contextmanager
    def _open_plain(self) -> Iterator[pq.ParquetFile]:
        if self.location.size() != self.shard.size:
            raise self._damaged("has changed since the dataset was opened")
        with self.location.open() as stream:
            file = pq.ParquetFile(
                stream,
                metadata=self._footer,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            self._footer = file.metadata
            yield file

    def _stored(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self.shard.partition]

    def _conform(self, table: pa.Table, names: list[str]) -> pa.Table:
        """Add the partition columns, and give every file the dataset's types and column order."""
        fields = [self._schema.field(name) for name in names]
        columns = [
            pa.repeat(pa.scalar(self.shard.partition[field.name], field.type), table.num_rows)
            if field.name in self.shard.partition
            else table.column(field.name)
            for field in fields
        ]
        return pa.Table.from_arrays(columns, schema=pa.schema(fields))

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise self._damaged("is missing") from error
        except (pa.ArrowInvalid, OSError) as error:
            # Arrow reports bad pages as an OSError with no errno.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise self._damaged(f"cannot be read ({error})") from error

    def _damaged(self, what: str) -> DamagedDataError:
        if self.shard.checksum is not None:
            with suppress(Exception):  # a reader may have no right to write
                if self.location.exists():
                    (self._folder / SUSPECT_NAME).write_json({"version": FORMAT_VERSION}, durable=False)
        return DamagedDataError(
            f"Shard {self.location} {what}. Restore it, or run the task that wrote it again."
        )


class _Window(io.RawIOBase):
    """One range of a file, standing in for the whole, so that Parquet decodes the bytes that we checked."""

    def __init__(self, content: bytes, offset: int, file_size: int) -> None:
        self._content = memoryview(content)
        self._offset = offset
        self._file_size = file_size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = position + (0, self._position, self._file_size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> memoryview:
        start = self._position - self._offset
        self._position += size
        return self._content[start : start + size]
