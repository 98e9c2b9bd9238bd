"""Rewrites a class's or a function's statement to run without its file, and tells what it uses."""

import ast
import builtins
import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import resolve_name
from typing import Any

from airflow_torch.packaging.definitions import (
    Definition,
    Function,
    early_names,
    first_line,
    outer_names,
    own_functions,
)
from airflow_torch.packaging.imports import is_users_import

# What follows a name where it is used: `config.sizes["a"]` has ((".", "sizes"), ("[", "a")).
Use = tuple[tuple[str, str], ...]
_LITERALS = (type(None), bool, int, str, bytes)
_MOST_ARRAY_BYTES = (
    4 << 20
)  # a larger default or attribute is computed again, so that its class can be stored


class Standalone:
    """`may_inline` says whether a value of that name may be written into the source."""

    def __init__(
        self, definition: Definition, *, is_decorated: bool, may_inline: Callable[[str, Any], bool]
    ) -> None:
        self._definition, self._may_inline = definition, may_inline
        self.packages: set[str] = set()  # the installed ones that it imports by itself
        self._imported: dict[str, Any] = {}  # the user's modules, and what it takes from them
        self._aliases: dict[str, str] = {}
        node: Any = copy.deepcopy(definition.node)
        if isinstance(node, ast.ClassDef):
            self._inline_attributes(node)
        elif not is_decorated:  # what they have made of it is stored by itself
            node.decorator_list = []
        self._inline_defaults(node)
        for inner in list(ast.walk(node)):
            self._simplify(inner)
        self.name: str = getattr(node, "name", "function")
        self.source = ast.unparse(node) if hasattr(node, "name") else f"function = {ast.unparse(node)}"
        self.texts = list(_texts(node))
        self.early = early_names(node)
        known, uses = definition.values(self.early) | self._imported, _uses(node)
        self.values = {name: known[name] for name in outer_names(node) if name in known}
        self.uses = {name: uses[self._aliases.get(name, name)] or {()} for name in self.values}
        self.undefined = _missing(node, known)

    def _simplify(self, node: Any) -> None:
        if isinstance(node, ast.arg):
            node.annotation = None  # or it would bring its classes along
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.returns = None
        docstring = isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node)
        if docstring and not self._may_inline("", docstring):  # an example may look like a secret
            node.body[0] = ast.Pass()
        for block in ("body", "orelse", "finalbody"):
            if isinstance(statements := getattr(node, block, None), list):
                setattr(node, block, [new for one in statements for new in self._without_user_imports(one)])

    def _without_user_imports(self, statement: ast.stmt) -> list[ast.stmt]:
        """An import of the user's own module becomes an assignment from an outer name."""
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            return [statement]
        statements: list[ast.stmt] = []
        for alias in statement.names:
            is_from, module = isinstance(statement, ast.ImportFrom), alias.name
            if isinstance(statement, ast.ImportFrom):
                module = "." * statement.level + (statement.module or "")
            if (package := module.partition(".")[0]) and not is_users_import(package):
                self.packages.add(package)
                statements.append(single := copy.copy(statement))
                single.names = [alias]
                continue
            module = resolve_name(module, self._definition.globals.get("__package__"))
            if is_from:
                value = getattr(__import__(module, fromlist=[alias.name]), alias.name)
            else:
                value = import_module(module) if alias.asname else __import__(module)
            name = alias.asname or alias.name.partition(".")[0]
            outer = f"_imported_{len(self._imported)}_{name}"
            self._imported[outer], self._aliases[outer] = value, name
            statements += ast.parse(f"{name} = {outer}").body
        return statements

    def _inline_defaults(self, node: ast.AST) -> None:
        """As they were computed, which may have been from the environment or from a variable that is gone."""
        functions = {one.__code__.co_firstlineno: one for one in own_functions(self._definition.defined)}
        if isinstance(node, ast.ClassDef):
            methods = [one for one in node.body if isinstance(one, Function)]
            pairs = [(one, functions[first_line(one)]) for one in methods if first_line(one) in functions]
        else:
            pairs = [(node, self._definition.defined)]  # type: ignore[list-item]
        for one, function in pairs:
            given, values = one.args, function.__defaults__ or ()
            if len(values) == len(given.defaults):
                names = [*given.posonlyargs, *given.args][::-1][: len(values)][::-1]
                given.defaults = list(map(self._literal, (a.arg for a in names), values, given.defaults))
            named = function.__kwdefaults__ or {}
            given.kw_defaults = [
                self._literal(a.arg, named[a.arg], default) if a.arg in named else default
                for a, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
            ]

    def _inline_attributes(self, node: ast.ClassDef) -> None:
        """As they are now: a script may have set one after the class was made."""
        members = {k: v for k, v in vars(self._definition.defined).items() if not k.startswith("_")}
        for statement in node.body:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                target = ast.unparse(statement).partition(" ")[0].removesuffix(":")
                is_field = ast.unparse(statement.value).partition("(")[0].lower().endswith("field")
                if target in members and not is_field and len(getattr(statement, "targets", "1")) == 1:
                    statement.value = self._literal(target, members[target], statement.value)
        bound, own = _bound(node), own_functions(self._definition.defined)
        for name, value in members.items():
            if name not in bound and (literal := self._literal(name, value, None)):
                node.body += ast.parse(f"{name} = {ast.unparse(literal)}").body
            elif inspect.isfunction(value) and _is_patch(value, own, self._definition.globals):
                self._imported[outer := f"_patched_{name}"] = value
                node.body += ast.parse(f"{name} = {outer}").body

    def _literal(self, name: str, value: Any, otherwise: Any) -> Any:
        if 0 < array_size(value) <= _MOST_ARRAY_BYTES:  # it may have been drawn at random
            self._imported[outer := f"_array_{len(self._imported)}_{name}"] = value
            return ast.Name(outer, ast.Load())
        fits = is_literal(value) and self._may_inline(name, value)
        return ast.parse(repr(value), mode="eval").body if fits else otherwise


