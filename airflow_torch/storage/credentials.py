"""Chooses the credentials for a URI, so that they go only to the server that they are meant for."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow_torch.errors import ConfigurationError
from airflow_torch.masking import secrets_in_options
from airflow_torch.storage.location import Location, protocol_of

# The fsspec options of each protocol, and its HOSTS. It survives JSON, so it can travel to a node.
Credentials = Mapping[str, Mapping[str, Any]]

# The key for options that were given without a protocol.
ANY_PROTOCOL = "*"

# Among a protocol's options, the addresses that they may go to, as `[scheme://]host[:port]`. Not fsspec's.
HOSTS = "hosts"

HTTP_PROTOCOLS = ("http", "https")
# Their URIs name a bucket or a repository, and the options or the client decide which server is asked.
_BUCKET_PROTOCOLS = {
    *("s3", "gcs", "oss", "oci", "ocilake", "tos", "tosfs", "lakefs", "webdav", "dbfs"),
    *("box", "dropbox", "gdrive", "gist", "github", "hf", "wandb", "memory"),
}
_PORTS = {"http": 80, "https": 443, "ftp": 21, "sftp": 22, "smb": 445, "hdfs": 8020, "webhdfs": 50070}
_UNENCRYPTED = ("http", "ftp", "webhdfs")
_ACCOUNT = re.compile(r"(?:AccountName=|https://(?=\w+\.blob\.core\.windows\.net))(\w+)", re.I)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HADOOP = ("hdfs", "viewfs")
# Our own stores open these, and take "::" for part of a name.
_UNCHAINED = ("s3", "gcs", "abfs", *_HADOOP, *HTTP_PROTOCOLS)


def locate(uri: str | os.PathLike[str], credentials: Credentials | None) -> Location:
    """A URI gets the options that are for its protocol and its server, and no others."""
    known, location = credentials or {}, Location.parse(uri)
    if location.is_local:
        return location
    protocol = protocol_of(location.uri)
    # A connection of type http may have an https host.
    keys = [
        key
        for key in (protocol, *(HTTP_PROTOCOLS if protocol in HTTP_PROTOCOLS else ()), ANY_PROTOCOL)
        if key in known
    ]
    options = next((known[key] for key in keys if _options_apply(location, key, known[key])), {})
    location = Location(location.uri, {name: value for name, value in options.items() if name != HOSTS})
    if known and protocol == "s3" and protocol not in known and not location.options:
        raise ConfigurationError(
            f"{location} is on S3, and the connection in storage_conn_id is for {' and '.join(known)}. "
            "Name one of type 'aws' there, or none to use each host's own identity. "
            "A database's connection goes in source_conn_id."
        )
    return location


def _options_apply(location: Location, key: str, options: Mapping[str, Any]) -> bool:
    uri, protocol = location.uri, protocol_of(location.uri)
    if "::" in uri and protocol not in _UNCHAINED:
        return False  # fsspec would hand them on to whatever the chain's other links name
    hosts, is_any = list(allowed_hosts(options)), key == ANY_PROTOCOL
    if not uri_names_host(uri) and not is_any:
        return True
    if hosts and not uri_names_host(uri):  # of the options without a protocol, only Azure's tell their store
        return protocol == "abfs" and any(protocol_of(host) == protocol for host in hosts)
    if hosts:
        return any(is_on_host(uri, host, None if is_any else key, options.get("port")) for host in hosts)
    if key not in (protocol, ANY_PROTOCOL):
        return False
    # Hadoop's settings hold no identity, and neither does a flag or a number.
    if not (secrets_in_options(options) if protocol in _HADOOP else _has_text(options)):
        return True
    address = f"{protocol}://{urlsplit(uri).netloc.rpartition('@')[2]}"
    fix = (
        f"set its host to {address}" if uri_names_host(uri) else f'add "protocol": "{protocol}" to its extra'
    )
    raise ConfigurationError(
        "The connection in storage_conn_id does not say which server its options are for, so they are not "
        f"sent to {location}. If they are for this one, {fix}; if not, give it their own host or protocol."
    )


def _has_text(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_text, value.values()))
    return not isinstance(value, int | float | None)


def uri_names_host(uri: str) -> bool:
    """Whether the URI chooses the server, and not the options."""
    protocol, authority = protocol_of(uri), urlsplit(uri).netloc
    if protocol == "abfs":
        return "." in authority  # an account's address; a container's name has no dot
    return protocol in HTTP_PROTOCOLS or (bool(authority) and protocol not in _BUCKET_PROTOCOLS)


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
