"""HDFS through hdfs-native's client, which needs no Java. Its fsspec layer cuts names at "#" and "?"."""

import errno
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from airflow_torch.storage.stores.base import (
    ClientLibrary,
    FileInfo,
    FsspecStore,
    draft_name,
    options_as_text,
)

# Enough to try each NameNode. The client's default retries take minutes, and cannot be interrupted.
_CLIENT_DEFAULTS = {
    "dfs.client.failover.max.attempts": "6",
    "dfs.client.failover.sleep.base.millis": "10",
    "dfs.client.failover.sleep.max.millis": "50",
}
_REFUSED = re.compile(r"AccessControlException|AuthorizationException|InvalidToken|SASL|GSSAPI")
_TRANSIENT = re.compile(
    r"StandbyException|SafeModeException|RetriableException|NotReplicatedYet|LeaseExpired|"
    r"could only be (replicated|written)|^(IOError|DataTransferError|ChecksumError|BlocksNotFound|"
    r"OperationFailed|InternalError)"
)
_PERMANENT = {
    "QuotaExceededException": errno.EDQUOT,
    "not a directory": errno.ENOTDIR,
    "must both be directories": errno.EEXIST,
}


class HdfsStore(FsspecStore):
    library = ClientLibrary(module="hdfs_native", package="hdfs-native", extra="hdfs")

    def translate_error(self, error: Exception) -> Exception | None:
        reason = re.split(r"\n|\\n", str(error))[0]  # without Java's stack
        if isinstance(error, PermissionError) or _REFUSED.search(reason):
            return self._access_denied(reason)
        if type(error) is OSError and error.errno is None:  # how the client reports every socket error
            return None
        if not isinstance(error, RuntimeError):
            return super().translate_error(error)
        if _TRANSIENT.search(reason):
            return None
        number = next((number for words, number in _PERMANENT.items() if words in reason), errno.EIO)
        return OSError(number, reason, self.uri)

    def info(self, path: str) -> FileInfo:
        return _info(self.fs.get_file_info(path))

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        file = self.fs.read(path)
        first, last, _ = slice(start, end).indices(len(file))  # the client panics past the end
        return file.read_range(first, last - first) if last > first else b""

    def put(self, file: Path, path: str) -> None:
        draft = f"{path.rpartition('/')[0]}/{draft_name()}"
        try:
            with file.open("rb") as source, self.fs.create(draft) as copy:
                shutil.copyfileobj(source, copy, 8 << 20)
            self.fs.rename(draft, path, True)
        except Exception:
            with suppress(Exception):
                self.fs.delete(draft, False)
            raise

    def move(self, folder: str, target: str) -> None:
        if self.info_or_none(folder) is not None:  # or only the reply to the last call was lost
            self.fs.mkdirs(target.rpartition("/")[0] or "/", 0o755, True)
            self.fs.rename(folder, target, True)

    def remove(self, path: str) -> None:
        self.fs.delete(path, True)

    def remove_if_empty(self, folder: str) -> None:
        self.fs.delete(folder, False)

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        scheme, _, rest = self.uri.partition("://")
        authority, _, path = rest.partition("/")
        conf = tuple(options_as_text(options).items())
        return _client(os.getpid(), f"{scheme}://{authority}", conf), f"/{path}"

    def _list(self, folder: str) -> list[FileInfo]:
        return [_info(status) for status in self.fs.list_status(folder, False)]


@lru_cache(maxsize=16)
def _client(pid: int, url: str, conf: tuple[tuple[str, str], ...]) -> Any:
    """Threads share one. A forked process needs its own."""
    from hdfs_native import Client

    try:
        return Client(url, _CLIENT_DEFAULTS | dict(conf))
    except RuntimeError as error:
        raise ValueError(f"{error}. Name the NameNode's host and port, or set HADOOP_CONF_DIR.") from None


def _info(status: Any) -> FileInfo:
    kind = "directory" if status.isdir else "file"
    return {"name": status.path, "type": kind, "size": status.length, "mtime": status.modification_time}
