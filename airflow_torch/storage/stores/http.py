"""Files behind an HTTP server. The query of a presigned URL is a secret, and the client's errors quote it.

Headers from a connection go through a client middleware, which needs aiohttp 3.12 or later.
"""

import errno
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import fsspec
from fsspec.asyn import sync

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.retries import (
    StoreRefusedError,
    class_names,
    http_status,
    is_transient,
    printable_uri,
)
from airflow_torch.storage.stores.base import FsspecStore

# Where a server ignores Range, each read fetches all that comes before it too.
_MAX_SKIPPED_BYTES = 8 << 20
_HEADER_OF = {"auth": "Authorization", "cookies": "Cookie"}


@dataclass(frozen=True)  # fsspec shares a client between options that print alike
class _SameOriginHeaders:
    """An aiohttp middleware. On a redirect elsewhere, aiohttp itself keeps headers such as X-Api-Key."""

    origin: tuple[str, str | None, int | None]
    headers: tuple[str, ...]

    async def __call__(self, request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        if _origin(request.url) != self.origin:
            for name in self.headers:
                request.headers.popall(name, None)
        return await send(request)


def _origin(url: Any) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port


class HttpStore(FsspecStore):
    def translate_error(self, error: Exception) -> Exception | None:
        if is_transient(error) or "ClientError" not in class_names(error):
            return super().translate_error(error)
        if (status := http_status(error)) in (401, 403):
            return StoreRefusedError(
                f"Access to {printable_uri(self.uri)} is refused (HTTP {status}). A presigned URL may have "
                "expired: sign it again. Else check the credentials in storage_conn_id, which go only to the "
                "scheme, host and port of that connection."
            )
        return OSError(
            errno.EIO, f"HTTP {status}" if status else type(error).__name__, printable_uri(self.uri)
        )

    def _read(self, path: str, start: int | None, end: int | None) -> bytes:
        if start is None and end is None:
            return super()._read(path, start, end)
        return sync(self.fs.loop, self._read_range, path, start or 0, end)

    async def _read_range(self, url: str, start: int, end: int | None) -> bytes:
        """fsspec takes any reply for the range that it asked for."""
        options = dict(self.fs.kwargs)
        span = f"bytes={start}-{'' if end is None else end - 1}"
        options["headers"] = {**dict(options.get("headers") or {}), "Range": span}
        async with (await self.fs.set_session()).get(self.fs.encode_url(url), **options) as reply:
            if reply.status == HTTPStatus.NOT_FOUND:
                raise FileNotFoundError(printable_uri(url))
            reply.raise_for_status()
            if reply.status == HTTPStatus.PARTIAL_CONTENT:
                return await reply.read()
            if start > _MAX_SKIPPED_BYTES:
                raise ConfigurationError(
                    f"The server of {printable_uri(url)} ignores the Range header, so a file of over "
                    f"{_MAX_SKIPPED_BYTES >> 20} MiB cannot be read from it in parts. Serve the file from "
                    "one that honours Range, such as nginx, or copy it to a disk or a bucket."
                )
            content = bytearray()
            while (end is None or len(content) < end) and (more := await reply.content.readany()):
                content += more
            return bytes(content[start:end])

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        filesystem, names = fsspec.get_filesystem_class("http"), set()
        for given in (options, options.get("client_kwargs") or {}):
            names |= {*dict(given.get("headers") or {}), *(_HEADER_OF[n] for n in _HEADER_OF if given.get(n))}
        if names:
            from yarl import URL  # it comes with aiohttp, which is optional

            middleware = _SameOriginHeaders(_origin(URL(self.uri)), tuple(sorted(names)))
            options = {**options, "middlewares": (middleware,)}
        return filesystem(**options), self.uri
