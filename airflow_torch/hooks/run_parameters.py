"""A training's arguments as names and texts, without secrets, for the tab and MLflow to compare runs by."""

from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from itertools import islice
from pathlib import PurePath
from typing import Any

from airflow_torch.hooks.secrets import find_argument_secrets, redact_secrets, secret_values
from airflow_torch.masking import MASK, SecretFinder

_MOST_PARAMETERS = 500
_TEXT_LENGTH = 500  # the most that every version of MLflow takes
_SEARCHED_LENGTH = 50_000  # past the end of any secret that begins in what is kept
_PLAIN = str | int | float | None | date | timedelta | PurePath


def as_parameters(arguments: Mapping[str, Any], env: Mapping[str, Any]) -> dict[str, str]:
    """A secret is known by its content, by its name, or by being one of `env`'s."""
    named = islice(_flatten(arguments, ""), _MOST_PARAMETERS)
    texts = [(name, text[:_SEARCHED_LENGTH]) for name, text in named]
    in_env = secret_values({name: str(value) for name, value in env.items()}, [])
    secrets = SecretFinder([*in_env, *find_argument_secrets(texts)], redact_secrets)
    parameters = {}
    for name, text in texts:
        is_secret = any(secrets.is_named_secret(part, text) for part in name.split("."))
        parameters[secrets.mask(name)] = MASK if is_secret else secrets.mask(text)[:_TEXT_LENGTH]
    return parameters


def _flatten(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Of an object only the type, since its text may hold anything."""
    if isinstance(value, _PLAIN):
        yield name, str(value)
    elif isinstance(value, list | tuple) and all(isinstance(item, _PLAIN) for item in value):
        yield name, f"[{', '.join(map(str, value[:_TEXT_LENGTH]))}]"
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, type(value).__name__
