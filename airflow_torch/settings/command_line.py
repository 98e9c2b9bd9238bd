"""Reads a script's arguments by name, without knowing its parser."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

_OPTION = re.compile(r"--?([A-Za-z][\w./-]*)")
_ASSIGNMENT = re.compile(r"[-+]{0,2}([A-Za-z][\w./-]*)=(.*)", re.DOTALL)
_UNNAMED = "args"


def named_values(args: Iterable[Any]) -> Iterator[tuple[str, str | None]]:
    """`--lr 0.1`, `--lr=0.1` and `lr=0.1` as lr, and all else as `args`. An option comes first with None."""
    name, awaits_value = _UNNAMED, False
    for arg in map(str, args):
        value: str | None = arg
        if (assigned := _ASSIGNMENT.fullmatch(arg)) and (arg.startswith("-") or not awaits_value):
            yield assigned[1], assigned[2]
            name = _UNNAMED
        else:
            if option := _OPTION.fullmatch(arg):
                name, value = option[1], None
            yield name, value
        awaits_value = value is None


def named_arguments(args: Iterable[Any]) -> dict[str, str]:
    """With the values of one name joined, and a flag as true."""
    values: dict[str, list[str]] = {}
    for name, value in named_values(args):
        values.setdefault(name, []).extend([] if value is None else [value])
    return {name: " ".join(given) if given else "true" for name, given in values.items()}
