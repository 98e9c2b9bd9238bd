"""S3 and the stores that speak its protocol, through s3fs."""

from collections.abc import Iterator, Mapping
from typing import Any

import fsspec

from airflow_torch.storage.failures import ExpiredError, RefusedError, class_names
from airflow_torch.storage.stores.generic import Info, Store
from airflow_torch.storage.stores.roles import ROLE, with_role

_DELETES_PER_CALL = 1000
# The long wait is ours. Nested retries would multiply it.
_CLIENT = {"max_pool_connections": 32, "retries": {"mode": "standard", "total_max_attempts": 2}}
_BAD_SETTINGS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_REFUSALS = ("InvalidToken", "InvalidTokenId", "InvalidBucketName", "AuthorizationHeaderMalformed", "400")
_STALE = ("ExpiredToken", "TokenRefreshRequired", "RequestTimeTooSkewed")


class S3Store(Store):
    def explain(self, error: Exception) -> Exception | None:
        cause: Any = error.__cause__
        code = (getattr(cause, "response", None) or {}).get("Error", {}).get("Code")
        if code == "NoSuchBucket" or (code == "404" and cause.operation_name == "HeadBucket"):
            return RefusedError(
                f"The bucket of {self.uri} does not exist. Create it, or check its name and the endpoint_url "
                "in storage_conn_id."
            )
        # MinIO forgets a temporary key once it has expired.
        if code in _STALE or (code == "InvalidAccessKeyId" and self.fs.token):
            return ExpiredError(
                f"The credentials for {self.uri} are out of date: {str(error).rstrip('.')}. Renew the "
                "session token in storage_conn_id, or give it a role_arn, whose keys are renewed as needed."
            )
        if code == "RequestTimeout":
            return None
        if code in _REFUSALS or _BAD_SETTINGS & class_names(error):
            return self._refused(error)
        return super().explain(error)

    def info(self, path: str) -> Info:
        try:
            return self.fs.info(path)
        except OSError as error:
            if isinstance(self.explain(error), RefusedError):
                # The reply to a HEAD has no body, so only a listing tells what is wrong.
                self.fs.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=_key(path), MaxKeys=1)
            raise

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

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        own = {"use_listings_cache": False, "config_kwargs": _CLIENT | options.get("config_kwargs", {})}
        options = {**options, **own}
        fs = fsspec.filesystem("s3", **(with_role(options) if ROLE in options else options))
        fs.retries = 1
        return fs, self.uri.partition("://")[2]

    @property
    def _bucket(self) -> str:
        return self.path.partition("/")[0]

    def _list(self, folder: str) -> list[Info]:
        return list(self._objects(folder, "/"))

    def _files(self, info: Info) -> Iterator[Info]:
        found = self._objects(info["name"], "") if info["type"] == "directory" else [info]
        return (file for file in found if not file["name"].endswith("/"))  # a console's mark for a folder

    def _objects(self, folder: str, delimiter: str) -> Iterator[Info]:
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
        for failure in self.fs.call_s3("delete_objects", Bucket=self._bucket, Delete=request).get(
            "Errors", ()
        ):
            kind = PermissionError if failure.get("Code") == "AccessDenied" else ConnectionError
            raise kind(f"{failure.get('Key')} was not deleted: {failure.get('Message')}")


def _key(path: str) -> str:
    return path.partition("/")[2]
