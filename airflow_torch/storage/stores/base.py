"""The base class of the stores, which also serves any fsspec file system that has no module here.

Every call is safe to retry, and none hides an error as fsspec's `exists` and `walk` do.
"""

import re
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from os.path import commonprefix
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import fsspec
from fsspec.utils import glob_translate

from airflow_torch.storage.retries import StoreRefusedError, http_status, is_transient, printable_uri

# As fsspec has it: "name", "type", "size", and whatever the store tells of changes.
FileInfo = Mapping[str, Any]

_RANGE_NOT_SATISFIABLE = 416

# A draft is the temporary file that an atomic write renames into place.
DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


def draft_name() -> str:
    return f".{uuid.uuid4().hex}.partial"


def has_wildcard(path: str) -> bool:
    return any(mark in path for mark in "*?[")


def base_name(info: FileInfo) -> str:
    return info["name"].rstrip("/").rpartition("/")[2]


def options_as_text(options: Mapping[str, Any]) -> dict[str, str]:
    """As clients written in Java or Rust take them."""
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in options.items()
        if value is not None
    }


def endpoint_options(name: str, url: str | None) -> dict[str, Any]:
    """deltalake's options for a custom endpoint. `name` is the option that holds its URL."""
    return {name: url, "allow_http": url.startswith("http://") or None} if url else {}


class ClientLibrary(NamedTuple):
    """The optional library that a store needs."""

    module: str
    package: str
    extra: str  # of airflow-torch


