"""Finds the statement that defines a user's class or function, and the values of the outer names in it."""

import ast
import copy
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from airflow_torch.packaging.bytecode import closure_values, global_paths

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# On a rank: what came with a function of a DAG file, since that file is not there. By the object's id.
_carried: dict[int, "Definition"] = {}


class NoSourceError(Exception):
    pass


@dataclass(frozen=True)
class Definition:
    defined: Any  # a class, or a plain function
    node: ast.ClassDef | Function
    file: str
    carried_values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, defined: Any) -> "Definition":
        if found := _carried.get(id(defined)):
            return found
        module, codes = _module_name(defined), [one.__code__ for one in own_functions(defined)]
        homes = [one for one in _carried.values() if _module_name(one.defined) == module]
        file = codes[0].co_filename if codes else getattr(sys.modules.get(module), "__file__", None) or ""
        trees: list[tuple[ast.AST, str]]
        trees = [(one.node, one.file) for one in homes] or [(_parse(file, _globals(defined)), file)]
        for tree, file in trees:
            if node := _find(tree, defined, codes):
                return cls(defined, node, file)
        raise NoSourceError(f"the source of {defined.__name__} cannot be found")

    @property
    def globals(self) -> dict[str, Any]:
        return _globals(self.defined)

    def values(self, early: Iterable[str]) -> dict[str, Any]:
        """Of all outer names. `early` are read by the statement itself, and so are in no closure."""
        around: dict[str, Any] = {}
        for frame in reversed(list(_frames())):
            code = frame.f_code
            last = max((line for *_, line in code.co_lines() if line), default=0)
            if code.co_filename == self.file and code.co_firstlineno <= self.node.lineno <= last:
                around |= {name: frame.f_locals[name] for name in early if name in frame.f_locals}
        closures = (closure_values(one).items() for one in own_functions(self.defined))
        return self.globals | around | self.carried_values | {k: v for some in closures for k, v in some}


def remember(definitions: Iterable[Definition]) -> None:
    for one in definitions:
        _carried[id(one.defined)] = one
        if isinstance(one.defined, FunctionType):  # a class that it makes may need them
            one.globals.update(one.carried_values | one.globals)


def own_functions(defined: Any) -> list[FunctionType]:
    """A function itself, or those that are written in a class's body, without their decorators."""
    if not isinstance(defined, type):
        return [defined]
    found = []
    for member in vars(defined).values():
        parts = [member]
        if isinstance(member, property):
            parts = [member.fget, member.fset, member.fdel]
        elif type(member).__module__ == "functools":
            parts = [getattr(member, "func", member)]
        found += [inspect.unwrap(part) for part in parts if callable(part) or isinstance(part, classmethod)]
    functions = (one for one in found if isinstance(one, FunctionType))
    return [one for one in functions if one.__code__.co_qualname.split(".")[-2:-1] == [defined.__name__]]


def first_line(node: ast.ClassDef | Function) -> int:
    """As a code object counts it."""
    return min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))


def outer_names(node: ast.AST) -> list[str]:
    """Those that it reads, but does not bind."""
    code = compile(ast.unparse(node), "", "exec", dont_inherit=True)
    return list(dict.fromkeys(path[0] for path in global_paths(code)))


def early_names(node: ast.AST) -> list[str]:
    """The outer names that the statement itself reads: in bases, decorators, defaults and attributes."""
    node = copy.deepcopy(node)
    for inner in ast.walk(node):
        if isinstance(inner, Function):
            inner.body = ast.Constant(None) if isinstance(inner, ast.Lambda) else [ast.Pass()]
    return outer_names(node)


def _module_name(defined: Any) -> str:
    """A decorator copies `__module__` from the function that it wraps."""
    return str(defined.__module__ if isinstance(defined, type) else defined.__globals__.get("__name__"))


def _globals(defined: Any) -> dict[str, Any]:
    functions = own_functions(defined)
    return (
        functions[0].__globals__
        if functions
        else getattr(sys.modules.get(defined.__module__), "__dict__", {})
    )


def _frames() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _parse(file: str, namespace: dict[str, Any]) -> ast.AST:
    return _parse_text("".join(linecache.getlines(file, namespace)))


@lru_cache(16)
def _parse_text(text: str) -> ast.AST:
    try:
        return ast.parse(text)
    except SyntaxError:  # only some of its lines have come here
        return ast.Module([], [])


def _find(tree: ast.AST, defined: Any, codes: list[CodeType]) -> Any:
    nodes: list[Any]
    if isinstance(defined, type):
        line = codes[0].co_firstlineno if codes else vars(defined).get("__firstlineno__")
        nodes = [n for n in ast.walk(tree) if isinstance(n, ast.ClassDef) and n.name == defined.__name__]
        nodes = [one for one in nodes if not line or first_line(one) <= line <= one.end_lineno]
        return nodes[0] if len(nodes) == 1 else None
    (code,) = codes
    nodes = [one for one in ast.walk(tree) if isinstance(one, Function)]
    nodes = [one for one in nodes if first_line(one) == code.co_firstlineno]
    nodes = [one for one in nodes if getattr(one, "name", "<lambda>") == code.co_name]
    if len(nodes) > 1:  # lambdas on one line: the innermost that holds all the instructions
        places = [(line, column) for line, _, column, end in code.co_positions() if end]
        nodes = [one for one in nodes if all(_holds(one.body, place) for place in places)]
    return nodes[-1] if nodes else None


def _holds(node: Any, place: Any) -> bool:
    return bool((node.lineno, node.col_offset) <= place <= (node.end_lineno, node.end_col_offset))
