"""A training's arguments as names and texts, without secrets, for MLflow to compare runs by."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from itertools import islice
from pathlib import PurePath
from typing import Any

from airflow_torch.hooks.secrets import redact_secrets, secret_values
from airflow_torch.masking import MASK, SecretFinder

_MOST_PARAMETERS = 500
_TEXT_LENGTH = 500  # the most that every version of MLflow takes
_OPTION = re.compile(r"--?([A-Za-z][\w./-]*)")
_ASSIGNMENT = re.compile(r"[-+]{0,2}([A-Za-z][\w./-]*)=(.*)", re.DOTALL)
_PLAIN = str | int | float | None | date | timedelta | PurePath


def named_arguments(args: Sequence[Any]) -> dict[str, str]:
    """`--lr 0.1`, `--lr=0.1` and `lr=0.1` as lr, a flag as true, and all else as `args`."""
    values: dict[str, list[str]] = {}
    name = "args"
    for arg in map(str, args):
        awaits_value = values.get(name) == []
        if (assigned := _ASSIGNMENT.fullmatch(arg)) and (arg.startswith("-") or not awaits_value):
            values.setdefault(assigned[1], []).append(assigned[2])
            name = "args"
        elif option := _OPTION.fullmatch(arg):
            values.setdefault(name := option[1], [])
        else:
            values.setdefault(name, []).append(arg)
    return {name: " ".join(given) if given else "true" for name, given in values.items()}


def as_parameters(arguments: Mapping[str, Any], env: Mapping[str, Any]) -> dict[str, str]:
    """A secret is known by its content, by its name, or by being one of `env`'s."""
    secrets = SecretFinder(
        secret_values({name: str(value) for name, value in env.items()}, []), redact_secrets
    )
    parameters = {}
    for name, text in islice(_flatten(arguments, ""), _MOST_PARAMETERS):
        is_secret = any(secrets.is_named_secret(part, text) for part in name.split("."))
        parameters[secrets.mask(name)] = MASK if is_secret else secrets.mask(text)[:_TEXT_LENGTH]
    return parameters


def _flatten(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Of an object only the type, since its text may hold anything."""
    if isinstance(value, _PLAIN):
        yield name, str(value)
    elif isinstance(value, list | tuple) and all(isinstance(item, _PLAIN) for item in value):
        yield name, f"[{', '.join(map(str, value))}]"
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, type(value).__name__
