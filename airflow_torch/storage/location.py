"""A file or folder on any store that fsspec reaches."""

import glob
import io
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.range_stream import RangeStream
from airflow_torch.storage.retries import call_with_retries, is_transient, printable_uri
from airflow_torch.storage.scratch import scratch_folder
from airflow_torch.storage.stores.azure import AzureStore
from airflow_torch.storage.stores.base import (
    DRAFT_NAME,
    FileInfo,
    FsspecStore,
    base_name,
    draft_name,
    has_wildcard,
)
from airflow_torch.storage.stores.gcs import GcsStore
from airflow_torch.storage.stores.hdfs import HdfsStore
from airflow_torch.storage.stores.http import HttpStore
from airflow_torch.storage.stores.s3 import S3Store

Result = TypeVar("Result")

_STORES: dict[str, type[FsspecStore]] = {
    "s3": S3Store,
    "gcs": GcsStore,
    "abfs": AzureStore,
    "hdfs": HdfsStore,
    "viewfs": HdfsStore,
    "http": HttpStore,
    "https": HttpStore,
}
_UNKNOWN_REVISION = "unmarked-"
_DOWNLOAD_BYTES = 8 << 20
_ALIASES = {"s3a": "s3", "s3n": "s3", "gs": "gcs", "az": "abfs", "abfss": "abfs", "ssh": "sftp"}


def protocol_of(uri: str) -> str:
    """One name for each kind of store; "file" for a plain path."""
    scheme = uri.partition("://")[0].lower() if "://" in uri else "file"
    return _ALIASES.get(scheme, scheme)


def store_class(uri: str) -> type[FsspecStore]:
    return _STORES.get(protocol_of(uri), FsspecStore)


@dataclass(frozen=True)
class ListedFile:
    """One line of a listing. `revision` changes whenever the content may have."""

    location: "Location"
    size: int
    revision: str


