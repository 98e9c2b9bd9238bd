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

from airflow_torch.storage.retries import StoreRefusedError, class_names, http_status, is_transient
from airflow_torch.storage.stores.base import (
    ClientLibrary,
    FileInfo,
    FsspecStore,
    endpoint_options,
)

Result = TypeVar("Result")

# call_with_retries does the waiting. The client's own first pause is 15 s.
_NO_RETRIES = {"retry_total": 0}

# It logs the headers of every request and reply at the level INFO.
if not (_requests := logging.getLogger("azure.core.pipeline.policies.http_logging_policy")).level:
    _requests.setLevel(logging.WARNING)


class AzureStore(FsspecStore):
    library = ClientLibrary(module="adlfs", package="adlfs", extra="azure")

    def translate_error(self, error: Exception) -> Exception | None:
        if is_transient(error):
            return None
        reason = str(error).partition("\n")[0]
        if _is_missing_container(error):
            return StoreRefusedError(
                f"The container of {self.uri} does not exist. Create it, or check its name and the account "
                "in storage_conn_id."
            )
        if http_status(error) in (401, 403) or "ClientAuthenticationError" in class_names(error):
            return self._access_denied(reason)
        if "AzureError" in class_names(error):
            return OSError(errno.EIO, reason, self.uri)
        return super().translate_error(error)

    def info(self, path: str) -> FileInfo:
        async def has_any(container: Any, name: str) -> bool:
            blobs = container.list_blobs(_prefix(name), results_per_page=1, **_NO_RETRIES)
            return await anext(blobs, None) is not None or not name

        with suppress(FileNotFoundError):
            if "/" in path:
                return self._blob_info(path)
        if self._run(path, has_any):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", path)

    def put(self, file: Path, path: str) -> None:
        with file.open("rb") as stream:
            self._run(
                path,
                lambda client, name: client.upload_blob(
                    name, stream, overwrite=True, max_concurrency=4, **_NO_RETRIES
                ),
            )

    def remove_if_empty(self, folder: str) -> None:
        """With a hierarchical namespace a folder is a blob, which the store deletes only if it is empty."""
        if "/" in folder and self._blob_info(folder)["type"] == "directory":
            self._remove_file(folder)

    def deltalake_options(self) -> dict[str, Any]:
        """From adlfs's client, which has read the connection string and the environment."""
        fs, client = self.fs, self.fs.service_client
        endpoint, _, signature = client.url.partition("?")
        options = {"azure_storage_account_name": client.account_name}
        options |= endpoint_options("azure_storage_endpoint", endpoint.rstrip("/"))
        if key := getattr(client.credential, "account_key", None):
            return options | {"azure_storage_account_key": key}
        if signature:
            return options | {"azure_storage_sas_key": signature}
        if client.credential is None:
            return options | {"azure_skip_signature": True}
        return options | {
            "azure_client_id": fs.client_id or self.options.get("managed_identity_client_id"),
            "azure_client_secret": fs.client_secret,
            "azure_tenant_id": fs.tenant_id or self.options.get("workload_identity_tenant_id"),
        }

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        authority, _, path = self.uri.partition("://")[2].partition("/")
        container, mark, _ = authority.partition("@")
        is_account = not mark and "." in authority
        fs, _ = fsspec.core.url_to_fs(f"abfs://{authority}", **options)
        return fs, (path if is_account else f"{container}/{path}").rstrip("/")

    def _read(self, path: str, start: int | None, end: int | None) -> bytes:
        async def read(container: Any, name: str) -> bytes:
            offset, length = (start, None) if end is None else (start or 0, end - (start or 0))
            return await (await container.download_blob(name, offset, length, **_NO_RETRIES)).readall()

        return self._run(path, read)

    def _blob_info(self, path: str) -> FileInfo:
        return _info(
            self._run(
                path, lambda client, name: client.get_blob_client(name).get_blob_properties(**_NO_RETRIES)
            )
        )

    def _list(self, folder: str) -> list[FileInfo]:
        async def walk(container: Any, name: str) -> list[FileInfo]:
            return [
                _info(blob) async for blob in container.walk_blobs(_prefix(name), ["metadata"], **_NO_RETRIES)
            ]

        # A folder may be listed both as a blob and as a prefix.
        return list({(info["name"], info["type"]): info for info in self._run(folder, walk)}.values())

    def _copy(self, path: str, target: str) -> None:
        source = self.fs.service_client.get_blob_client(*path.split("/", 1)).url

        async def copy(container: Any, name: str) -> None:
            blob = container.get_blob_client(name)
            status = (await blob.start_copy_from_url(source, **_NO_RETRIES))["copy_status"]
            while status == "pending":  # a move must not delete the source before then
                await asyncio.sleep(0.5)
                status = (await blob.get_blob_properties(**_NO_RETRIES)).copy.status
            if status != "success":
                raise ConnectionError(f"The copy of {path} has {status}")

        self._run(target, copy)

    def _remove_file(self, path: str) -> None:
        self._run(path, lambda client, name: client.delete_blob(name, **_NO_RETRIES))

    def _remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self.remove_if_empty(folder)
        if "/" in folder and self.info_or_none(folder) is not None:
            self._remove_file(f"{folder}/")  # another tool's folder marker

    def _run(self, path: str, call: Callable[[Any, str], Awaitable[Result]]) -> Result:
        """`call` takes the container's client and the blob's name."""
        container, _, name = path.partition("/")
        try:
            return sync(self.fs.loop, call, self.fs.service_client.get_container_client(container), name)
        except Exception as error:
            if http_status(error) == 404 and not _is_missing_container(error):
                raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
            raise


def _is_missing_container(error: Exception) -> bool:
    return getattr(error, "error_code", None) == "ContainerNotFound"


def _prefix(name: str) -> str | None:
    return f"{name.rstrip('/')}/" if name else None


def _info(blob: Any) -> FileInfo:
    name = f"{blob.container}/{blob.name}"
    metadata = {key.lower(): value for key, value in (blob.get("metadata") or {}).items()}
    if name.endswith("/") or "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory")):
        return {"name": name.rstrip("/"), "type": "directory", "size": 0}
    changes = {"etag": blob.etag.strip('"'), "last_modified": blob.last_modified}
    return {"name": name, "type": "file", "size": blob.size, **changes}
