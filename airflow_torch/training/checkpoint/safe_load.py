"""Reads what `torch.save` wrote without running code from it: `weights_only=True`, and plain data besides."""

import argparse
import copy
import datetime
import decimal
import fractions
import io
import pathlib
import pickle
import random
import sys
import types
import uuid
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.serialization import get_safe_globals, get_unsafe_globals_in_checkpoint, safe_globals

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.rank.status import rank_status
from airflow_torch.training.checkpoint.references import fits_safetensors, leaves
from airflow_torch.training.checkpoint.shards import is_dtensor

_ADVICE = (
    "Keep tensors and plain values in its place, or vouch for a class of your own at the top of the script, "
    "with torch.serialization.add_safe_globals([TheClass])."
)


class UnloadableError(DamagedDataError):
    """Loading would run code."""

    def __init__(self, file: object, found: str) -> None:
        super().__init__(f"{file} cannot be loaded with weights_only=True: {found}. {_ADVICE}")
        self.found = found


def refusal_error(found: str) -> ConfigurationError:
    return ConfigurationError(
        f"This checkpoint is refused, since a resume runs no code from one and could not load it: {found}. "
        f"{_ADVICE}"
    )


def allow_plain_values() -> AbstractContextManager[None]:
    """In this block, `weights_only=True` takes numpy's values, dates, paths and the like."""
    already = set(get_safe_globals())
    return safe_globals([entry for entry in _plain_globals() if entry not in already])


def load(
    file: Any, *, name: str = "", unused: Container[str] = (), read: Callable[[], Any] | None = None
) -> Any:
    """`file` is mapped if `read` is not given, so only what is taken from it is ever in memory.

    :param name: what to call the content in an error
    :param unused: keys at the top that nothing reads. Any object may be there, and comes back empty
    :param read: loads the file with `weights_only=True`
    """
    read = read or partial(torch.load, file, map_location="cpu", weights_only=True, mmap=True)
    with allow_plain_values():
        try:
            return _Reader(file, []).run(read, name, unused)
        except pickle.UnpicklingError:
            unknown = sorted(set(_unknown_globals(file)) - {"collections.deque", "collections.defaultdict"})
        try:
            return _Reader(file, unknown).run(read, name, unused)
        except (pickle.UnpicklingError, TypeError, AttributeError, ValueError) as error:
            if isinstance(error, UnloadableError):
                raise
            what = ", ".join(unknown) or "a kind of object that torch cannot rebuild"
            raise UnloadableError(file, f"{name or 'it'} holds {what}") from error


def refuse_unloadable(name: str, state: Any) -> None:
    """Saves and loads it, but for its tensors."""
    if _is_simple(state):
        return
    tensors = (leaf for _, leaf in leaves(state) if isinstance(leaf, torch.Tensor))
    stream, blanks = io.BytesIO(), {id(one): 0 for one in tensors if is_dtensor(one) or fits_safetensors(one)}
    try:
        with rank_status.slow_io():
            torch.save(copy.deepcopy(state, blanks), stream)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise refusal_error(f"{name} cannot be stored ({error})") from None

    def read() -> Any:
        stream.seek(0)
        return torch.load(stream, map_location="cpu", weights_only=True)

    try:
        load(stream, name=name, read=read)
    except UnloadableError as error:
        raise refusal_error(error.found) from None


def _is_simple(value: Any) -> bool:
    """As a model's and an optimizer's states are. It spares training the wait for a trial."""
    if type(value) in (dict, OrderedDict):
        return all(map(_is_simple, value)) and all(map(_is_simple, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_simple, value))
    if isinstance(value, torch.Tensor):
        return is_dtensor(value) or fits_safetensors(value)
    return (
        value is None
        or type(value) in (bool, float, str)
        or (type(value) is int and value.bit_length() <= 64)
    )


def _unknown_globals(file: Any) -> list[str]:
    if isinstance(file, io.IOBase):
        file.seek(0)
    try:
        return get_unsafe_globals_in_checkpoint(file)
    except (pickle.UnpicklingError, ValueError, OSError):  # it is no file of `torch.save`'s usual form
        return []


