"""Chooses the credentials for a URI, so that they go only to the server that they are meant for."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, urlsplit

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.hosts import HOSTS, WEB, allowed_hosts, is_on_host, names_host
from airflow_torch.storage.location import Location, protocol_of

# The fsspec options of each protocol, and its HOSTS. It survives JSON, so it can travel to a node.
Credentials = Mapping[str, Mapping[str, Any]]

# The key for options that were given without a protocol.
ANY_PROTOCOL = "*"

_HADOOP = ("hdfs", "viewfs")
# Our own stores open these, and take "::" for part of a name.
_UNCHAINED = ("s3", "gcs", "abfs", *_HADOOP, *WEB)

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|pwd|token|credential|authorization|cookie|connection_?string|(?<![a-z])sas|"
    r"(key|-auth)$",
    re.I,
)
_IN_CONNECTION_STRING = re.compile(r"(?:AccountKey=|\bsig=)([^;&]+)", re.I)
# Masking a short value, or a word such as token="anon", would blot out ordinary text.
_SHORTEST_SECRET = 5
_NO_SECRETS = {"false", "google_default", "cloud", "cache", "browser"}


def locate(uri: str | os.PathLike[str], credentials: Credentials | None) -> Location:
    """A URI gets the options that are for its protocol and its server, and no others."""
    known, location = credentials or {}, Location.parse(uri)
    if location.is_local:
        return location
    protocol = protocol_of(location.uri)
    # A connection of type http may have an https host.
    keys = [key for key in (protocol, *(WEB if protocol in WEB else ()), ANY_PROTOCOL) if key in known]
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
    if not names_host(uri) and not is_any:
        return True
    if hosts and not names_host(uri):  # of the options without a protocol, only Azure's tell their store
        return protocol == "abfs" and any(protocol_of(host) == protocol for host in hosts)
    if hosts:
        return any(is_on_host(uri, host, None if is_any else key, options.get("port")) for host in hosts)
    if key not in (protocol, ANY_PROTOCOL):
        return False
    # Hadoop's settings hold no identity, and neither does a flag or a number.
    if not (secrets_in({key: options}) if protocol in _HADOOP else _has_text(options)):
        return True
    address = f"{protocol}://{urlsplit(uri).netloc.rpartition('@')[2]}"
    fix = f"set its host to {address}" if names_host(uri) else f'add "protocol": "{protocol}" to its extra'
    raise ConfigurationError(
        "The connection in storage_conn_id does not say which server its options are for, so they are not "
        f"sent to {location}. If they are for this one, {fix}; if not, give it their own host or protocol."
    )


def _has_text(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_text, value.values()))
    return not isinstance(value, int | float | None)


def secrets_in(credentials: Credentials | None) -> list[str]:
    """Each secret, as it is and as a URL or JSON would spell it. The longest come first."""
    found = {text for options in (credentials or {}).values() for text in _secrets(options)}
    forms = {
        form
        for text in found
        if len(text) >= _SHORTEST_SECRET and text.lower() not in _NO_SECRETS
        for form in (text, quote(text), quote(text, safe=""), quote_plus(text), json.dumps(text)[1:-1])
    }
    return sorted(forms, key=lambda form: (-len(form), form))


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name) and name != "key":  # that is S3's key id
            yield value
            yield from _IN_CONNECTION_STRING.findall(value)