@dataclass(frozen=True)
class Location:
    """An absolute path or URI with the options that open it. It pickles, and never prints its options.

    On a remote store each call sees the present state, and is retried after a transient error.
    """

    uri: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def parse(cls, uri: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> "Location":
        text = os.fspath(uri)
        if text.startswith("file:"):
            text = "/" + text.removeprefix("file:").lstrip("/")
        if "://" not in text:
            return cls(os.path.normpath(Path(text).expanduser().absolute()))
        if urlsplit(text).password:
            raise ConfigurationError(
                "A URI must not hold a password, because URIs appear in logs and XComs. "
                "Put it in an Airflow connection and name that in storage_conn_id."
            )
        return cls(text.rstrip("/"), dict(options or {}))

    def __truediv__(self, relative: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{relative}", self.options)

    def __str__(self) -> str:
        return printable_uri(self.uri)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/", self.options)

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    def relative_to(self, folder: "Location") -> str:
        return self.uri.removeprefix(folder.uri).lstrip("/")

    def check_client(self) -> None:
        """Refuse a store for which this host has no client."""
        if not self.is_local:
            self._store()

    def exists(self) -> bool:
        if self.is_local:
            return os.path.exists(self.uri)  # noqa: PTH110 (Path.exists raises where it may not look)
        return self.call_store(lambda store: store.info_or_none(store.path)) is not None

    def is_folder(self) -> bool:
        """On an object store, a folder exists only while a file lies below it."""
        if self.is_local:
            return os.path.isdir(self.uri)  # noqa: PTH112
        info = self.call_store(lambda store: store.info_or_none(store.path))
        return info is not None and info["type"] == "directory"

    def size(self) -> int:
        if self.is_local:
            return Path(self.uri).stat().st_size
        return self.call_store(lambda store: store.info(store.path))["size"]

    def has_changed(self, size: int, revision: str | None) -> bool:
        """Whether the file differs from its listing. A local revision is ignored, as a chmod changes it."""
        if self.is_local:
            return self.size() != size
        info = self.call_store(lambda store: store.info(store.path))
        # Some stores quote an ETag in one reply and not in another.
        tags = {tag.strip('"') for tag in (revision, _revision(info)) if tag}
        return info["size"] != size or len({tag for tag in tags if not tag.startswith(_UNKNOWN_REVISION)}) > 1

    def children(self) -> list["Location"]:
        """What lies directly in this folder, by name, without drafts. A missing folder is empty."""
        if self.is_local:
            names = []
            with suppress(FileNotFoundError, NotADirectoryError):
                names = [child.name for child in Path(self.uri).iterdir()]
        else:
            infos = self.call_store(lambda store: store.list_folder(store.path))
            names = [base_name(info) for info in infos]
        return [self / name for name in sorted(set(names)) if not DRAFT_NAME.fullmatch(name)]

    def files(self) -> list[ListedFile]:
        """This file, every file below this folder, or the same for each match of this glob; by name."""
        is_glob = has_wildcard(self.uri) and not self.exists()
        if self.is_local:
            matches = [self.uri]
            if is_glob:
                matches = glob.glob(self.uri, recursive=True, include_hidden=True)  # noqa: PTH207
            names = {name for match in matches for name in _find(match)}
            return [_local_entry(name) for name in sorted(names)]
        infos = self.call_store(lambda store: list((store.glob if is_glob else store.find)(store.path)))
        uri_of = self._store().uri_of
        return [
            ListedFile(Location(uri_of(name), self.options), info["size"], _revision(info))
            for name, info in sorted({info["name"]: info for info in infos}.items())
        ]

    def revision(self) -> str | None:
        """It changes with a local file, or with the files directly in a remote folder. None if unknown."""
        try:
            if self.is_local:
                entry = _local_entry(self.uri)
                return f"{entry.size}-{entry.revision}"
            if protocol_of(self.uri) in ("http", "https"):  # an index page is no listing
                return None
            infos = self.call_store(lambda store: store.list_folder(store.path))
        except (FileNotFoundError, NotADirectoryError, PermissionError, NotImplementedError):
            return None
        files = [info for info in infos if info["type"] != "directory"]
        if not files or any(info["type"] != "file" for info in files):  # a link hides its target's changes
            return None
        return digest(sorted((info["name"], info["size"], _revision(info)) for info in files))

    def open(self) -> BinaryIO:
        """A seekable stream for reading."""
        if self.is_local:
            return Path(self.uri).open("rb")
        return io.BufferedReader(RangeStream(self.size(), self.read_bytes), 1 << 16)

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        """A range that passes the end of the file is cut there."""
        if self.is_local:
            with self.open() as stream:
                stream.seek(start or 0)
                return stream.read(-1 if end is None else max(0, end - (start or 0)))
        if end is not None and end <= (start or 0):
            return b""  # HTTP takes an empty range for the whole file
        return self.call_store(lambda store: store.read(store.path, start, end))

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise DamagedDataError(f"{self} is damaged: it is not valid JSON ({error}).") from error

    @contextmanager
    def atomic_write(self, *, durable: bool = False) -> Iterator[Path]:
        """An atomic write: a local path to write to, which replaces this file if the block succeeds."""
        if self.is_local:
            target = Path(self.uri)
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(draft_name())
            try:
                yield draft
                if durable:
                    with draft.open("rb") as stream:
                        os.fsync(stream.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
        else:
            with scratch_folder() as folder:
                yield folder / "upload"
                self.upload(folder / "upload")

    def upload(self, file: Path) -> None:
        """Replace this file, in one step, with a copy of a local one."""
        if self.is_local:
            with self.atomic_write() as draft:
                shutil.copyfile(file, draft)
        else:
            self.call_store(lambda store: store.put(file, store.path))

    def write_bytes(self, content: bytes, *, durable: bool = True) -> None:
        """Replace the file in one step. `durable=False` spares the wait for the disk."""
        with self.atomic_write(durable=durable) as draft:
            draft.write_bytes(content)

    def write_json(self, document: Any, *, durable: bool = True) -> None:
        self.write_bytes(json.dumps(document, allow_nan=False).encode(), durable=durable)

    def write_probe(self) -> "Location":
        """An empty file with a new name in this folder. The caller removes it."""
        probe = self / f".probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"", durable=False)
        return probe

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if self.is_local:
            shutil.copyfile(self.uri, target)
            return
        size = self.size()

        def copy(start: int) -> None:
            content = self.read_bytes(start, min(size, start + _DOWNLOAD_BYTES))
            with target.open("r+b") as stream:
                stream.seek(start)
                stream.write(content)

        target.write_bytes(b"")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(copy, range(0, size, _DOWNLOAD_BYTES)))

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        """A path to read this file from, for the length of the block."""
        if self.is_local:
            yield Path(self.uri)
        else:
            with scratch_folder() as folder:
                self.download(folder / "download")
                yield folder / "download"

    def move(self, target: "Location") -> None:
        """Give this folder a new name on the same store. An object store copies it, then deletes it."""
        if self.is_local:
            Path(target.uri).parent.mkdir(parents=True, exist_ok=True)
            Path(self.uri).rename(target.uri)
        elif self.exists():
            self.call_store(lambda store: store.move(store.path, target._store().path))
        else:
            raise FileNotFoundError(self.uri)

    def remove(self) -> None:
        """Delete this file or folder, if it is there."""
        with suppress(FileNotFoundError):
            if not self.is_local:
                self.call_store(lambda store: store.remove(store.path))
            elif Path(self.uri).is_dir():
                shutil.rmtree(self.uri)
            else:
                Path(self.uri).unlink()

    def call_store(self, action: Callable[[FsspecStore], Result]) -> Result:
        """Make a call on the remote store, and retry it after a transient error."""
        store = self._store()
        return call_with_retries(lambda: action(store), self.uri, store.translate_error)

    def _store(self) -> FsspecStore:
        kind = store_class(self.uri)
        try:
            return call_with_retries(
                lambda: kind(self.uri, self.options),
                self.uri,
                lambda error: None if is_transient(error) else error,
            )
        except (ImportError, ValueError, TypeError) as error:
            missing = kind.library if isinstance(error, ImportError) else None
            fix = f". Install airflow-torch[{missing.extra}]." if missing else ""
            raise ConfigurationError(f"Cannot open {self}: {error}{fix}") from error


def _find(path: str) -> Iterator[str]:
    """With plain strings, since a Path costs more than the system call. Spark follows links too."""
    if os.path.isfile(path):  # noqa: PTH113
        yield path
    else:
        for folder, _, names in os.walk(path, onerror=_raise_if_unreadable, followlinks=True):
            yield from (f"{folder.rstrip('/')}/{name}" for name in names)


def _raise_if_unreadable(error: OSError) -> None:
    """Its files would be silently missing from the listing. Hidden folders hold no data."""
    name = Path(error.filename).name
    if isinstance(error, PermissionError) and not (name.startswith((".", "_")) or name == "lost+found"):
        raise PermissionError(f"{error.filename} may not be read. Grant that, or leave it out with a glob.")


def _local_entry(name: str) -> ListedFile:
    stat = os.stat(name)  # noqa: PTH116
    # ctime moves even when a copy restores mtime.
    return ListedFile(Location(name), stat.st_size, f"{stat.st_mtime_ns}-{stat.st_ctime_ns}")


def _revision(info: FileInfo) -> str:
    keys = ("ETag", "etag", "generation", "LastModified", "last_modified", "modification_time", "mtime")
    # A store that tells no change time never looks unchanged.
    return str(
        next((info[key] for key in keys if info.get(key)), None) or _UNKNOWN_REVISION + uuid.uuid4().hex
    )


def resolve_location(location: Location) -> Location:
    """Without symbolic links, and with one scheme for each kind of store. It need not exist."""
    if location.is_local:
        return Location(os.path.realpath(location.uri))
    return Location(f"{protocol_of(location.uri)}://{location.uri.partition('://')[2]}", location.options)


def is_inside(location: Location, folder: Location) -> bool:
    """Whether it is the folder or lies below it, as written or once resolved."""
    pairs = ((location, folder), (resolve_location(location), resolve_location(folder)))
    return any(f"{inner.uri}/".startswith(f"{outer.uri}/") for inner, outer in pairs)
