"""Finds secrets and their encoded forms, and masks them in text and in nested data."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "***"
# Masking a shorter value would blot out ordinary text. Airflow's own default is the same.
_MIN_LENGTH = 5
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|pwd|token|credential|authorization|cookie|connection_?string|(?<![a-z])sas|"
    r"(key|-auth)$",
    re.I,
)
_IN_CONNECTION_STRING = re.compile(r"(?:AccountKey=|\bsig=)([^;&]+)", re.I)
_NOT_SECRETS = {"false", "google_default", "cloud", "cache", "browser"}  # as in token="cloud"

_Change = Callable[[Any, str], Any]


def encoded_forms(secrets: Iterable[str]) -> list[str]:
    """Each as it is, and as a URL or JSON would spell it."""
    found: set[str] = set()
    for text in secrets:
        raw = text.encode(errors="surrogateescape")  # an environment may hold any bytes
        found |= {text, quote(raw), quote(raw, safe=""), quote_plus(raw), json.dumps(text)[1:-1]}
    return sorted(form for form in found if len(form) >= _MIN_LENGTH)


def is_too_short_for_secret(value: str) -> bool:
    """Whether a value that Airflow suspects only for its name, as MAX_TOKENS=10000, is no secret."""
    return len(value) < 8


def secrets_in_options(options: Mapping[str, Any] | None) -> list[str]:
    """The encoded forms of the values, at any depth, whose names say that they are secret."""
    return encoded_forms(text for text in _secret_options(options or {}) if text.lower() not in _NOT_SECRETS)


def _secret_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name) and name != "key":  # that is S3's key id
            yield value
            yield from _IN_CONNECTION_STRING.findall(value)


def text_masker(secrets: Iterable[str]) -> Callable[[str], str]:
    longest_first = sorted(secrets, key=len, reverse=True)  # one may hold another

    def mask(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, MASK)
        return text

    return mask


def mask_data(value: Any, mask: Callable[[str], str], *, keys_under: str | None = None) -> Any:
    """Masks each text. Keys are masked too below the path `keys_under`, such as ".a.b", or "" for all."""

    def mask_keys(mapping: dict[Any, Any], path: str) -> dict[Any, Any]:
        if keys_under is None or not path.startswith(keys_under):
            return mapping
        masked: dict[Any, Any] = {}
        for key, item in mapping.items():
            name = mask(key) if isinstance(key, str) else key
            while name != key and (name in masked or name in mapping):  # so that no entry is lost
                name = f"{name} ({len(masked) + 1})"
            masked[name] = item
        return masked

    return map_nested(value, lambda item, _: mask(item) if isinstance(item, str) else item, reshape=mask_keys)


def map_nested(value: Any, change: _Change, path: str = "", *, reshape: _Change | None = None) -> Any:
    """`change` gets each item of the nested lists and dicts, and `reshape` each dict, with its path."""
    if type(value) is dict:
        items = (reshape(value, path) if reshape else value).items()
        return {key: map_nested(item, change, f"{path}.{key}", reshape=reshape) for key, item in items}
    if type(value) in (list, tuple):
        return type(value)(map_nested(item, change, path, reshape=reshape) for item in value)
    return change(value, path)
