"""S3 and the stores that speak its protocol, through s3fs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.asyn import sync

from airflow_torch.storage.retries import ExpiredCredentialsError, StoreRefusedError, class_names
from airflow_torch.storage.stores.aws_roles import ROLE, with_role_session
from airflow_torch.storage.stores.base import (
    ClientLibrary,
    FileInfo,
    FsspecStore,
    endpoint_options,
)

_DELETES_PER_CALL = 1000
_PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
# call_with_retries does the waiting. Nested retries would multiply it.
_CLIENT_DEFAULTS = {"max_pool_connections": 32, "retries": {"mode": "standard", "total_max_attempts": 2}}
_BAD_SETTINGS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_DENIED_CODES = ("InvalidToken", "InvalidTokenId", "InvalidBucketName", "AuthorizationHeaderMalformed", "400")
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired", "RequestTimeTooSkewed")


class S3Store(FsspecStore):
    library = ClientLibrary(module="s3fs", package="s3fs", extra="s3")

    def translate_error(self, error: Exception) -> Exception | None:
        cause: Any = error.__cause__
        code = (getattr(cause, "response", None) or {}).get("Error", {}).get("Code")
        if code == "NoSuchBucket" or (code == "404" and cause.operation_name == "HeadBucket"):
            return StoreRefusedError(
                f"The bucket of {self.uri} does not exist. Create it, or check its name and the endpoint_url "
                "in storage_conn_id."
            )
        # MinIO forgets a temporary key once it has expired.
        if code in _EXPIRED_CODES or (code == "InvalidAccessKeyId" and self.fs.token):
            return ExpiredCredentialsError(
                f"The credentials for {self.uri} are out of date: {str(error).rstrip('.')}. Renew the "
                "session token in storage_conn_id, or give it a role_arn, whose keys are renewed as needed."
            )
        if code == "RequestTimeout":
            return None
        if code in _DENIED_CODES or _BAD_SETTINGS & class_names(error):
            return self._access_denied(error)
        return super().translate_error(error)

    def info(self, path: str) -> FileInfo:
        try:
            return self.fs.info(path)
        except OSError as error:
            if isinstance(self.translate_error(error), StoreRefusedError):
                # The reply to a HEAD has no body, so only a listing tells what is wrong.
                self.fs.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=_key(path), MaxKeys=1)
            raise

    def put(self, file: Path, path: str) -> None:
        """With s3fs's own sizes, an upload takes a gigabyte of memory."""
        part = max(_PART_BYTES, file.stat().st_size // _MOST_PARTS + 1)
        self.fs.put_file(str(file), path, chunksize=part, max_concurrency=4)

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        try:
            # One request, or a file that is being replaced could be read half old and half new.
            return self.fs.cat_file(path, start=start, end=end, max_concurrency=1)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                return b""  # as past the end of a local file
            raise

    def remove(self, path: str) -> None:
        """s3fs would take a name for a glob, and would not tell of a file that stays."""
        keys = [_key(info["name"]) for info in self._objects(path, "")]
        for start in range(0, len(keys), _DELETES_PER_CALL):
            self._delete(keys[start : start + _DELETES_PER_CALL])
        if not keys and _key(path):
            self.fs.call_s3("delete_object", Bucket=self._bucket, Key=_key(path))

    def deltalake_options(self) -> dict[str, Any]:
        """The keys come from s3fs's session, so a role, a profile or the host's identity works too."""
        fs, client = self.fs, self.fs.s3.meta
        is_amazon = urlsplit(client.endpoint_url).netloc.endswith(".amazonaws.com") and not fs.endpoint_url
        region = client.region_name
        if is_amazon:  # object_store does not follow S3 to a bucket's region
            with suppress(PermissionError):
                region = fs.call_s3("head_bucket", Bucket=self._bucket).get("BucketRegion", region)
        options = {
            "aws_region": "us-east-1" if region in (None, "aws-global") else region,
            "aws_request_payer": fs.requester_pays or None,
            "allow_invalid_certificates": fs.client_kwargs.get("verify") is False or None,
            **({} if is_amazon else endpoint_options("aws_endpoint_url", client.endpoint_url)),
        }
        if fs.anon:
            return options | {"aws_skip_signature": True}
        names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
        keys = (fs.key, fs.secret, fs.token) if fs.key else tuple(map(fs.client_kwargs.get, names))
        keys = keys if keys[0] else sync(fs.loop, _current_keys, fs.session)
        return options | dict(zip(names, keys, strict=True))

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        overrides = {
            "use_listings_cache": False,
            "config_kwargs": _CLIENT_DEFAULTS | options.get("config_kwargs", {}),
        }
        options = {**options, **overrides}
        fs = fsspec.filesystem("s3", **(with_role_session(options) if ROLE in options else options))
        fs.retries = 1  # s3fs has no argument for its own attempts
        return fs, self.uri.partition("://")[2]

    @property
    def _bucket(self) -> str:
        return self.path.partition("/")[0]

    def _list(self, folder: str) -> list[FileInfo]:
        return list(self._objects(folder, "/"))

    def _files_under(self, info: FileInfo) -> Iterator[FileInfo]:
        found = self._objects(info["name"], "") if info["type"] == "directory" else [info]
        return (file for file in found if not file["name"].endswith("/"))  # a web console's folder marker

    def _objects(self, folder: str, delimiter: str) -> Iterator[FileInfo]:
        request = {"Bucket": self._bucket, "Prefix": f"{_key(folder).rstrip('/')}/".lstrip("/")}
        request |= {"Delimiter": delimiter} if delimiter else {}
        while True:
            page = self.fs.call_s3("list_objects_v2", **request)
            for entry in page.get("CommonPrefixes", ()):
                yield {"name": f"{self._bucket}/{entry['Prefix'][:-1]}", "type": "directory", "size": 0}
            for entry in page.get("Contents", ()):
                yield entry | {
                    "name": f"{self._bucket}/{entry['Key']}",
                    "type": "file",
                    "size": entry["Size"],
                }
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _delete(self, keys: list[str]) -> None:
        request = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        reply = self.fs.call_s3("delete_objects", Bucket=self._bucket, Delete=request)
        for failure in reply.get("Errors", ()):
            kind = PermissionError if failure.get("Code") == "AccessDenied" else ConnectionError
            raise kind(f"{failure.get('Key')} was not deleted: {failure.get('Message')}")


def _key(path: str) -> str:
    return path.partition("/")[2]


async def _current_keys(session: Any) -> tuple[str, str, str | None]:
    if (credentials := await session.get_credentials()) is None:
        raise PermissionError("Unable to locate credentials")
    keys = await credentials.get_frozen_credentials()
    return keys.access_key, keys.secret_key, keys.token
