"""Reads from a function's bytecode which globals and modules it uses."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any


def global_paths(code: CodeType) -> list[tuple[str, ...]]:
    """Each global that is read, with the attributes that follow it: `rules.LIMIT` is ("rules", "LIMIT")."""
    paths = []
    for steps in _instructions(code):
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                following = (steps[later] for later in range(index + 1, len(steps)))
                attributes = takewhile(lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"), following)
                paths.append((step.argval, *(attribute.argval for attribute in attributes)))
    return list(dict.fromkeys(paths))


def inner_imports(code: CodeType) -> list[tuple[str, tuple[str, ...], int]]:
    """The import statements in a function's body: module, names taken from it, and leading dots."""
    return [
        (step.argval, steps[index - 1].argval or (), steps[index - 2].argval)
        for steps in _instructions(code)
        for index, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]


def closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Those of this code, then of each function, class and comprehension inside it."""
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
