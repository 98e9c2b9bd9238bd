"""A user's function or class as JSON, which outlasts its file and its Python, and how it is loaded.

definitions   the source of each class and function, and the scope that it runs in
scopes        for each, the value of every outer name that its definitions use
function      the value to call, and `kwargs` those to call it with

A value has one of the keys that `_Loader.value` reads. `function_capture.py` writes all this.
"""

import __future__

import ast
import base64
import builtins
import importlib
import io
import linecache
import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from types import ModuleType, SimpleNamespace
from typing import Any

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.settings.functions import user_code_error
from airflow_torch.storage.hashing import digest

Value = dict[str, Any]
MODULE_PREFIX = "airflow_torch_stored_"

_LOCK = threading.RLock()
_loaded: dict[str, "_Loader"] = {}  # by digest


@dataclass(frozen=True)
class StoredFunction:
    """Plain data. Only `load` runs any of it."""

    name: str
    function: Value | None = field(default=None, repr=False)
    kwargs: dict[str, Value] = field(default_factory=dict, repr=False)
    definitions: list[dict[str, Any]] = field(default_factory=list, repr=False)
    scopes: list[dict[str, Value]] = field(default_factory=list, repr=False)
    packages: list[str] = field(default_factory=list)  # that it imports
    problem: str | None = None  # why there is no `function`

    @property
    def digest(self) -> str:
        return digest([self.function, self.kwargs, self.definitions, self.scopes])

    def gaps(self, role: str) -> list[str]:
        """A sentence for each thing that could not be stored. `role` is "build", for example."""
        subject = f"The model's {role}, {self.name},"
        if self.function is None:
            return [f"{subject} is not stored: {self.problem}. Whoever loads the model must pass {role}."]
        cures = [(self.kwargs, f"Whoever loads the model must pass it in {role}_kwargs.")]
        cures += [(scope, "A call that needs it will fail.") for scope in self.scopes]
        return [
            f"{subject} is stored without {name}: {value['left_out']}. {cure}"
            for values, cure in cures
            for name, value in values.items()
            if "left_out" in value
        ]

    def check(self, role: str, kwargs: Mapping[str, Any] | None = None) -> None:
        """Whether `load` has all that it needs."""
        if self.function is None:
            raise ConfigurationError(
                f"The model's {role}, {self.name}, could not be stored with it: {self.problem}. Pass {role}."
            )
        for name, value in self.kwargs.items():
            if "left_out" in value and name not in (kwargs or {}):
                raise ConfigurationError(
                    f"The model's {role}, {self.name}, was stored without its argument {name!r}: "
                    f"{value['left_out']}. Pass it in {role}_kwargs."
                )

    def load(
        self, role: str, kwargs: Mapping[str, Any] | None = None
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Runs the stored code. Returns the function, and its stored kwargs with these laid over them."""
        self.check(role, kwargs)
        given, key = dict(kwargs or {}), self.digest
        try:
            with _LOCK:
                if key not in _loaded:
                    _loaded[key] = _Loader(self, f"{MODULE_PREFIX}{key}")
                value = _loaded[key].value
                stored = {name: value(one) for name, one in self.kwargs.items() if name not in given}
                return value(self.function or {}), stored | given
        except ModuleNotFoundError as error:
            raise ConfigurationError(
                f"The model's {role}, {self.name}, needs the module {error.name!r}, which {sys.executable} "
                "cannot import. Install it; `airflow-torch inspect` lists the versions that training had."
            ) from None
        except AirflowTorchError:
            raise
        except Exception as error:
            raise user_code_error(f"Loading the model's {role}, {self.name},", error) from None


class _NotDefinedYetError(Exception):
    pass


class _Loader:
    """Each scope is a module under a name of its own, so that the code of two models never meets."""

    def __init__(self, stored: StoredFunction, name: str) -> None:
        self._definitions = stored.definitions
        self._made: dict[int, Any] = {}
        self._unbound = [dict(scope) for scope in stored.scopes]
        self._modules = [_new_module(f"{name}_{index}", scope) for index, scope in enumerate(self._unbound)]
        while self._bind() or self._define_next():
            pass

    def value(self, stored: Value) -> Any:
        match stored:
            case {"literal": text}:
                return ast.literal_eval(text)
            case {"import": module}:
                for submodule in stored.get("submodules", ()):
                    importlib.import_module(submodule)
                return reduce(getattr, stored.get("path", ()), importlib.import_module(module))
            case {"definition": index}:
                if index not in self._made:
                    raise _NotDefinedYetError
                return self._made[index]
            case {"attributes": parts}:
                return SimpleNamespace(**self.value({"items": parts}))
            case {"items": parts}:
                return {name: self.value(part) for name, part in parts.items()}
        return _Unpickler(stored["pickle"], list(map(self.value, stored["parts"]))).load()

    def _bind(self) -> bool:
        """Give its value to each name that can have it by now. Returns whether there was one."""
        before = sum(map(len, self._unbound))
        for module, unbound in zip(self._modules, self._unbound, strict=True):
            for name, stored in list(unbound.items()):
                with suppress(_NotDefinedYetError):
                    if "items" in stored:
                        vars(module)[name].update(self.value(stored))
                    elif "left_out" not in stored:
                        vars(module)[name] = self.value(stored)
                    del unbound[name]
        return sum(map(len, self._unbound)) < before

    def _define_next(self) -> bool:
        """Classes may name each other, so one is made as soon as its bases and decorators are there."""
        waiting = [index for index in range(len(self._definitions)) if index not in self._made]
        failure = None
        for index in reversed(waiting):  # what a definition uses was found after it
            definition, made = self._definitions[index], dict[str, Any]()
            module, source = self._modules[definition["scope"]], definition["source"]
            file = f"{module.__name__}/{index}/{definition['file']}"
            linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)  # for tracebacks
            flags = __future__.annotations.compiler_flag
            try:
                exec(compile(source, file, "exec", flags, dont_inherit=True), vars(module), made)
            except NameError as error:
                failure = error
                continue
            self._made[index] = made[definition["name"]]
            if definition["name"] not in self._unbound[definition["scope"]]:  # where pickle looks for it
                vars(module).setdefault(definition["name"], self._made[index])
            return True
        if failure:
            raise failure
        return False


def _new_module(name: str, scope: Mapping[str, Value]) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    # A class's decorator may add it to a dict, which therefore exists before its items.
    vars(module).update({name: {} for name, value in scope.items() if "items" in value})
    if reasons := {name: value["left_out"] for name, value in scope.items() if "left_out" in value}:
        vars(module)["__builtins__"] = _Builtins(reasons)
    return module


class _Builtins(dict[str, Any]):
    """Python looks here last, so this is where a name that was left out can say why."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in reasons})
        self._reasons = reasons

    def __missing__(self, name: str) -> Any:
        if name not in self._reasons:
            raise KeyError(name)
        raise ConfigurationError(
            f"The model's code uses {name}, which was not stored with it: {self._reasons[name]}. "
            "Pass the function yourself, as build or transform."
        )


class _Unpickler(pickle.Unpickler):
    """`parts` are the user's classes and functions that the value refers to."""

    def __init__(self, content: str, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(base64.b64decode(content)))
        self._parts = parts

    def persistent_load(self, index: int) -> Any:
        return self._parts[index]
