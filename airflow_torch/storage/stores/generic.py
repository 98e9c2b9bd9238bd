"""Any fsspec store. Each call may be repeated, and none hides an error as fsspec's `exists` and `walk` do."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import fsspec
from fsspec.utils import glob_translate

from airflow_torch.storage.failures import RefusedError, is_passing, shown

# As fsspec has it: "name", "type", "size", and whatever the store tells of changes.
Info = Mapping[str, Any]

DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


def draft_name() -> str:
    return f".{uuid.uuid4().hex}.partial"


def has_wildcard(path: str) -> bool:
    return any(mark in path for mark in "*?[")


class Store:
    """`path` is the URI's path on the store."""

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        self.uri = uri
        self.fs, self.path = self._connect(options)

    def explain(self, error: Exception) -> Exception | None:
        """The error to raise, or None if it may pass."""
        if is_passing(error):
            return None
        return self._refused(error) if isinstance(error, PermissionError) else error

    def info(self, path: str) -> Info:
        self.fs.invalidate_cache()
        return self.fs.info(path)

    def inside(self, folder: str) -> list[Info]:
        """Nothing lies inside a file, or a missing folder."""
        try:
            return [info for info in self._list(folder) if info["name"].rstrip("/") != folder.rstrip("/")]
        except (FileNotFoundError, NotADirectoryError) as error:
            if self.explain(error) is not error:
                raise
            return []

    def find(self, path: str) -> Iterator[Info]:
        """This file, or the files below this folder."""
        if (info := self.info_if_there(path)) is not None:
            yield from self._files(info)

    def glob(self, pattern: str) -> Iterator[Info]:
        """`find` for each match. Only the folders that can match are listed."""
        parts = pattern.split("/")
        first = next(index for index, part in enumerate(parts) if has_wildcard(part))
        yield from self._matches("/".join(parts[:first]) or "/", parts[first:])

    def info_if_there(self, path: str) -> Info | None:
        try:
            return self.info(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            if self.explain(error) is not error:
                raise
            return None

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        return self.fs.cat_file(path, start=start, end=end)

    def put(self, file: Path, path: str) -> None:
        if self.fs.async_impl:  # an object store, where an upload appears whole
            self.fs.put_file(str(file), path)
            return
        folder = path.rpartition("/")[0]
        draft = f"{folder}/{draft_name()}"
        self.fs.makedirs(folder, exist_ok=True)
        self.fs.put_file(str(file), draft)
        self.fs.mv(draft, path)

    def move(self, folder: str, target: str) -> None:
        """File by file. The source is whole until the target is."""
        for info in list(self.find(folder)):
            self._copy(info["name"], target + info["name"].removeprefix(folder))
        self.remove(folder)

    def remove(self, path: str) -> None:
        self.fs.invalidate_cache()
        with suppress(FileNotFoundError):
            self.fs.rm(path, recursive=True)

    def remove_if_empty(self, folder: str) -> None:
        if not self.fs.async_impl:  # an object store has no empty folders
            self.fs.rmdir(folder)

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        return fsspec.core.url_to_fs(self.uri, **options)

    def _list(self, folder: str) -> list[Info]:
        self.fs.invalidate_cache()
        return self.fs.ls(folder, detail=True)

    def _copy(self, path: str, target: str) -> None:
        if not self.fs.async_impl:
            self.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        self.fs.cp_file(path, target)

    def _files(self, info: Info) -> Iterator[Info]:
        if info["type"] != "directory":
            yield info
            return
        for child in self.inside(info["name"]):
            yield from self._files(child)

    def _matches(self, folder: str, parts: list[str]) -> Iterator[Info]:
        part, *rest = parts
        below = f"{folder.rstrip('/')}/"
        if part == "**":
            patterns = [re.compile(glob_translate("/".join(parts) + ending)) for ending in ("", "/**")]
            for info in self.find(folder):
                if any(pattern.match(info["name"].removeprefix(below)) for pattern in patterns):
                    yield info
        elif not has_wildcard(part):
            yield from self._matches(below + part, rest) if rest else self.find(below + part)
        else:
            for info in self.inside(folder):
                name = info["name"].rstrip("/")
                if fnmatchcase(name.rpartition("/")[2], part) and (not rest or info["type"] == "directory"):
                    yield from self._matches(name, rest) if rest else self._files(info)

    def _refused(self, reason: object) -> RefusedError:
        return RefusedError(
            f"Access to {shown(self.uri)} is refused: {str(reason).rstrip('.')}. Check the credentials in "
            "storage_conn_id, or this host's own where that names no connection to this server, and what "
            "they may read and write."
        )
