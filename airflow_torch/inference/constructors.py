"""Finds, in the source of constructors, initialization that leaves no trace on the meta device.

A write through `.data` is not counted as a change of its tensor, and some of `nn.init` skip meta tensors.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_LIBRARIES = ("torch", "transformers", "peft")  # their initialization is known to be run again
_SKIP_META = ("trunc_normal_", "orthogonal_", "dirac_", "sparse_")
_DATA = re.compile(r"(?<!^self)\.data(\[.*\]|\.\w+\(.*\))?$")  # or a view of it


def untraced_writes(kind: type, rerun: Iterable[Callable[..., Any]]) -> list[tuple[str, str]]:
    """By its constructors and their helpers, but not by the methods in `rerun` and theirs.

    Returns how the name of each tensor ends, as far as the code shows, and the file and line.
    """
    repeated = _reached(kind, rerun)
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    return [
        (re.split(r"^\w+|[])]", target)[-1], f"{function.__code__.co_filename}:{line}")
        for function, tree in _reached(kind, constructors).items()
        if function not in repeated
        for node in ast.walk(tree)
        for target, line in _writes(node, function.__code__.co_firstlineno - 1)
    ]


def _reached(kind: type, functions: Iterable[Any]) -> dict[Any, ast.AST]:
    """These, and the methods and global functions that they name."""
    trees: dict[Any, ast.AST] = {}
    pending = list(functions)
    while pending:
        function = inspect.unwrap(getattr(one := pending.pop(), "__func__", one))
        if not inspect.isfunction(function) or function in trees:
            continue
        if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
            continue
        try:
            trees[function] = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, SyntaxError):  # typed at a prompt, or a lambda
            continue
        for node in ast.walk(trees[function]):
            if isinstance(node, ast.Name):
                pending.append(function.__globals__.get(node.id))
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                owner = function.__globals__.get(node.value.id, kind)
                pending.append(inspect.getattr_static(owner, node.attr, None))
        pending = [one for one in pending if isinstance(one, staticmethod) or inspect.isroutine(one)]
    return trees


def _writes(node: ast.AST, offset: int) -> Iterator[tuple[str, int]]:
    """The expression for each tensor that this node writes, and its line."""
    if isinstance(node, ast.Call):
        receiver, _, name = ast.unparse(node.func).rpartition(".")
        if not re.fullmatch(r"[a-z]\w*[a-z]_", name) or name == "requires_grad_":
            return
        first = [ast.unparse(one) for one in node.args[:1]]
        is_function = receiver.rpartition(".")[2] in ("", "init")
        for target in first if is_function else [receiver]:
            if _DATA.search(target) or (is_function and name in _SKIP_META):
                yield _DATA.sub("", target), node.lineno + offset
    elif isinstance(node, ast.Assign | ast.AugAssign):
        is_parameter = re.match(r"[\w.]*\bParameter\(", ast.unparse(node.value))
        for target in map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target]):
            # Another layer's parameter, which that layer's defaults would overwrite.
            replaces = is_parameter and re.fullmatch(r"(?!self\.\w+$).+\.\w+", target)
            if replaces or _DATA.search(target):
                yield _DATA.sub("", target), node.lineno + offset
