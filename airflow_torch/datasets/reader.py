"""Reads one shard a block at a time, and checks each block against the manifest."""

import copy
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, BinaryIO, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.columns.fields import select, select_schema, top_columns
from airflow_torch.datasets.manifest import Kind, Shard, mark_suspect
from airflow_torch.datasets.schema_alignment import align_to_schema, drop_deleted, physical_names
from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.hashing import checksum, digest
from airflow_torch.storage.location import Location
from airflow_torch.storage.range_stream import RangeStream

# Plain Parquet is cached in pages, since a foreign row group can be of any size.
_PAGE_BYTES = 1 << 20
# As Spark reads them. In Arrow's nanoseconds, a date such as 9999-12-31 wraps around without a word.
INT96_UNIT = "us"


class Span(NamedTuple):
    """A range of a shard. Equal keys mean equal bytes."""

    key: str
    start: int
    end: int
    checksum: str | None = None
    name: str = ""


class Cache(Protocol):
    def get(self, key: str, fetch: Callable[[], bytes]) -> bytes: ...


class ShardReader:
    """Holds no open file, so it pickles, and threads may share it."""

    def __init__(self, folder: Location, shard: Shard, kind: Kind, schema: pa.Schema) -> None:
        self.location = shard.file(folder)
        self.shard = shard
        self.cache: Cache | None = None
        self._folder = folder
        self._kind = kind
        self._schema = schema
        self._footer: pq.FileMetaData | None = None
        self._file_schema = schema  # of a plain file, its own once it has been opened
        self._checked: tuple[tuple[int, ...], set[int]] = ((), set())  # a stamp, and its sound blocks

    def without_cache(self) -> "ShardReader":
        reader = copy.copy(self)
        reader.cache = None
        return reader

    def read(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        """The rows of one block. `columns` may name the fields of structs, here and below."""
        names = self._top_columns(columns)
        return _select(self._read(index, names), names, columns)

    def _read(self, index: int, names: list[str]) -> pa.Table:
        with self._report_damage():
            if self._kind == "arrow":
                batch = pa.ipc.read_record_batch(pa.py_buffer(self._block_bytes(index)), self._schema)
                return pa.Table.from_batches([batch.select(names)])
            if self.shard.checksum is None:
                with self._open_plain() as file:
                    rows = file.read_row_group(index, self._stored_names(names))
                return self._drop_deleted(self._conform(rows, names), index, 0)
            file = pq.ParquetFile(
                self._checked_stream(index), metadata=self._checked_footer(), pre_buffer=False
            )
            return self._conform(file.read_row_group(index, names, use_threads=False), names)

    def stream(self, index: int, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The rows of one block, in pieces of bounded size: a foreign row group can be of any size."""
        if self.shard.checksum is not None:
            yield self.read(index, columns)
            return
        names = self._top_columns(columns)
        with self._report_damage(), self._open_plain() as file:
            group = file.metadata.row_group(index)
            # Each piece costs some calls for each column, so those of a wide table are larger.
            size = max(4 << 20, len(names) << 14)
            rows = max(1, min(65_536, size * group.num_rows // max(group.total_byte_size, 1)))
            first = 0
            for batch in file.iter_batches(rows, [index], self._stored_names(names), use_threads=False):
                whole = self._conform(pa.Table.from_batches([batch]), names)
                yield _select(self._drop_deleted(whole, index, first), names, columns)
                first += batch.num_rows

    def spans(self, index: int, columns: Sequence[str] | None = None) -> list[Span]:
        """What `read` asks of the cache. Our own blocks are checked whole, whatever the columns."""
        block = self.shard.blocks[index]
        if columns is not None and self._skips_columns(columns):
            return self._column_pages(index, self._top_columns(columns))
        if self.shard.checksum is None:
            return self._pages(block.offset, block.offset + block.size)
        footer = [self._footer_span()] if self._kind == "parquet" and self._footer is None else []
        return [
            _checked_span(block.offset, block.offset + block.size, block.checksum, f"block {index}"),
            *footer,
        ]

    def needs_footer(self, columns: Sequence[str]) -> bool:
        """Whether `spans` would have to wait for the store."""
        return self._footer is None and self._skips_columns(columns)

    def fetch(self, span: Span) -> bytes:
        """From the store, and checked."""
        content = self.location.read_bytes(span.start, span.end)
        if span.checksum is not None:
            self._check(span, content)
            return content
        self._check_unchanged()  # afterwards, so that it covers these bytes
        if len(content) != (wanted := span.end - span.start):
            raise self._damage_error(f"cannot be read: the store sent {len(content):,} bytes for {wanted:,}")
        return content

    def _check(self, span: Span, content: bytes) -> None:
        if checksum(content) != span.checksum:
            raise self._damage_error(f"is damaged: {span.name} does not match its checksum")

    def _bytes(self, span: Span) -> bytes:
        return self.fetch(span) if self.cache is None else self.cache.get(span.key, partial(self.fetch, span))

    def _block_bytes(self, index: int) -> bytes:
        span = self.spans(index)[0]
        if self.cache is not None or not self.location.is_local:
            return self._bytes(span)
        # Arrow's memory is used again, where Python's would go back to the system after each epoch.
        content = pa.allocate_buffer(span.end - span.start)
        with self.location.open() as stream:
            stream.seek(span.start)
            content = content[: stream.readinto(content)]  # type: ignore[attr-defined]
            status = os.fstat(stream.fileno())
        # A local block is checked once, and again whenever its file has been touched.
        stamp, sound = self._checked
        if stamp != (now := (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)):
            self._checked = now, (sound := set())
        if index not in sound:
            self._check(span, content)
            sound.add(index)
        return content

    def _checked_stream(self, index: int) -> RangeStream:
        """One block standing in for the whole file, so that Parquet decodes the bytes that we checked."""
        content: Any = memoryview(self._block_bytes(index))
        offset = self.shard.blocks[index].offset
        return RangeStream(self.shard.size, lambda start, end: content[start - offset : end - offset])

    def _footer_span(self) -> Span:
        last = self.shard.blocks[-1]
        return _checked_span(
            last.offset + last.size, self.shard.size, self.shard.footer_checksum, "its footer"
        )

    def _checked_footer(self) -> pq.FileMetaData:
        if self._footer is None:
            tail = self._bytes(self._footer_span())
            self._footer = pq.read_metadata(pa.BufferReader(b"PAR1" + tail))
        return self._footer

    @cached_property
    def _page_edges(self) -> list[int]:
        """No page spans two row groups, since their neighbours are other nodes' to fetch."""
        ends = (block.offset + block.size for block in self.shard.blocks if block.size)
        groups = pairwise(sorted({0, *ends, self.shard.size}))
        return [*(at for start, end in groups for at in range(start, end, _PAGE_BYTES)), self.shard.size]

    def _pages(self, start: int, end: int) -> list[Span]:
        file, edges = digest([self.location.uri, self.shard.size, self.shard.revision]), self._page_edges
        wanted = edges[bisect_right(edges, start) - 1 : bisect_right(edges, end - 1) + 1]
        return [Span(f"{file}-{first}-{last}", first, last) for first, last in pairwise(wanted)]

    def _skips_columns(self, columns: Sequence[str]) -> bool:
        is_plain = self.shard.checksum is None
        return is_plain and not set(self._schema.names) <= {
            *self._top_columns(columns),
            *self.shard.partition,
        }

    def _column_pages(self, index: int, names: list[str]) -> list[Span]:
        if (footer := self._footer) is None:
            with self._open_plain() as file:
                footer = file.metadata
        group, pages = footer.row_group(index), set()
        wanted = set(self._stored_names(names))
        for chunk in map(group.column, range(group.num_columns)):
            # A nested column has a chunk for each leaf.
            if not wanted.isdisjoint(accumulate(chunk.path_in_schema.split("."), "{}.{}".format)):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                pages.update(self._pages(start, start + chunk.total_compressed_size))
        return sorted(pages, key=lambda page: page.start)

    def _paged_bytes(self, start: int, end: int) -> bytes:
        pages = self._pages(start, end)
        return b"".join(memoryview(self._bytes(p))[max(0, start - p.start) : end - p.start] for p in pages)

    def _check_unchanged(self) -> None:
        if self.location.has_changed(self.shard.size, self.shard.revision):
            raise self._damage_error("has changed since the dataset was opened")

    def _plain_stream(self) -> BinaryIO | RangeStream:
        if self.cache is not None:
            return RangeStream(self.shard.size, self._paged_bytes)
        self._check_unchanged()
        return self.location.open()

    @contextmanager
    def _open_plain(self) -> Iterator[pq.ParquetFile]:
        with self._plain_stream() as stream:
            file = pq.ParquetFile(
                stream,
                metadata=self._footer,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=INT96_UNIT,
            )
            if self._footer is None:
                self._file_schema, self._footer = file.schema_arrow, file.metadata
            yield file
        if self.cache is None:
            self._check_unchanged()

    def _top_columns(self, columns: Sequence[str] | None) -> list[str]:
        return self._schema.names if columns is None else top_columns(self._schema, columns)

    def _stored_names(self, names: list[str]) -> list[str]:
        return physical_names(self._file_schema, names, self.shard.stored)

    def _drop_deleted(self, rows: pa.Table, index: int, first: int) -> pa.Table:
        """`rows` begin at the block's row `first`."""
        if not (self.shard.deleted and self._footer):
            return rows
        before = sum(self._footer.row_group(group).num_rows for group in range(index))
        return drop_deleted(rows, self.shard.deleted, before + first)

    def _conform(self, table: pa.Table, names: list[str]) -> pa.Table:
        """Add the partition columns, and give every file the dataset's types and column order."""
        is_whole = names == self._schema.names
        schema = self._schema if is_whole else pa.schema([self._schema.field(name) for name in names])
        return align_to_schema(table, schema, self.shard.stored, self.shard.partition, str(self.location))

    @contextmanager
    def _report_damage(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise self._damage_error(self.shard.missing) from error
        except (pa.ArrowInvalid, OSError) as error:
            # Arrow reports bad pages as an OSError with no errno.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise self._damage_error(f"cannot be read ({error})") from error

    def _damage_error(self, what: str) -> DamagedDataError:
        if self.shard.checksum is not None:
            with suppress(Exception):  # the store may be out of reach
                if self.location.exists():
                    mark_suspect(self.shard.home(self._folder))
        return DamagedDataError(
            f"Shard {self.location} {what}. Restore it, or run the task that wrote it again."
        )


def _select(table: pa.Table, names: list[str], columns: Sequence[str] | None) -> pa.Table:
    if columns is None or list(columns) == names:
        return table
    batches = [select(batch, columns) for batch in table.to_batches()]
    return pa.Table.from_batches(batches, select_schema(table.schema, columns))


def _checked_span(start: int, end: int, expected: str | None, name: str) -> Span:
    return Span(f"{expected}-{end - start}", start, end, expected, name)
