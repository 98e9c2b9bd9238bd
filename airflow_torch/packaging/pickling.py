"""Serialises the user's functions for processes that have no Airflow and no DAG folder."""

import ast
import copy
import functools
import inspect
import io
import linecache
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from airflow_torch.errors import ConfigurationError
from airflow_torch.packaging.bytecode import closure_values, global_paths
from airflow_torch.packaging.definitions import Definition, NoSourceError, early_names
from airflow_torch.packaging.imports import import_roots, is_user_module

# cloudpickle keeps one list of by-value modules for the whole process.
_REGISTRY_LOCK = threading.RLock()
_MOST_CARRIED_BYTES = 1 << 20
_CACHED_FUNCTION = type(functools.cache(len))


def dumps(value: Any, *, code: Path | None = None) -> bytes:
    """The user's functions and classes travel by value, except those in `code`, which is shipped whole."""
    with by_value(code) as modules:
        try:
            return _pickle(value, modules)
        except Exception as error:
            path, part = _find_unpicklable(value, modules)
            raise ConfigurationError(
                f"Cannot send your code to the workers: {', '.join(path) or 'it'} is a "
                f"{type(part).__name__}, which cannot travel ({error}). Create it inside the function, "
                "pass a plain value as an argument, or keep it in a module of the folder named by `code`."
            ) from error


def definitions_in(call: functools.partial[Any], *, code: Path | None) -> list[Definition]:
    """Of the classes and functions that travel by value, so that a rank can store them with a model."""
    found: dict[int, Definition] = {}
    met: list[Any] = []
    with by_value(code) as modules:

        def can_travel(value: Any) -> bool:
            inside: list[Any] = []
            with suppress(Exception):
                if len(_pickle(value, modules, inside)) <= _MOST_CARRIED_BYTES:
                    met.extend(inside)
                    return True
            return False

        with suppress(Exception):  # `dumps` explains it
            _pickle(call, modules, met)
        for defined in (one for one in met if id(one) not in found):  # the list grows meanwhile
            with suppress(NoSourceError, SyntaxError):
                definition = Definition.of(defined)
                node: Any = copy.copy(definition.node)
                if defined is inspect.unwrap(call.func):
                    node.decorator_list = []  # they hold the task's arguments
                # cloudpickle takes the globals of a function's body, but not those of a signature or class.
                classes = (one for one in ast.walk(node) if isinstance(one, ast.ClassDef))
                early = [name for one in (node, *classes) for name in early_names(one)]
                values = definition.values(early)
                carried = {
                    name: values[name] for name in early if name in values and can_travel(values[name])
                }
                found[id(defined)] = replace(definition, node=node, carried_values=carried)
    return list(found.values())


def loads(content: bytes) -> Any:
    """Call it inside `importable(code)`. It runs code, so `content` must come from `dumps`."""
    try:
        return pickle.loads(content)
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"Your code needs the module {error.name!r}, which {sys.executable} cannot import. "
            "Install it on every node, or put it in the folder named by `code`."
        ) from error


class _Pickler(cloudpickle.Pickler):
    by_value: frozenset[str]
    definitions: list[Any]  # the user's classes and functions that it has met

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type | FunctionType | ModuleType):
            module = value.__name__ if issubclass(kind, ModuleType) else value.__module__
            if str(module).partition(".")[0] == "airflow":
                raise pickle.PicklingError("the workers have no Airflow")
            if module in self.by_value and not issubclass(kind, ModuleType):
                self.definitions.append(value)
        # These two would go by name, or take a lock with them.
        if kind is _CACHED_FUNCTION and value.__module__ in self.by_value:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is CodeType:
            return _code_in_file, (*self.dispatch_table[kind](value), value.co_filename, _lines(value))
        return super().reducer_override(value)


def _lines(code: CodeType) -> dict[int, str]:
    """Its own source by line number, and nothing else of the file."""
    last = max((end for _, end, _, _ in code.co_positions() if end), default=0)
    numbers = range(code.co_firstlineno, last + 1)
    return {number: line for number in numbers if (line := linecache.getline(code.co_filename, number))}