class _Reader:
    """torch fills no deque or defaultdict, so a list or a dict stands in until the file has been read.

    Each of the `unknown` globals gives an empty object, which tells where in the state it was.
    """

    def __init__(self, file: Any, unknown: list[str]) -> None:
        self._file, self._unknown = file, unknown
        self._pending: dict[int, tuple[Any, Callable[[], Any]]] = {}  # each stand-in, and its maker
        self._empty: dict[int, tuple[Any, str]] = {}  # each empty object, and the global that it is for
        self._done: dict[int, tuple[Any, Any]] = {}

    def run(self, read: Callable[[], Any], name: str, unused: Container[str]) -> Any:
        makers: dict[str, Any] = {
            "collections.deque": self._deque,
            "collections.defaultdict": self._defaultdict,
        }
        makers |= {one: self._placeholder(one) for one in self._unknown}
        with safe_globals([(maker, one) for one, maker in makers.items()]):
            content = read()
        if not (self._pending or self._unknown):
            return content
        if unused:
            content |= {key: self._restore(value, key) for key, value in content.items() if key not in unused}
            return content
        content = self._restore(content, name)
        if self._unknown or self._pending.keys() - self._done.keys():
            raise pickle.UnpicklingError("It lies inside an object that cannot be searched.")
        return content

    def _deque(self, items: Any = (), maxlen: int | None = None) -> list[Any]:
        stand_in = list(items)
        self._pending[id(stand_in)] = stand_in, lambda: deque(stand_in, maxlen)
        return stand_in

    def _defaultdict(self, factory: Any = None) -> dict[Any, Any]:
        stand_in: dict[Any, Any] = {}
        self._pending[id(stand_in)] = stand_in, lambda: defaultdict(factory, stand_in)
        return stand_in

    def _placeholder(self, name: str) -> type:
        module, _, attribute = name.rpartition(".")
        real = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        bases = real.__mro__ if isinstance(real, type) else ()

        def new(kind: type, *_: Any) -> Any:
            # torch puts items only into these.
            empty: Any = OrderedDict() if dict in bases else [] if list in bases else object.__new__(kind)
            self._empty[id(empty)] = empty, f"a {name}"
            return empty

        placeholder = type(attribute, (), {"__new__": new, "__setstate__": lambda *_: None})
        self._empty[id(placeholder)] = placeholder, name
        return placeholder

    def _restore(self, value: Any, path: str) -> Any:
        key = id(value)
        if key in self._empty:
            raise UnloadableError(self._file, f"{path} is {self._empty[key][1]}")
        if key in self._done:
            return self._done[key][1]
        if isinstance(value, str | int | float | type | torch.Tensor):
            return value
        self._done[key] = value, value
        restored = self._restore_parts(value, path)
        if key in self._pending:
            restored = self._pending[key][1]()
            self._restore(getattr(restored, "default_factory", None), f"the default of {path}")
        self._done[key] = value, restored
        return restored

    def _restore_parts(self, value: Any, path: str) -> Any:
        if isinstance(value, dict):
            for name, item in list(value.items()):
                self._restore(name, f"a key of {path}")
                value[name] = self._restore(item, f"{path}[{name!r}]" if path else str(name))
        elif isinstance(value, list | tuple | set | frozenset):
            items = [self._restore(item, f"{path}[{index}]") for index, item in enumerate(value)]
            if isinstance(value, list):
                value[:] = items
            elif any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", type(value))(items)
        elif type(attributes := getattr(value, "__dict__", None)) is dict:
            self._restore(attributes, path)
        return value


@cache
def _plain_globals() -> list[Any]:
    """With their names, which keeps them apart from the entries that the script or a library makes."""
    generators = np.random.default_rng(0), np.random.RandomState(0), np.random.PCG64(0)
    rebuilt_by_numpy = (np.zeros(0), np.float64(0), np.random.SeedSequence(0), *generators)
    allowed: list[Any] = [
        *(bool, bytes, dict, float, frozenset, int, list, range, slice, str, tuple),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
        *(decimal.Decimal, fractions.Fraction, uuid.UUID, pathlib.PosixPath, pathlib.PurePosixPath),
        *(argparse.Namespace, types.SimpleNamespace, random.Random),
        *(torch.Generator, type(torch.__version__), np.ndarray, np.dtype),
        *(value.__reduce__()[0] for value in rebuilt_by_numpy),
        *(kind for scalar in set(np.sctypeDict.values()) for kind in (scalar, type(np.dtype(scalar)))),
        *(np.random.Generator, np.random.RandomState, np.random.SeedSequence),
        *np.random.BitGenerator.__subclasses__(),
    ]
    names = {f"{one.__module__}.{one.__qualname__}": one for one in allowed}
    # numpy 2 has renamed this module, and either may read what the other wrote.
    for old, new in (("numpy._core.", "numpy.core."), ("numpy.core.", "numpy._core.")):
        names |= {name.replace(old, new): one for name, one in names.items()}
    return [(one, name) for name, one in names.items()]
