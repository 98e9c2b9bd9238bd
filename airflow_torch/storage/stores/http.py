"""Files behind an HTTP server. The query of a presigned URL is a secret, and the client's errors quote it."""

import errno
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import fsspec

from airflow_torch.storage.failures import RefusedError, class_names, http_status, is_passing, shown
from airflow_torch.storage.stores.generic import Store

_PAST_THE_END = 416
_HEADER_OF = {"auth": "Authorization", "cookies": "Cookie"}


@dataclass(frozen=True)  # fsspec shares a client between options that print alike
class _OnlyTo:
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


class HttpStore(Store):
    def explain(self, error: Exception) -> Exception | None:
        if is_passing(error) or "ClientError" not in class_names(error):
            return super().explain(error)
        if (status := http_status(error)) in (401, 403):
            return RefusedError(
                f"Access to {shown(self.uri)} is refused (HTTP {status}). A presigned URL may have expired: "
                "sign it again. Else check the credentials in storage_conn_id, which go only to the scheme, "
                "host and port of that connection."
            )
        return OSError(errno.EIO, f"HTTP {status}" if status else type(error).__name__, shown(self.uri))

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        try:
            return super().read(path, start, end)
        except Exception as error:
            if http_status(error) == _PAST_THE_END:
                return b""  # as from a local file. An empty file has no byte 0.
            raise

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        kind, names = fsspec.get_filesystem_class("http"), set()
        for given in (options, options.get("client_kwargs") or {}):
            names |= {*dict(given.get("headers") or {}), *(_HEADER_OF[n] for n in _HEADER_OF if given.get(n))}
        if names:
            from yarl import URL  # it comes with aiohttp, which is optional

            guard = _OnlyTo(_origin(URL(self.uri)), tuple(sorted(names)))
            options = {**options, "middlewares": (guard,)}
        return kind(**options), self.uri
