"""Files behind an HTTP server. The query of a presigned URL is a secret, and the client's errors quote it."""

import errno

from airflow_torch.storage.failures import RefusedError, class_names, http_status, is_passing, shown
from airflow_torch.storage.stores.generic import Store

_PAST_THE_END = 416


class HttpStore(Store):
    def explain(self, error: Exception) -> Exception | None:
        if is_passing(error) or "ClientError" not in class_names(error):
            return super().explain(error)
        if (status := http_status(error)) in (401, 403):
            return RefusedError(
                f"Access to {shown(self.uri)} is refused (HTTP {status}). A presigned URL may have expired: "
                "sign it again. Else check the credentials in storage_conn_id."
            )
        return OSError(errno.EIO, f"HTTP {status}" if status else type(error).__name__, shown(self.uri))

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        try:
            return super().read(path, start, end)
        except Exception as error:
            if http_status(error) == _PAST_THE_END:
                return b""  # as from a local file. An empty file has no byte 0.
            raise
