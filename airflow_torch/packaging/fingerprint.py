"""Names the user's code by what it does, for reuse keys and for the record of a model's transform.

A fingerprint is the same in every process and wherever the code stands in its file. Where in doubt it
differs: that costs a rebuild, while a false match would serve stale data.
"""

import copyreg
import functools
import hashlib
import json
import logging
import os
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from airflow_torch.errors import AirflowTorchError
from airflow_torch.packaging.bytecode import closure_values, global_paths, inner_imports
from airflow_torch.packaging.code_folder import code_files
from airflow_torch.packaging.imports import is_user_module, is_users_import
from airflow_torch.storage.hashing import digest

log = logging.getLogger(__name__)

_LITERALS = (type(None), bool, float, complex, str, type(...), type(NotImplemented))
_CLASS_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__module__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
}


class FingerprintError(AirflowTorchError):
    """The code holds a value whose content cannot be read, such as a lock or an open connection."""


def fingerprint_code(value: Any, *, run_imports: bool = True) -> str:
    """Cover a function, class or piece of data, and all of the user's code and data that it reaches.

    Installed packages count by name and version. What the code reads as it runs (files, the
    environment, the clock) is not covered. The user's modules that a function imports in its body are
    imported here, so call it inside `importable(code)`; without `run_imports` they are not covered.
    """
    try:
        return _Hasher(ChainMap(), [], run_imports).digest((sys.version_info[:2], value))
    except RecursionError:
        raise FingerprintError("it holds a value that is nested too deeply") from None


def fingerprint_for_reuse(name: str, value: Any) -> str | None:
    """As `fingerprint_code`, or None with a warning that names the argument."""
    try:
        return fingerprint_code(value)
    except FingerprintError as error:
        log.warning("This dataset will not be reused, since a change of %s could go unseen: %s.", name, error)
        return None


def fingerprint_kwargs(kwargs: Mapping[str, Any]) -> str | None:
    """Models keep this to compare with later, so its values must never change. None if it cannot be told."""
    # `fingerprint_code` also changes with Python's version, so plain data does without it.
    with suppress(TypeError, ValueError, RecursionError):
        return digest(json.dumps(dict(kwargs), sort_keys=True))
    with suppress(FingerprintError):
        return fingerprint_code(sorted(kwargs.items()), run_imports=False)
    return None