def is_literal(value: Any, depth: int = 0) -> bool:
    """Whether `ast.literal_eval` makes it again from its `repr`."""
    kind = type(value)
    if kind in (list, tuple, dict) and depth < 20:
        return all(is_literal(item, depth + 1) for item in (value.items() if kind is dict else value))
    return kind in _LITERALS or (kind is float and value - value == 0)


def array_size(value: Any) -> int:
    """In bytes, of numpy's or torch's. 0 for any other value."""
    kind = type(value)
    return (
        value.nbytes
        if kind.__module__.partition(".")[0] in ("numpy", "torch") and hasattr(kind, "nbytes")
        else 0
    )


def _is_patch(function: Any, own: list[Any], namespace: dict[str, Any]) -> bool:
    """Whether a member is a function of the class's file that was written outside the class."""
    is_wrapper = inspect.unwrap(function) in own or function.__closure__
    return not is_wrapper and function.__globals__ is namespace and function.__code__.co_filename[0] != "<"


def _bound(node: ast.AST) -> set[str]:
    """The names that the bodies of its classes bind."""
    names = set()
    for statement in (one for cls in ast.walk(node) if isinstance(cls, ast.ClassDef) for one in cls.body):
        inner = [statement] if isinstance(statement, Function) else ast.walk(statement)
        for one in inner:
            if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store):
                names.add(one.id)
            elif isinstance(one, ast.FunctionDef | ast.ClassDef | ast.alias):
                names.add(getattr(one, "asname", None) or one.name)
    return names


def _missing(node: ast.AST, known: dict[str, Any]) -> list[str]:
    """The early names that have no value. An annotation is never evaluated, so it needs none."""
    bare = copy.deepcopy(node)
    for one in ast.walk(bare):
        if isinstance(one, ast.AnnAssign):
            one.annotation = ast.Constant(None)
    there = {*known, *_bound(node), *vars(builtins), "__annotations__"}
    return [name for name in early_names(bare) if name not in there]


def _texts(node: ast.AST) -> Iterator[tuple[str, str | bytes]]:
    """Each that is written in it, also with the name that it is assigned to or passed by."""
    for one in ast.walk(node):
        pairs: Any = []
        match one:
            case ast.Constant():
                pairs = [("", one)]
            case ast.keyword(arg=str() as name) | ast.AnnAssign(target=ast.Name(id=name)):
                pairs = [(name, one.value)]
            case ast.Assign():
                pairs = [(ast.unparse(one.targets[0]).rpartition(".")[2], one.value)]
            case ast.Dict():
                pairs = zip((str(getattr(key, "value", "")) for key in one.keys), one.values, strict=True)
            case ast.arguments():
                named = zip((a.arg for a in one.kwonlyargs), one.kw_defaults, strict=True)
                pairs = [*zip((a.arg for a in one.args[::-1]), one.defaults[::-1], strict=False), *named]
        for name, value in pairs:
            if isinstance(value, ast.Constant) and isinstance(value.value, str | bytes):
                yield name, value.value


def _uses(node: ast.AST) -> defaultdict[str, set[Use]]:
    """For each name. A local one of the same name only adds to them."""
    parents = {child: parent for parent in ast.walk(node) for child in ast.iter_child_nodes(parent)}
    uses = defaultdict(set)
    for name in (one for one in parents if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Load)):
        steps, inner = [], name
        while isinstance(getattr(outer := parents.get(inner), "ctx", None), ast.Load):
            match outer:
                case ast.Attribute(attr=attribute):
                    steps.append((".", attribute))
                case ast.Subscript(slice=ast.Constant(value=str() as key)):
                    steps.append(("[", key))
                case _:
                    break
            inner = outer  # type: ignore[assignment]
        uses[name.id].add(tuple(steps))
    return uses
