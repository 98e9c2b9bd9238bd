"""Finds secrets and their encoded forms, and masks them in text and in nested data."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "***"
# Masking a shorter value would blot out ordinary text. Airflow's own default is the same.
_MIN_LENGTH = 5
_SECRET_WORDS = r"secret|passw|passphrase|credential|authorization|connection_?string"
# Among a store's or a database's options, any key or token is a secret.
_SECRET_OPTION = re.compile(rf"{_SECRET_WORDS}|pwd|token|cookie|(?<![a-z])sas|(key|-auth)$", re.I)
# In a model's code, `sort_key`, `tokenizer` and `eos_token` are not.
_SECRET_VARIABLE = re.compile(
    rf"{_SECRET_WORDS}|(?<![a-z])(pwd|pass|auth)$|"
    r"(api|access|account|private|signing|encryption|fernet)[_-]?key$|"
    r"(^|api|access|auth|hf|hub|bearer|refresh|session|security|sas|bot)[_-]?token$",
    re.I,
)
_IN_CONNECTION_STRING = re.compile(r"(?:AccountKey=|\bsig=)([^;&]+)", re.I)
_NOT_SECRETS = {"false", "google_default", "cloud", "cache", "browser"}  # as in token="cloud"
_RANDOM = re.compile(r"(?=.*[A-Za-z0-9+/]{16})[\w.+/=-]+")  # and not words that are joined
_WITH_DIGITS = r"(?=[\w.+/=-]*\d)[\w.+/=-]{16,}"  # as a UUID, and unlike a tokenizer's special tokens
_TOKEN = re.compile(_WITH_DIGITS)
_IN_HEADER = re.compile(rf"\b(Bearer +){_WITH_DIGITS}|\b(Authorization: *Basic +)[\w+/=]{{8,}}")
_AS_WEB_USER = re.compile(rf"(https?://)(?=[^/\s]*@){_WITH_DIGITS}(?=(:[^/\s@]*)?@)")
_WEB_ADDRESS = re.compile(r"https?://[^\s'\"]+")
_AFTER_HOOK = re.compile(r"[/.](web)?hooks?(b2)?[/.].*", re.I)  # as in Slack's, Discord's and those of Teams
_RANDOM_SEGMENT = re.compile(r"(?<=/)(?=[\w@-]*[A-Za-z0-9]{12})[\w@-]{20,}(?![\w@-]|\.\w)")
_IN_JSON = re.compile(r"""((["'])([\w-]{3,80})\2: *\2)((?:(?!\2).)+)""")
_IN_URI = re.compile(r"(://[^/\s:@'\"]*:)[^/\s'\"{]+(?=@)")
_ASSIGNED = re.compile(r"(?<![\w-])([\w-]{3,80})=([^\s&;,'\"]+)")
_SIGNATURE = re.compile(r"(^|-)sig(nature)?$", re.I)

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
        elif isinstance(value, str) and _SECRET_OPTION.search(name) and name != "key":  # that is S3's key id
            yield value
            yield from _IN_CONNECTION_STRING.findall(value)


class SecretFinder:
    """For what is stored for good. It goes by the known secrets, by the environment, and by names.

    :param redact: masks a text, as Airflow's masker does
    :param named: more values that, like the environment's, are secrets if their names say so
    """

    def __init__(
        self,
        known: Iterable[str] = (),
        redact: Callable[[str], str] = str,
        named: Iterable[tuple[str, str | None]] = (),
    ) -> None:
        pairs = [*os.environ.items(), *named]
        found = (value for name, value in pairs if value and self.is_named_secret(name, value))
        self._known = {*known, *encoded_forms(one for one in found if not is_too_short_for_secret(one))}
        self._mask, self._redact = text_masker(self._known), redact

    def is_named_secret(self, name: str, value: str) -> bool:
        if len(value) < _MIN_LENGTH or value.lower() in _NOT_SECRETS:
            return False
        if name.lower().endswith(("token", "key")) and _RANDOM.fullmatch(value):
            return True
        if name.lower().endswith("token") and _TOKEN.fullmatch(value):
            return True
        is_plain = value[0] + value[-1] in ("<>", "[]") or (value[0] == "/" and os.path.exists(value))  # noqa: PTH110
        return bool(_SECRET_VARIABLE.search(name.lstrip("-"))) and not is_plain

    def is_secret(self, name: str, value: str | bytes) -> bool:
        """Whether it is one, or holds one."""
        if isinstance(value, bytes):
            if len(value) > 10_000:  # as an array's
                return any(one.encode(errors="replace") in value for one in self._known)
            value = value.decode(errors="replace")
        return len(value) >= _MIN_LENGTH and (self.is_named_secret(name, value) or self.mask(value) != value)

    def mask(self, text: str) -> str:
        """Also a password, token or signature in a URI, a webhook, a header, JSON or after `=`."""

        def in_webhook(match: re.Match[str]) -> str:
            return _AFTER_HOOK.sub(lambda rest: _RANDOM_SEGMENT.sub(MASK, rest[0]), match[0])

        def assigned(match: re.Match[str]) -> str:
            name, value = match.groups()
            is_secret = self.is_named_secret(name, value) or _SIGNATURE.search(name)
            return f"{name}={MASK}" if is_secret else match[0]

        def in_json(match: re.Match[str]) -> str:
            return f"{match[1]}{MASK}" if self.is_named_secret(match[3], match[4]) else match[0]

        text = _IN_URI.sub(rf"\1{MASK}", self._redact(self._mask(text)))
        text = _IN_HEADER.sub(rf"\1\2{MASK}", _AS_WEB_USER.sub(rf"\1{MASK}", text))
        text = _WEB_ADDRESS.sub(in_webhook, text)
        return _ASSIGNED.sub(assigned, _IN_JSON.sub(in_json, text))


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
