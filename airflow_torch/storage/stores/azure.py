"""Azure's blobs and ADLS Gen2. adlfs only opens the client, since its own calls cut names at "#"."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.asyn import sync

from airflow_torch.storage.failures import RefusedError, class_names, http_status, is_passing
from airflow_torch.storage.stores.generic import Info, Store

Result = TypeVar("Result")

# The long wait is ours. The client's own first pause is 15 s.
_ONCE = {"retry_total": 0}

# It logs the headers of every request and reply at the level INFO.
if not (_requests := logging.getLogger("azure.core.pipeline.policies.http_logging_policy")).level:
    _requests.setLevel(logging.WARNING)


class AzureStore(Store):
    def explain(self, error: Exception) -> Exception | None:
        if is_passing(error):
            return None
        reason = str(error).partition("\n")[0]
        if _lacks_container(error):
            return RefusedError(
                f"The container of {self.uri} does not exist. Create it, or check its name and the account "
                "in storage_conn_id."
            )
        if http_status(error) in (401, 403) or "ClientAuthenticationError" in class_names(error):
            return self._refused(reason)
        if "AzureError" in class_names(error):
            return OSError(errno.EIO, reason, self.uri)
        return super().explain(error)

    def info(self, path: str) -> Info:
        async def has_any(container: Any, name: str) -> bool:
            blobs = container.list_blobs(_below(name), results_per_page=1, **_ONCE)
            return await anext(blobs, None) is not None or not name

        with suppress(FileNotFoundError):
            if "/" in path:
                return self._own_info(path)
        if self._run(path, has_any):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", path)

    def put(self, file: Path, path: str) -> None:
        with file.open("rb") as stream:
            self._run(
                path,
                lambda box, name: box.upload_blob(name, stream, overwrite=True, max_concurrency=4, **_ONCE),
            )

    def remove_if_empty(self, folder: str) -> None:
        """With a hierarchical namespace a folder is a blob, which the store deletes only if it is empty."""
        if "/" in folder and self._own_info(folder)["type"] == "directory":
            self._remove_file(folder)

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        authority, _, path = self.uri.partition("://")[2].partition("/")
        container, mark, _ = authority.partition("@")
        is_account = not mark and "." in authority
        fs, _ = fsspec.core.url_to_fs(f"abfs://{authority}", **options)
        return fs, (path if is_account else f"{container}/{path}").rstrip("/")

    def _read(self, path: str, start: int | None, end: int | None) -> bytes:
        async def read(container: Any, name: str) -> bytes:
            offset, length = (start, None) if end is None else (start or 0, end - (start or 0))
            return await (await container.download_blob(name, offset, length, **_ONCE)).readall()

        return self._run(path, read)

    def _own_info(self, path: str) -> Info:
        return _info(
            self._run(path, lambda box, name: box.get_blob_client(name).get_blob_properties(**_ONCE))
        )

    def _list(self, folder: str) -> list[Info]:
        async def walk(container: Any, name: str) -> list[Info]:
            return [_info(blob) async for blob in container.walk_blobs(_below(name), ["metadata"], **_ONCE)]

        # A folder may be listed both as a blob and as a prefix.
        return list({(info["name"], info["type"]): info for info in self._run(folder, walk)}.values())

    def _copy(self, path: str, target: str) -> None:
        source = self.fs.service_client.get_blob_client(*path.split("/", 1)).url

        async def copy(container: Any, name: str) -> None:
            blob = container.get_blob_client(name)
            status = (await blob.start_copy_from_url(source, **_ONCE))["copy_status"]
            while status == "pending":  # a move must not delete the source before then
                await asyncio.sleep(0.5)
                status = (await blob.get_blob_properties(**_ONCE)).copy.status
            if status != "success":
                raise ConnectionError(f"The copy of {path} has {status}")

        self._run(target, copy)

    def _remove_file(self, path: str) -> None:
        self._run(path, lambda box, name: box.delete_blob(name, **_ONCE))

    def _remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self.remove_if_empty(folder)
        if "/" in folder and self.info_if_there(folder) is not None:
            self._remove_file(f"{folder}/")  # another tool's mark for a folder

    def _run(self, path: str, call: Callable[[Any, str], Awaitable[Result]]) -> Result:
        """`call` takes the container's client and the blob's name."""
        container, _, name = path.partition("/")
        try:
            return sync(self.fs.loop, call, self.fs.service_client.get_container_client(container), name)
        except Exception as error:
            if http_status(error) == 404 and not _lacks_container(error):
                raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
            raise


def _lacks_container(error: Exception) -> bool:
    return getattr(error, "error_code", None) == "ContainerNotFound"


def _below(name: str) -> str | None:
    return f"{name.rstrip('/')}/" if name else None


def _info(blob: Any) -> Info:
    name = f"{blob.container}/{blob.name}"
    marks = {key.lower(): value for key, value in (blob.get("metadata") or {}).items()}
    if name.endswith("/") or "true" in (marks.get("hdi_isfolder"), marks.get("is_directory")):
        return {"name": name.rstrip("/"), "type": "directory", "size": 0}
    changes = {"etag": blob.etag.strip('"'), "last_modified": blob.last_modified}
    return {"name": name, "type": "file", "size": blob.size, **changes}
