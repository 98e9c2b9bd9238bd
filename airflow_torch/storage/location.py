"""A file or folder on any store that fsspec reaches."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import fsspec

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.storage.scratch import scratch_folder

_ALIASES = {"s3a": "s3", "s3n": "s3", "gs": "gcs", "az": "abfs", "abfss": "abfs", "ssh": "sftp"}


def protocol_of(uri: str) -> str:
    """One name for each kind of store; "file" for a plain path."""
    scheme = uri.partition("://")[0].lower() if "://" in uri else "file"
    return _ALIASES.get(scheme, scheme)


@dataclass(frozen=True)
class FileEntry:
    """One line of a listing. `revision` changes whenever the content may have."""

    location: "Location"
    size: int
    revision: str


@dataclass(frozen=True)
class Location:
    """An absolute path or URI with the options that open it. It pickles, and never prints its options."""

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
        return self.uri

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

    def filesystem(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """The fsspec file system, and this location's path on it."""
        if self.is_local:
            return fsspec.filesystem("file"), self.uri
        try:
            return fsspec.core.url_to_fs(self.uri, **self.options)
        except (ImportError, ValueError) as error:
            raise ConfigurationError(f"Cannot open {self}: {error}") from error

    def exists(self) -> bool:
        fs, path = self.filesystem()
        return fs.exists(path)

    def is_folder(self) -> bool:
        fs, path = self.filesystem()
        return fs.isdir(path)

    def size(self) -> int:
        fs, path = self.filesystem()
        return fs.size(path)

    def children(self) -> list["Location"]:
        """What lies directly in this folder, by name. A missing folder is empty."""
        fs, path = self.filesystem()
        try:
            names = {child.rstrip("/").rpartition("/")[2] for child in fs.ls(path, detail=False)}
        except FileNotFoundError:
            return []
        return [self / name for name in sorted(names)]

    def files(self) -> list[FileEntry]:
        """This file, every file below this folder, or the same for each match of this glob; by name."""
        fs, path = self.filesystem()
        is_glob = any(mark in path for mark in "*?[") and not fs.exists(path)
        matches = fs.glob(path) if is_glob else [path]
        found = {name: info for match in matches for name, info in _find(fs, match)}
        prefix = self.uri.removesuffix(path)
        return [
            FileEntry(Location(prefix + name, self.options), *_size_and_revision(name, info, self.is_local))
            for name, info in sorted(found.items())
        ]

    def open(self) -> BinaryIO:
        """A seekable stream for reading."""
        fs, path = self.filesystem()
        return fs.open(path, "rb")

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        fs, path = self.filesystem()
        return fs.cat_file(path, start=start, end=end)

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise DamagedDataError(f"{self} is damaged: it is not valid JSON ({error}).") from error

    @contextmanager
    def staged(self, *, durable: bool = False) -> Iterator[Path]:
        """A local path to write to. When the block ends well, the file appears here, whole."""
        if self.is_local:
            target = Path(self.uri)
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".{uuid.uuid4().hex}.partial")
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
                fs, path = self.filesystem()
                fs.put_file(str(folder / "upload"), path)

    def write_bytes(self, content: bytes, *, durable: bool = True) -> None:
        """Replace the file in one step. `durable=False` spares the wait for the disk."""
        with self.staged(durable=durable) as draft:
            draft.write_bytes(content)

    def write_json(self, document: Any, *, durable: bool = True) -> None:
        self.write_bytes(json.dumps(document, allow_nan=False).encode(), durable=durable)

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, 8 << 20)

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
        """Give this folder a new name on the same store."""
        if self.is_local:
            Path(target.uri).parent.mkdir(parents=True, exist_ok=True)
            Path(self.uri).rename(target.uri)
        else:
            fs, path = self.filesystem()
            fs.makedirs(target.parent.filesystem()[1], exist_ok=True)
            fs.mv(path, target.filesystem()[1], recursive=True)

    def remove(self) -> None:
        """Delete this file or folder, if it is there."""
        fs, path = self.filesystem()
        with suppress(FileNotFoundError):
            if not self.is_local:
                fs.rm(path, recursive=True)
            elif Path(path).is_dir():
                shutil.rmtree(path)
            else:
                Path(path).unlink()


def _find(fs: fsspec.AbstractFileSystem, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, info in fs.find(path, detail=True).items():
        # fsspec lists a link to a folder as if it were a file, where Spark follows it.
        if info.get("islink") and fs.isdir(name):
            for child in fs.ls(name, detail=False):
                yield from _find(fs, child)
        elif not name.endswith("/"):
            yield name, info or fs.info(name)


def _size_and_revision(name: str, info: Mapping[str, Any], is_local: bool) -> tuple[int, str]:
    if is_local:
        # ctime moves even when a copy restores mtime.
        stat = Path(name).stat()
        return stat.st_size, f"{stat.st_mtime_ns}-{stat.st_ctime_ns}"
    marks = ("ETag", "etag", "generation", "LastModified", "last_modified", "modification_time", "mtime")
    # A store that tells no change time never looks unchanged.
    revision = next((info[mark] for mark in marks if info.get(mark)), None) or uuid.uuid4().hex
    return info["size"], str(revision)
