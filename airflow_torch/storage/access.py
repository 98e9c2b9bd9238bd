"""Which credentials open which URI, and which of them must never be printed."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location, protocol_of

# The fsspec options of each protocol. It survives JSON, so it can travel to a node.
Credentials = Mapping[str, Mapping[str, Any]]

# The key for options that were given without a protocol.
ANY_PROTOCOL = "*"

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|pwd|token|credential|authorization|connection_?string|(?<![a-z])sas|key$", re.I
)
# Masking a short value, or a word such as token="anon", would blot out ordinary text.
_SHORTEST_SECRET = 5
_NO_SECRETS = {"false", "google_default", "cloud", "cache", "browser"}


def locate(uri: str | os.PathLike[str], credentials: Credentials | None) -> Location:
    """A URI gets the options of its own protocol, and no others."""
    known, protocol = credentials or {}, protocol_of(os.fspath(uri))
    location = Location.parse(uri, known.get(protocol, known.get(ANY_PROTOCOL)))
    if known and protocol == "s3" and protocol not in known and not location.options:
        raise ConfigurationError(
            f"{location} is on S3, and the connection in storage_conn_id is for {' and '.join(known)}. "
            "Name one of type 'aws' there, or none to use each host's own identity. "
            "A database's connection goes in source_conn_id."
        )
    return location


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
