"""Dataset names by OpenLineage's conventions, which is how our graph joins those of other producers."""

import os
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from airflow_torch.hooks.secrets import redact_secrets
from airflow_torch.storage.credentials import HTTP_PROTOCOLS
from airflow_torch.storage.location import Location, protocol_of
from airflow_torch.storage.stores.base import has_wildcard

_BUCKET_SCHEMES = {"s3": "s3", "gcs": "gs"}
# At a path's end, or before a file's name. In /data/env=test/trips it is no partition.
_PARTITIONS = re.compile(r"((^|/)[^/=]+=[^/]*)+(/[^/]+\.[^/]+)?$")
_AZURE_ACCOUNT = re.compile(r"AccountName=([^;]+)", re.I)


class Name(NamedTuple):
    namespace: str
    name: str


def location_name(location: Location) -> Name:
    """Without the login and the query of a URL, which may be secrets."""
    if location.is_local:
        return Name("file", location.uri)
    protocol, rest = protocol_of(location.uri), location.uri.partition("://")[2]
    if protocol in HTTP_PROTOCOLS:
        rest = redact_secrets(re.split("[?#]", rest)[0])  # the provider masks all but names
    authority, _, path = rest.partition("/")
    if protocol in ("abfs", "wasb", "wasbs"):
        return _azure_name(protocol, authority, path, location.options)
    host = authority.rpartition("@")[2]
    if protocol in _BUCKET_SCHEMES:
        return Name(f"{_BUCKET_SCHEMES[protocol]}://{host}", path or "/")
    return Name(f"{protocol}://{host}", f"/{path}")


def source_name(location: Location) -> Name:
    """A glob or a `name=value` partition is a part of a dataset, and may be another one each day."""
    namespace, name = location_name(location)
    if protocol_of(location.uri) in HTTP_PROTOCOLS:  # it names one file
        return Name(namespace, name)
    fixed = "/".join(takewhile(lambda part: not has_wildcard(part), name.split("/")))
    return Name(namespace, _PARTITIONS.sub("", fixed) or "/")


def _azure_name(protocol: str, authority: str, path: str, options: Mapping[str, Any]) -> Name:
    container, mark, host = authority.partition("@")
    if not mark and "." in authority:
        host, (container, _, path) = authority, path.partition("/")
    in_text = _AZURE_ACCOUNT.search(str(options.get("connection_string")))
    by_default = options.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
    account, _, domain = (host or (in_text[1] if in_text else by_default)).partition(".")
    server = f"{container}@{account}.dfs.{domain.partition('.')[2] or 'core.windows.net'}"
    server = server if account else container
    return (
        Name(f"abfss://{server}", f"/{path}")
        if protocol == "abfs"
        else Name(f"wasbs://{server}", path or "/")
    )
