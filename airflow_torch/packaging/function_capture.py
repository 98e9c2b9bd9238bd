"""Makes a `StoredFunction`: the source of a function, and of the user's code and data that it reaches.

No file is stored or run as a whole, so a script's training and a DAG's imports stay behind.
"""

import base64
import inspect
import io
import json
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from airflow_torch.masking import SecretFinder
from airflow_torch.packaging.bundle import NEEDS_AIRFLOW
from airflow_torch.packaging.definitions import Definition, NoSourceError
from airflow_torch.packaging.imports import is_user_module
from airflow_torch.packaging.standalone import Standalone, Use, array_size, is_literal
from airflow_torch.packaging.stored_function import StoredFunction, Value

MOST_BYTES = 16 << 20
# Its functions are stored as the user's are, so that a model never depends on our private names.
_BUILDERS = "airflow_torch.inference.builders"
_WHOLE: frozenset[Use] = frozenset({()})
_TOO_LARGE = f"it takes over {MOST_BYTES >> 20} MiB; make large data a buffer of the model"
_SECRET = "it holds a secret"


class _UnstorableError(Exception):
    """Its text never holds a value."""


def capture_function(
    function: Callable[..., Any], kwargs: Mapping[str, Any], secrets: SecretFinder
) -> StoredFunction:
    """It never fails: see the result's `gaps`. The user's modules that the code imports are imported here."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        return _Capture(secrets).run(name, function, kwargs)
    except (_UnstorableError, NoSourceError) as error:
        return StoredFunction(name, problem=str(error))
    except (Exception, SystemExit) as error:  # an import or a property of the user's may raise anything
        return StoredFunction(name, problem=secrets.mask(f"reading its code raised {error!r}")[:500])


class _Capture:
    def __init__(self, secrets: SecretFinder) -> None:
        self.secrets = secrets
        self.packages: set[str] = set()
        self._found: list[tuple[Any, Definition]] = []  # with the object, which decorators may have made
        self._scopes: list[dict[str, Value]] = []
        self._scope_numbers: dict[int, int] = {}  # by the id of a module's globals, or of a definition
        self._uses: defaultdict[tuple[int, str], set[Use]] = defaultdict(set)

    def run(self, name: str, function: Any, kwargs: Mapping[str, Any]) -> StoredFunction:
        entry = self.value("", function)
        arguments = {key: self._value_or_reason(key, value, _WHOLE) for key, value in kwargs.items()}
        definitions = [self._define(*found) for found in self._found]  # which adds to the list
        if len(json.dumps([entry, arguments, definitions, self._scopes])) > MOST_BYTES:
            raise _UnstorableError(_TOO_LARGE)
        packages = sorted(self.packages - sys.stdlib_module_names)
        return StoredFunction(name, entry, arguments, definitions, self._scopes, packages)

    def value(self, name: str, value: Any, uses: Set[Use] = _WHOLE) -> Value:
        """Of a module, of settings and of a dict, only the parts that `uses` name."""
        if reference := self.reference(value, uses):
            return reference
        if parts := _used_parts(value, uses):
            kind, values = parts
            return {kind: {key: self.value(key, *used) for key, used in values.items()}}
        if self.is_secret(name, value):
            raise _UnstorableError(_SECRET)
        if type(value) is dict and not is_literal(value) and all(type(key) is str for key in value):
            return {"items": {key: self.value(key, item) for key, item in value.items()}}
        pickler = _Pickler(self)
        content = pickler.content_of(value)  # of a literal too, as that finds the secrets in it
        if is_literal(value):
            return {"literal": repr(value)}
        return {"pickle": base64.b64encode(content).decode(), "parts": pickler.parts}

    def is_secret(self, name: str, value: Any) -> bool:
        """A name also speaks for the texts directly under it, as in auth=(user, password)."""
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        )
        if isinstance(value, str | bytes):
            return self.secrets.is_secret(name, value)
        return any(isinstance(item, str) and self.secrets.is_named_secret(name, item) for item in items)

    def reference(self, value: Any, uses: Set[Use] = _WHOLE) -> Value | None:
        """For a module, a class or a function, but for those that pickle can name or take apart."""
        if value is os.environ:
            return {"import": "os", "path": ["environ"]}
        if isinstance(value, ModuleType):
            return self._module(value, uses)
        if not callable(value) or inspect.ismethod(value):
            return None
        if defined := _users_definition(value):
            if not any(value is known for known, _ in self._found):
                self._found.append((value, Definition.of(defined)))
            return {"definition": next(n for n, (known, _) in enumerate(self._found) if known is value)}
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if not (isinstance(module, str) and isinstance(name, str) and hasattr(value, "__qualname__")):
            return None
        if is_user_module(module):
            raise _UnstorableError(f"{name} is not made by a def or class statement of its own")
        self._note_import(module)
        # The shortest name is the public one, which outlasts a library's versions.
        homes = (module.rsplit(".", cut)[0] for cut in range(module.count("."), -1, -1))
        home = next((one for one in homes if getattr(sys.modules.get(one), name, None) is value), None)
        return {"import": home, "path": [name]} if home else None

    def _module(self, module: ModuleType, uses: Set[Use]) -> Value:
        name = module.__name__
        if not is_user_module(name):
            self._note_import(name)
            # `import a.b` binds only `a`.
            paths = (".".join([name, *(key for _, key in use[:n])]) for use in uses for n in range(1, 4))
            below = sorted({path for path in paths if path != name and path in sys.modules})
            return {"import": name, **({"submodules": below} if below else {})}
        parts = {
            key: (getattr(module, key), rest)
            for key, rest in _next_steps(uses).items()
            if hasattr(module, key)
        }
        if () in uses:  # as in getattr(models, name)
            parts |= {key: (one, set(_WHOLE)) for key, one in vars(module).items() if _users_definition(one)}
        return {"attributes": {key: self.value(key, *used) for key, used in parts.items()}}

    def _note_import(self, module: str) -> None:
        package, *below = module.split(".")
        if package == "airflow" or (package == "airflow_torch" and NEEDS_AIRFLOW.intersection(below[:1])):
            raise _UnstorableError("it needs Airflow")
        self.packages.add(package)

    def _define(self, value: Any, definition: Definition) -> dict[str, Any]:
        code = Standalone(
            definition, is_decorated=value is not definition.defined, may_inline=self._may_inline
        )
        if any(self.secrets.is_secret(*text) for text in code.texts):
            raise _UnstorableError(f"the source of {code.name} holds a secret")
        if code.undefined:
            raise _UnstorableError(
                f"{code.name} was defined with {code.undefined[0]}, a variable that is gone; define it at "
                "the top of a file"
            )
        self.packages |= code.packages
        # Those of one module share their globals, unless they have names of their own.
        has_own = any(definition.globals.get(name, self) is not one for name, one in code.values.items())
        number = self._scope_numbers.setdefault(
            id(definition if has_own else definition.globals), len(self._scopes)
        )
        if number == len(self._scopes):
            self._scopes.append({})
        for name, one in code.values.items():
            if name == "__file__":
                self._scopes[number][name] = {"left_out": "the files beside the code are not stored"}
            elif not name.startswith("__") or not name.endswith("__"):
                self._uses[number, name] |= code.uses[name]
                stored = self._scopes[number][name] = self._value_or_reason(
                    name, one, self._uses[number, name]
                )
                if "left_out" in stored and name in code.early:
                    raise _UnstorableError(f"{code.name} is defined with {name}, and {stored['left_out']}")
        return {"name": code.name, "file": Path(definition.file).name, "scope": number, "source": code.source}

    def _value_or_reason(self, name: str, value: Any, uses: Set[Use]) -> Value:
        """The model may never need it, as when only a method for training does."""
        try:
            return self.value(name, value, uses)
        except (_UnstorableError, NoSourceError) as error:
            return {"left_out": str(error)}

    def _may_inline(self, name: str, value: Any) -> bool:
        return "literal" in self._value_or_reason(name, value, _WHOLE)


class _Pickler(pickle.Pickler):
    """It sees each object inside a value. Classes and functions become `parts`, so it holds no bytecode."""

    def __init__(self, capture: _Capture) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, protocol=4)
        self._capture = capture
        self.parts: list[Value] = []

    def content_of(self, value: Any) -> bytes:
        try:
            self.dump(value)
        except (_UnstorableError, NoSourceError):
            raise
        except Exception as error:
            raise _UnstorableError(f"a {type(value).__name__} cannot be stored") from error
        return self._stream.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        is_secret = self._capture.is_secret
        if self._stream.tell() + _size(value) > MOST_BYTES:
            raise _UnstorableError(_TOO_LARGE)
        if isinstance(value, str | bytes):
            if is_secret("", value):
                raise _UnstorableError(_SECRET)
        elif isinstance(value, dict):
            if any(is_secret(str(key), item) for key, item in value.items()):
                raise _UnstorableError(_SECRET)
        elif reference := self._capture.reference(value):
            if reference not in self.parts:
                self.parts.append(reference)
            return self.parts.index(reference)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, TypeVar):  # it would go by its name in the user's module
            return TypeVar, (value.__name__,)
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor and not value.is_cpu:
            return value.cpu().__reduce_ex__(4)  # the model may be served without a GPU
        return NotImplemented


def _size(value: Any) -> int:
    """Of an array, before it is copied."""
    return len(value) if isinstance(value, str | bytes) else array_size(value)


def _users_definition(value: Any) -> Any:
    """The class or function whose statement, with its decorators, makes this. None for a library's."""
    if isinstance(value, type):
        return value if is_user_module(str(value.__module__)) else None
    if not callable(value) or inspect.ismethod(value):
        return None
    is_wrapper = (inner := inspect.unwrap(value)) is not value and _is_users_function(inner)
    if is_wrapper and getattr(Definition.of(inner).node, "decorator_list", None):
        return inner
    return value if _is_users_function(value) else None


def _is_users_function(value: Any) -> bool:
    home = isinstance(value, FunctionType) and (value.__globals__.get("__name__") or "__main__")
    return bool(home) and (home == _BUILDERS or is_user_module(str(home)))


def _next_steps(uses: Set[Use]) -> dict[str, set[Use]]:
    steps = defaultdict(set)
    for use in sorted(filter(None, uses)):
        steps[use[0][1]].add(use[1:])
    return steps


def _used_parts(value: Any, uses: Set[Use]) -> tuple[str, dict[str, Any]] | None:
    """None if the value is needed whole. A script's `args` may also hold a password."""
    if () in uses:
        return None
    kinds, steps = {use[0][0] for use in uses}, _next_steps(uses)
    if kinds == {"["} and type(value) is dict:
        return "items", {key: (value[key], rest) for key, rest in steps.items() if key in value}
    if kinds == {"."} and all(hasattr(value, key) for key in steps):
        parts = {key: (getattr(value, key), rest) for key, rest in steps.items()}
        if not any(getattr(part, "__self__", None) is value for part, _ in parts.values()):
            return "attributes", parts
    return None
