"""Whether a URI leads to a server that a connection's options are meant for."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow_torch.storage.location import protocol_of

# Among a protocol's options, the addresses that they may go to, as `[scheme://]host[:port]`. Not fsspec's.
HOSTS = "hosts"

WEB = ("http", "https")
# Their URIs name a bucket or a repository, and the options or the client decide which server is asked.
_BUCKET_PROTOCOLS = {
    *("s3", "gcs", "oss", "oci", "ocilake", "tos", "tosfs", "lakefs", "webdav", "dbfs"),
    *("box", "dropbox", "gdrive", "gist", "github", "hf", "wandb", "memory"),
}
_PORTS = {"http": 80, "https": 443, "ftp": 21, "sftp": 22, "smb": 445, "hdfs": 8020, "webhdfs": 50070}
_UNENCRYPTED = ("http", "ftp", "webhdfs")
_ACCOUNT = re.compile(r"(?:AccountName=|https://(?=\w+\.blob\.core\.windows\.net))(\w+)", re.I)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def names_host(uri: str) -> bool:
    """Whether the URI chooses the server, and not the options."""
    protocol, authority = protocol_of(uri), urlsplit(uri).netloc
    if protocol == "abfs":
        return "." in authority  # an account's address; a container's name has no dot
    return protocol in WEB or (bool(authority) and protocol not in _BUCKET_PROTOCOLS)


def allowed_hosts(options: Mapping[str, Any]) -> Iterator[str]:
    """Those that were listed, and those that fsspec's own options name."""
    yield from options.get(HOSTS, ())
    if host := options.get("host"):
        yield f"{host}:{options['port']}" if options.get("port") else host
    if host := options.get("account_host"):
        yield f"abfs://{host}"
    named = _ACCOUNT.search(str(options.get("connection_string", "")))
    if account := options.get("account_name") or (named and named[1]):
        yield from (f"abfs://{account}.{service}.core.windows.net" for service in ("dfs", "blob"))


def is_on_host(uri: str, host: str, protocol: str | None, port: Any = None) -> bool:
    """`protocol` is the connection's, if it has one. `port` is the options', for an address without one."""
    scheme = protocol_of(uri)
    requested, allowed = urlsplit(uri), urlsplit(host if "://" in host else f"//{host}")
    if allowed.scheme:
        is_right_scheme = scheme == protocol_of(host)
    else:  # nothing goes over the network in the clear unless the connection says so
        is_loopback = protocol is None and allowed.hostname in _LOOPBACK
        is_right_scheme = scheme == protocol or scheme not in _UNENCRYPTED or is_loopback
    default_port = str(port or _PORTS.get(scheme))
    try:
        is_right_port = str(requested.port or default_port) == str(allowed.port or default_port)
    except ValueError:
        return False
    return is_right_scheme and is_right_port and requested.hostname == allowed.hostname
