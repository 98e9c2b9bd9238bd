"""Finds the files that a program runs and reads, by its text. Nothing is run."""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path

from airflow_torch.node.job import Program
from airflow_torch.packaging.imports import import_roots, user_module_files

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".jsonnet", ".cfg", ".conf", ".ini", ".gin")
_SOURCE_SUFFIXES = (".py", ".sh", ".sql", *CONFIG_SUFFIXES)
_DATA_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".parquet", ".npy", ".npz", ".pkl", ".pt", ".safetensors")
_PATH_PART = re.compile(r"""(?<=["'/=\0])[^"'/=\0\n]{1,255}(?=["'/\0])""")


def main_file(program: Program) -> Path | None:
    """Of a script, or of a module that lies in its folder."""
    stem = program.target.replace(".", "/")
    files = (Path(program.directory, name) for name in (f"{stem}/__main__.py", f"{stem}.py"))
    return program.script or next((file for file in files if file.is_file()), None)


def local_import_roots(program: Program) -> list[Path]:
    """Where a rank finds modules by way of its own folder, and so in its copy."""
    roots = [*program.folders, *(import_roots(Path(program.code)) if program.code else ())]
    if program.script and "sys.path" in (text := program.script.read_text(errors="replace")):
        above, names = program.script.parents[:3], sorted(set(_PATH_PART.findall(text)) - {".", ".."})
        named = (folder / name for folder in above for name in names)
        roots += [*above, *filter(os.path.isdir, named)]
    return roots


def imported_files(program: Program, modules: Iterable[str]) -> dict[str, Path]:
    """By name, the user's modules among these, and all of theirs that those import."""
    given = [Path(program.directory, root) for root in program.env.get("PYTHONPATH", "").split(os.pathsep)]
    roots = list(map(str, [*local_import_roots(program), *given]))
    found, wanted, seen = {}, list(modules), set()
    while wanted:
        if (module := wanted.pop(0)) in seen:
            continue
        seen.add(module)
        for name, file in user_module_files(module, roots):
            if name not in found:
                found[name] = file
                wanted += imports_of(file, name if file.stem == "__init__" else name.rpartition(".")[0])
    return found


def imports_of(file: Path, package: str = "") -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # it may be meant for another Python
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (item.name for item in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (module, *(f"{module}.{item.name}" for item in node.names))


def named_configs(program: Program) -> list[Path]:
    """Those in its arguments. A JSON file may as well be where it writes its scores, so it must say so."""
    found = []
    for flag, arg in pairwise(["", *program.args]):
        is_config = not arg.endswith(".json") or re.search("conf|cfg|param|setting", f"{flag} {arg}", re.I)
        path = os.path.normpath(Path(program.directory, arg.rpartition("=")[2]))
        if arg.endswith(CONFIG_SUFFIXES) and is_config and os.path.isfile(path):  # noqa: PTH113
            found.append(Path(path))
    return found


def input_files(program: Program, files: Iterable[Path], text: str) -> list[Path]:
    """Those of its folder that a checkpoint belongs to. Without `code`, other DAGs share the folder.

    `text` is the program's sources and arguments. It may read any file or folder that they name in quotes.
    """
    named = set(_PATH_PART.findall(text))

    def counts(file: Path) -> bool:
        parts = file.relative_to(next(root for root in program.folders if file.is_relative_to(root))).parts
        is_beside = len(parts) == 1 and file.suffix in CONFIG_SUFFIXES
        is_named = parts[0] in named and file.suffix in (*_SOURCE_SUFFIXES, *_DATA_SUFFIXES)
        return is_beside or is_named or bool(program.code and file.suffix in _SOURCE_SUFFIXES)

    return [file for file in files if file.is_file() and counts(file)]