def _code_in_file(
    build: Callable[..., CodeType], arguments: tuple[Any, ...], file: str, own_lines: dict[int, str]
) -> CodeType:
    """For tracebacks. cloudpickle drops the file's name, and the file may be absent here, or be edited."""
    if own_lines:
        known = dict(enumerate(linecache.getlines(file), start=1)) | own_lines
        lines = [known.get(number, "\n") for number in range(1, max(known) + 1)]
        linecache.cache[file] = (0, None, lines, file)  # with no time, it is never checked against the disk
    return build(*arguments).replace(co_filename=file)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def _pickle(value: Any, by_value: frozenset[str] = frozenset(), met: list[Any] | None = None) -> bytes:
    """Outside `dumps`, only what cannot be imported here goes by value."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.by_value, pickler.definitions = by_value, [] if met is None else met
    pickler.dump(value)
    return stream.getvalue()


@contextmanager
def by_value(code: Path | None, pickler: ModuleType = cloudpickle) -> Iterator[frozenset[str]]:
    """`pickler` is a copy of cloudpickle. Yields the modules that go by value in the block."""
    with _REGISTRY_LOCK:
        users = set(filter(is_user_module, {name.partition(".")[0] for name in list(sys.modules)}))
        modules = {
            name: module
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in users and type(module) is ModuleType and module.__name__ == name
            if not _is_shipped(module, code)
        }
        added = [modules[name] for name in modules.keys() - pickler.list_registry_pickle_by_value()]
        for module in added:
            pickler.register_pickle_by_value(module)
        try:
            yield frozenset(modules)
        finally:
            for module in added:
                pickler.unregister_pickle_by_value(module)


def _is_shipped(module: ModuleType, code: Path | None) -> bool:
    """Whether a node that has `code` finds this module under the same name."""
    if code is None or module.__name__ == "__main__":
        return False
    places = vars(module).get("__path__") or [str(vars(module).get("__file__")).removesuffix(".py")]
    paths = [root.joinpath(*module.__name__.split(".")) for root in import_roots(code)]
    shipped = {path.resolve() for path in paths if path.is_relative_to(Path(code).absolute())}
    return any(Path(place).resolve() in shipped for place in places)


def _find_unpicklable(value: Any, modules: frozenset[str]) -> tuple[list[str], Any]:
    """Follow the parts that fail, down to one that fails by itself."""
    path, seen = [], {id(value)}
    while True:
        for label, part in _parts(value):
            if id(part) not in seen and _fails(part, modules):
                seen.add(id(part))
                path += [label] if label else []
                value = part
                break
        else:
            return path, value


def _fails(value: Any, modules: frozenset[str]) -> bool:
    try:
        _pickle(value, modules)
    except Exception:
        return True
    return False


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        used = [path[0] for path in global_paths(value.__code__) if path[0] in value.__globals__]
        owner = f"of {value.__name__}()"
        return [
            *((f"the global {name!r} {owner}", value.__globals__[name]) for name in used),
            *((f"the variable {name!r} {owner}", part) for name, part in closure_values(value).items()),
            (f"a default {owner}", (value.__defaults__, value.__kwdefaults__)),
            (f"an annotation {owner}", value.__annotations__),
        ]
    if isinstance(value, functools.partial):
        return [("", value.func), ("", value.args), ("", value.keywords)]
    if isinstance(value, MethodType):
        return [("", value.__func__), ("", value.__self__)]
    if isinstance(value, dict):
        return [(f"the entry {key!r}", part) for key, part in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [("", part) for part in value]
    return _attributes(value)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    owner = value if isinstance(value, type | ModuleType) else type(value)
    module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    attributes = getattr(value, "__dict__", {}).items()
    if module.startswith("airflow_torch."):
        return [("", part) for _, part in attributes]
    if not is_user_module(module):
        return []
    named = [(f"{owner.__name__}.{name}", part) for name, part in attributes if name != "__builtins__"]
    return [*named, ("", owner)]


def send_by_value() -> None:
    """Let code that arrived by value go on to spawned processes, such as a DataLoader's workers.

    multiprocessing sends classes and functions by name, and no process on a node can import a DAG file.
    Only what it would have refused is affected.
    """
    setattr(ForkingPickler, "reducer_override", _reduce_for_spawn)  # noqa: B010


def _reduce_for_spawn(_: ForkingPickler, value: Any) -> Any:
    if issubclass(type(value), type | FunctionType) and not _is_importable(value):
        return _load_in_spawned, (_pickle(value),)
    return NotImplemented


def _load_in_spawned(content: bytes) -> Any:
    send_by_value()  # a worker may send an instance back
    return loads(content)


def _is_importable(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value
