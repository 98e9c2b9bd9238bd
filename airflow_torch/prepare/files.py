"""`prefetch_files`: fetches the files that rows point to, in bounded memory, and tells when they change."""

import hashlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.columns.lists import decoded, is_text
from airflow_torch.datasets.prefetch import Prefetcher, prefetch
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.file_access import is_allowed, parse_folders
from airflow_torch.settings.arguments import is_unset, suggest
from airflow_torch.storage.credentials import Credentials, locate
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import StoreRefusedError, StoreUnreachableError, stop_retrying_when

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 << 20
THREADS = 32
_FIRST_AT_ONCE = 8  # until a file has told its size
_IN_FLIGHT_BYTES = 64 << 20
_RECENT_FILES = 64
_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class FileColumns:
    columns: Mapping[str, str]  # for each column of bytes, the column of its URIs
    credentials: Credentials = field(repr=False)
    folders: tuple[Location, ...] | None = None  # where local files may lie; None for anywhere

    @classmethod
    def from_arguments(
        cls,
        argument: Any,
        credentials: Callable[[], Credentials],
        folders: Any = None,
        *,
        remote: bool = False,
    ) -> "FileColumns | None":
        """`folders` is `prefetch_folders`. `remote` says that the rows come from another host."""
        if is_unset(argument):
            return None
        names = [argument] if isinstance(argument, str) else argument
        if isinstance(names, list | tuple):
            names = {str(name): name for name in names}
        if not isinstance(names, Mapping) or not all(isinstance(n, str) for n in (*names, *names.values())):
            raise ConfigurationError(
                "prefetch_files must be a column's name, a list of names, or a dict from a new column to "
                f"the column of its URIs, not {argument!r}."
            )
        allowed = parse_folders(folders)
        return cls(dict(names), credentials(), allowed if allowed or remote else None) if names else None

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(self.columns.values()))

    def schema_after(self, schema: pa.Schema) -> pa.Schema:
        """What the transform or the features see. It refuses columns that cannot hold URIs."""
        for name, source in self.columns.items():
            if source not in schema.names:
                raise ConfigurationError(
                    f"prefetch_files names the column {source!r}, which the dataset lacks. "
                    f"{suggest(source, schema.names)}"
                )
            if not is_text(kind := decoded(pa.nulls(0, schema.field(source).type)).type):
                raise ConfigurationError(
                    f"prefetch_files needs paths or URIs as text, and column {source!r} is {kind}. "
                    "Give each row one path, in refine."
                )
            if name != source and name in schema.names:
                raise ConfigurationError(
                    f"prefetch_files would put the files of {source!r} in {name!r}, and the dataset has a "
                    "column of that name. Choose another."
                )
        fields = {column.name: column for column in schema}
        return pa.schema((fields | {name: pa.field(name, pa.binary()) for name in self.columns}).values())

    def locate(self, column: str, uri: str) -> Location:
        if "://" not in uri and not uri.startswith(("/", "file:")):
            raise DataError(
                f"Column {column!r} holds {uri.partition('?')[0]!r:.300}, and prefetch_files needs an "
                "absolute path or a URI. Put the folder in front of it in refine, or make it null."
            )
        file = locate(uri, self.credentials)
        if self.folders is not None and not is_allowed(file, self.folders):
            raise ConfigurationError(
                f"Column {column!r} points to {file}, which is neither on a known network store nor in "
                "prefetch_folders. If rows may name files there, add its folder to prefetch_folders; for a "
                "link, the folder of its target."
            )
        return file

    def revisions(
        self, groups: Iterable[list[ShardReader]], check_stop: Callable[[], None]
    ) -> list[str] | None:
        """For each group of shards, what changes when one of its files does. None if that cannot be told."""
        digests: list[str] = []
        listed: dict[Location, str | None] = {}
        for readers in groups:
            state = hashlib.sha256()
            with closing(self._revisions(readers, listed, check_stop)) as revisions:
                for place, revision in revisions:
                    if revision is None:
                        log.warning(
                            "This dataset will not be reused, because this host cannot tell when %s changes.",
                            place,
                        )
                        return None
                    state.update(f"{revision}\n".encode())
            digests.append(state.hexdigest())
        return digests

    def _revisions(
        self, readers: list[ShardReader], listed: dict[Location, str | None], check_stop: Callable[[], None]
    ) -> Generator[tuple[Location, str | None]]:
        """No file is read. A remote folder is listed whole, and once: one request covers a thousand files."""
        folders: dict[Location, None] = {}
        for file in self._locations(readers, check_stop):
            if file.is_local:
                yield file, file.revision()
            else:
                folders[file.parent] = None
        unlisted = [folder for folder in folders if folder not in listed]
        with closing(Prefetcher(THREADS, "prepare-list")) as prefetcher:
            listings = prefetcher.results((folder.revision for folder in unlisted), THREADS)
            for folder, revision in zip(unlisted, listings, strict=True):
                check_stop()
                listed[folder] = revision
        yield from ((folder, listed[folder]) for folder in folders)

    def _locations(self, readers: list[ShardReader], check_stop: Callable[[], None]) -> Iterator[Location]:
        for reader, index in ((one, index) for one in readers for index in range(len(one.shard.blocks))):
            for table in reader.stream(index, self.sources):
                check_stop()
                for column in self.sources:
                    yield from (self.locate(column, uri) for uri in table[column].drop_null().to_pylist())

    def with_files(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The same rows with their files. The next batch is fetched while the caller works on this one."""
        stopped = threading.Event()
        return prefetch(self._fetch_batches(batches, stopped), "prepare-batches", stopped.set)

    def _fetch_batches(
        self, batches: Iterable[pa.RecordBatch], stopped: threading.Event
    ) -> Generator[pa.RecordBatch, None, None]:
        with closing(_Fetcher(self, stopped)) as fetcher:
            for batch in batches:
                start, size, rows = 0, 0, []
                for row in fetcher.rows(batch):
                    rows.append(row)
                    size += sum(len(content or b"") for content in row.values())
                    if size >= _BATCH_BYTES or len(rows) in (_BATCH_ROWS, batch.num_rows - start):
                        yield self._add_contents(batch.slice(start, len(rows)), rows)
                        start, size, rows = start + len(rows), 0, []

    def _add_contents(self, batch: pa.RecordBatch, rows: list[dict[str, bytes | None]]) -> pa.RecordBatch:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, source in self.columns.items():
            columns[name] = pa.array([row[source] for row in rows], pa.binary())
        return pa.RecordBatch.from_pydict(columns)


class _Fetcher:
    """The larger the latest files were, the fewer are under way at once."""

    def __init__(self, files: FileColumns, stopped: threading.Event) -> None:
        self._files = files
        self._stopped = stopped
        self._prefetcher = Prefetcher(THREADS, "prepare-files")
        self._sizes: deque[int] = deque(maxlen=_RECENT_FILES)

    def rows(self, batch: pa.RecordBatch) -> Iterator[dict[str, bytes | None]]:
        sources = self._files.sources
        cells = zip(*(batch.column(source).to_pylist() for source in sources), strict=True)
        reads = (partial(self._read, *cell) for row in cells for cell in zip(sources, row, strict=True))
        with closing(self._prefetcher.results(reads, lambda: self._at_once() - 1)) as contents:
            for _ in range(batch.num_rows):
                if self._stopped.is_set():
                    raise InterruptedError("The task was abandoned.")
                yield {source: next(contents) for source in sources}

    def close(self) -> None:
        self._stopped.set()
        self._prefetcher.close()

    def _at_once(self) -> int:
        largest = max(self._sizes.copy(), default=0)
        return min(THREADS, max(2, _IN_FLIGHT_BYTES // largest)) if largest else _FIRST_AT_ONCE

    def _read(self, column: str, uri: str | None) -> bytes | None:
        if uri is None:
            return None
        file = self._files.locate(column, uri)
        try:
            with stop_retrying_when(self._stopped.is_set):
                content = _read_file(file)
        except (StoreRefusedError, StoreUnreachableError) as error:
            raise type(error)(f"Column {column!r} points to a file that cannot be read. {error}") from None
        except OSError as error:
            raise DataError(
                f"Column {column!r} points to {file}, which {_describe_error(error)}. "
                "Restore it, or drop that row in refine."
            ) from None
        if content is None:
            raise DataError(
                f"Column {column!r} points to {file}, which is larger than the {MAX_FILE_BYTES >> 20} MiB "
                "that prefetch_files takes. Read such files in transform."
            )
        self._sizes.append(len(content))
        return content


def _describe_error(error: OSError) -> str:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "is missing, or is not a file"
    if isinstance(error, PermissionError):
        return "may not be read"
    return f"cannot be read ({error.strerror or type(error).__name__})"


def _read_file(file: Location) -> bytes | None:
    """None if it is too large."""
    if not file.is_local:
        content = file.read_bytes(0, MAX_FILE_BYTES + 1)
        return content if len(content) <= MAX_FILE_BYTES else None
    if not Path(file.uri).is_file():  # a pipe or a device may never end
        raise FileNotFoundError(file.uri)
    return file.read_bytes() if file.size() <= MAX_FILE_BYTES else None