def fingerprint_folder(path: str | os.PathLike[str]) -> str:
    """Cover the names and content of a folder's files."""
    return digest(
        [[file.relative_to(path).as_posix(), _file_digest(file)] for file in code_files(Path(path))]
    )


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class _Named:
    """A value with the name that an error should give it."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value


class _Hasher:
    def __init__(self, seen: ChainMap[int, tuple[int, Any]], path: list[str], run_imports: bool) -> None:
        self._hash = hashlib.sha256()
        self._seen = seen  # holds each object too, so that its id is not given to another
        self._count = 0
        self._path = path
        self._run_imports = run_imports

    def digest(self, value: Any) -> str:
        self._add(value)
        return self._hash.hexdigest()[:32]

    def _write(self, tag: str, content: bytes = b"") -> None:
        self._hash.update(f"{tag}:{len(content)}:".encode())
        self._hash.update(content)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _LITERALS or kind is int:
            self._write(kind.__name__, (hex(value) if kind is int else ascii(value)).encode())
        elif kind in (bytes, bytearray, memoryview):
            self._write(kind.__name__, bytes(value))
        elif kind is _Named:
            self._path.append(value.name)
            self._add((value.name, value.value))
            self._path.pop()
        elif kind is tuple:
            self._write(f"tuple of {len(value)}")
            for item in value:
                self._add(item)
        elif kind in (set, frozenset):
            # Their order differs between processes, so no item may see what another has visited.
            items = sorted(
                _Hasher(self._seen.new_child(), self._path, self._run_imports).digest(item) for item in value
            )
            self._write(kind.__name__, "".join(items).encode())
        elif id(value) in self._seen:
            self._write(f"seen as {self._seen[id(value)][0]}")
        else:
            self._count += 1
            self._seen[id(value)] = ((len(self._seen.maps) << 48) + self._count, value)
            self._write("object")
            self._add(self._parts(value))

    def _parts(self, value: Any) -> tuple[Any, ...]:
        try:
            return _parts(value, self._run_imports)
        except RecursionError:
            raise
        except Exception as error:
            where = " -> ".join(self._path) or "a value"
            raise FingerprintError(
                f"{where} holds a {type(value).__name__}, whose content cannot be read ({error})"
            ) from error


def _parts(value: Any, run_imports: bool) -> tuple[Any, ...]:
    """What an object is made of."""
    kind = type(value)
    if kind is list:
        return "list", *value
    if kind in (dict, MappingProxyType):
        return "dict", *value.items()
    if kind is FunctionType:
        return "function", _function(value, run_imports)
    for base, describe in _DESCRIBERS:
        if issubclass(kind, base):
            return base.__name__, describe(value)
    if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
        content = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
        return "array", str(value.dtype), value.shape, content
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return "tensor", value.numpy(force=True)
    if (pandas := sys.modules.get("pandas")) and kind is pandas.DataFrame:
        columns = (value.columns, value.index, *(column for _, column in value.items()))
        return "frame", value.columns.names, value.index.names, value.attrs, *map(_pandas_values, columns)
    return "instance", _instance(value)


def _pandas_values(column: Any) -> tuple[Any, ...]:
    """Not its recipe, which also tells how it is laid out in memory."""
    is_numpy = isinstance(column.dtype, sys.modules["numpy"].dtype)
    return column.dtype, column.to_numpy() if is_numpy else column.tolist()


def _function(function: FunctionType, run_imports: bool) -> tuple[Any, ...]:
    captured = tuple(_Named(*item) for item in closure_values(function).items())
    state = (function.__defaults__, function.__kwdefaults__, captured, function.__dict__)
    # Not `__module__`: a library's decorator copies that from the function that it wraps.
    home = function.__globals__.get("__name__") or "__main__"
    if is_user_module(home):
        imported = tuple(_imported(function)) if run_imports else ()
        return function.__code__, state, tuple(_used_globals(function)), imported
    name = function.__code__.co_qualname
    is_exported = getattr(sys.modules.get(function.__module__), function.__name__, None) is function
    if "<locals>" not in name or (is_exported and not is_user_module(function.__module__)):
        return _library(home), name, function.__qualname__
    return _library(home), name, state


def _used_globals(function: FunctionType) -> Iterator[_Named]:
    for name, *attributes in global_paths(function.__code__):
        if name not in function.__globals__ or name == "__name__":
            continue
        value = function.__globals__[name]
        # Of the user's modules, take only what is used.
        for attribute in attributes:
            if not (
                type(value) is ModuleType and is_user_module(value.__name__) and attribute in vars(value)
            ):
                break
            name, value = f"{name}.{attribute}", vars(value)[attribute]
        yield _Named(name, value)


def _imported(function: FunctionType) -> Iterator[_Named]:
    for name, taken, level in inner_imports(function.__code__):
        if level or is_users_import(name.partition(".")[0]):
            module = __import__(name, function.__globals__, None, taken, level)
            if not taken or "*" in taken:
                yield _Named(name, module)
            yield from (_Named(f"{name}.{item}", getattr(module, item, None)) for item in taken)


def _code(code: CodeType) -> tuple[Any, ...]:
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    return signature, code.co_varnames, code.co_names, code.co_consts, code.co_code, code.co_exceptiontable


def _class(cls: type) -> tuple[Any, ...]:
    # The types that Cython makes for its functions lie in no real module.
    if not isinstance(cls.__module__, str) or cls.__module__.startswith("_cython_"):
        return (cls.__qualname__,)
    if not is_user_module(cls.__module__):
        return _library(cls.__module__), cls.__qualname__
    members = (_Named(name, member) for name, member in vars(cls).items() if name not in _CLASS_BOOKKEEPING)
    return cls.__name__, type(cls), cls.__bases__, *members


def _module(module: ModuleType) -> tuple[Any, ...]:
    if not is_user_module(module.__name__):
        return _library(module.__name__)
    return tuple(_Named(name, value) for name, value in sorted(vars(module).items()) if name[:2] != "__")


def _library(module: str) -> tuple[str, str]:
    package = sys.modules.get(module.partition(".")[0])
    return module, str(getattr(package, "__dict__", {}).get("__version__"))


def _instance(value: Any) -> tuple[Any, ...]:
    """The recipe that `copy` would follow, walked as data: a pickle's bytes differ between processes."""
    reducer = copyreg.dispatch_table.get(type(value))
    recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return recipe, type(value), getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    return *recipe[:3], *(tuple(items or ()) for items in recipe[3:5])


_DESCRIBERS: tuple[tuple[type, Any], ...] = (
    (CodeType, _code),
    (type, _class),
    (ModuleType, _module),
    (MethodType, lambda method: (method.__func__, method.__self__)),
    (staticmethod, lambda method: method.__func__),
    (classmethod, lambda method: method.__func__),
    (property, lambda attribute: (attribute.fget, attribute.fset, attribute.fdel)),
    (functools.cached_property, lambda attribute: attribute.func),
)