class FsspecStore:
    """A client for one URI. `fs` is the library's own client, and `path` the URI's path on the store."""

    library: ClassVar[ClientLibrary | None] = None

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        self.uri, self.options = uri, options
        self.fs, self.path = self._connect(options)

    def uri_of(self, path: str) -> str:
        """A URI need not end in its path: Azure's puts the account after the container."""
        own, other = (name.strip("/").split("/") if name.strip("/") else [] for name in (self.path, path))
        shared = len(commonprefix([own, other]))  # noqa: RUF071 (of lists, so name by name)
        return "/".join([self.uri.rstrip("/").rsplit("/", len(own) - shared)[0], *other[shared:]])

    def translate_error(self, error: Exception) -> Exception | None:
        """The error to raise, or None if it is transient."""
        if is_transient(error):
            return None
        return self._access_denied(error) if isinstance(error, PermissionError) else error

    def info(self, path: str) -> FileInfo:
        self.fs.invalidate_cache()
        return self.fs.info(path)

    def list_folder(self, folder: str) -> list[FileInfo]:
        """Nothing lies inside a file, or a missing folder."""
        try:
            return [info for info in self._list(folder) if info["name"].rstrip("/") != folder.rstrip("/")]
        except (FileNotFoundError, NotADirectoryError) as error:
            if self.translate_error(error) is not error:
                raise
            return []

    def find(self, path: str) -> Iterator[FileInfo]:
        """This file, or the files below this folder."""
        if (info := self.info_or_none(path)) is not None:
            yield from self._files_under(info)

    def glob(self, pattern: str) -> Iterator[FileInfo]:
        """`find` for each match. Only the folders that can match are listed."""
        parts = pattern.split("/")
        first = next(index for index, part in enumerate(parts) if has_wildcard(part))
        yield from self._glob("/".join(parts[:first]) or "/", parts[first:])

    def info_or_none(self, path: str) -> FileInfo | None:
        try:
            return self.info(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            if self.translate_error(error) is not error:
                raise
            return None

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        try:
            return self._read(path, start, end)
        except Exception as error:
            if http_status(error) == _RANGE_NOT_SATISFIABLE:
                return b""  # as from a local file. An empty file has no byte 0.
            raise

    def put(self, file: Path, path: str) -> None:
        if self.fs.async_impl:  # an object store, where an upload appears whole
            self.fs.put_file(str(file), path)
            return
        folder = path.rpartition("/")[0]
        draft = f"{folder}/{draft_name()}"
        self.fs.makedirs(folder, exist_ok=True)
        self.fs.put_file(str(file), draft)
        if type(self.fs).mv is fsspec.AbstractFileSystem.mv:  # it copies too, but takes a name for a glob
            self.fs.cp_file(draft, path)
            self._remove_file(draft)
        else:
            self.fs.mv(draft, path)

    def move(self, folder: str, target: str) -> None:
        """File by file. The source is whole until the target is."""
        for info in list(self.find(folder)):
            self._copy(info["name"], target + info["name"].removeprefix(folder))
        self.remove(folder)

    def remove(self, path: str) -> None:
        """Name by name, since fsspec's `rm` takes `fold[1].pt` for a glob."""
        if (info := self.info_or_none(path)) is not None:
            self._remove(info)

    def remove_if_empty(self, folder: str) -> None:
        if not self.fs.async_impl:  # an object store has no empty folders
            self.fs.rmdir(folder)

    def deltalake_options(self) -> dict[str, Any]:
        """The same identity and endpoint, as `storage_options` of Rust's object_store."""
        raise NotImplementedError

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        return fsspec.core.url_to_fs(self.uri, **options)

    def _read(self, path: str, start: int | None, end: int | None) -> bytes:
        return self.fs.cat_file(path, start=start, end=end)

    def _list(self, folder: str) -> list[FileInfo]:
        self.fs.invalidate_cache()
        return self.fs.ls(folder, detail=True)

    def _copy(self, path: str, target: str) -> None:
        if not self.fs.async_impl:
            self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        self.fs.cp_file(path, target)

    def _remove(self, info: FileInfo) -> None:
        with suppress(FileNotFoundError):
            if not _is_folder(info):
                self._remove_file(info["name"])
                return
            folder = info["name"].rstrip("/")
            children = self.list_folder(folder)
            with ThreadPoolExecutor(16 if self.fs.async_impl else 1) as pool:
                list(pool.map(self._remove, [child for child in children if not _is_folder(child)]))
            for child in filter(_is_folder, children):
                self._remove(child)
            if self.info_or_none(folder) is not None:  # on an object store it went with its last file
                self._remove_folder(folder)

    def _remove_file(self, path: str) -> None:
        try:
            self.fs.rm_file(path)
        except NotImplementedError:  # such a store has an `rm` of its own
            if has_wildcard(path):
                raise OSError(
                    f"The client of {printable_uri(self.uri)} may take {path} for a glob."
                ) from None
            self.fs.rm(path)

    def _remove_folder(self, folder: str) -> None:
        self.fs.rmdir(folder)

    def _files_under(self, info: FileInfo) -> Iterator[FileInfo]:
        if info["type"] != "directory":
            yield info
            return
        for child in self.list_folder(info["name"]):
            yield from self._files_under(child)

    def _glob(self, folder: str, parts: list[str]) -> Iterator[FileInfo]:
        part, *rest = parts
        below = f"{folder.rstrip('/')}/"
        if part == "**":
            patterns = [re.compile(glob_translate("/".join(parts) + ending)) for ending in ("", "/**")]
            for info in self.find(folder):
                if any(pattern.match(info["name"].removeprefix(below)) for pattern in patterns):
                    yield info
        elif not has_wildcard(part):
            yield from self._glob(below + part, rest) if rest else self.find(below + part)
        else:
            for info in self.list_folder(folder):
                name = info["name"].rstrip("/")
                if fnmatchcase(base_name(info), part) and (not rest or info["type"] == "directory"):
                    yield from self._glob(name, rest) if rest else self._files_under(info)

    def _access_denied(self, reason: object) -> StoreRefusedError:
        return StoreRefusedError(
            f"Access to {printable_uri(self.uri)} is refused: {str(reason).rstrip('.')}. Check the "
            "credentials in storage_conn_id, or this host's own where that names no connection to this "
            "server, and what they may read and write."
        )


def _is_folder(info: FileInfo) -> bool:
    return info["type"] == "directory" and not info.get("islink")
