"""A vocabulary's ids, for values of the type that it was fitted on, or of another."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from airflow_torch.datasets.columns.missing import MISSING
from airflow_torch.errors import DataError

_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FRACTION = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?")
_LARGEST_FRACTION = 2**23  # of a float32


class Ids(dict[Any, int]):
    @classmethod
    def of(cls, values: list[Any], first: int = 0) -> "Ids":
        return cls((value, number) for number, value in enumerate(values, first))

    def find(self, value: Any, unknown: int, null: int) -> int:
        return self[value] if value in self else self._respelt(value, unknown, null)

    def _respelt(self, value: Any, unknown: int, null: int) -> int:
        """For a value that is no key. One CSV file gives the number 7 where another gave the text "7"."""
        if not self or (self._types == {type(value)} and not isinstance(value, float)):
            return unknown
        if (meaning := _meaning(value)) is not None:
            return self._by_meaning.get(meaning, unknown)
        if value.strip() in MISSING:
            return null
        if str in self._types:
            return unknown
        raise DataError(f"it was fitted on values like {next(iter(self))!r}, and found {value!r}. Cast it.")

    def lacks(self, value: Any) -> bool:
        """Whether it is neither among the values, in any spelling, nor a null."""
        try:
            return self.find(value, unknown=-1, null=0) == -1
        except DataError:  # the first text among numbers
            return True

    @cached_property
    def _types(self) -> set[type]:
        """Several, where values were appended after the column's type had changed."""
        return set(map(type, self))

    @cached_property
    def _by_meaning(self) -> dict[float | None, int]:
        """Of "007" and "7", the shorter wins."""
        return {_meaning(value): self[value] for value in sorted(self, key=lambda value: -len(str(value)))}


def _meaning(value: str | float) -> float | None:
    """The number or boolean that it stands for, if any."""
    if isinstance(value, str):
        text = value.strip().lower()
        if _INTEGER.fullmatch(text):
            return int(text)
        return (
            _meaning(float(text)) if _FRACTION.fullmatch(text) else {"true": True, "false": False}.get(text)
        )
    # A float32's 0.1 is 0.10000000149 as a double.
    is_single = (
        isinstance(value, float) and abs(value) < _LARGEST_FRACTION and float(np.float32(value)) == value
    )
    return float(str(np.float32(value))) if is_single else value
