"""Makes a `code` folder importable, and tells the user's modules from installed ones."""

import importlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

# How Airflow names the module of a DAG file.
_DAG_MODULE_PREFIX = "unusual_prefix_"


def import_roots(code_folder: Path) -> list[Path]:
    """The folder and its parent, so that both `import model` and `import fares.model` work."""
    folder = Path(code_folder).absolute()
    return [folder, folder.parent]


@contextmanager
def importable(code_folder: Path | None) -> Iterator[None]:
    """Put the folder's import roots first on `sys.path` for the length of the block."""
    roots = [] if code_folder is None else [str(root) for root in import_roots(code_folder)]
    sys.path[:0] = roots
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for root in roots:
            with suppress(ValueError):
                sys.path.remove(root)


def is_user_module(name: str) -> bool:
    """Whether a module comes from anywhere but the standard library, an installed package or this one."""
    package = name.partition(".")[0]
    if package in ("airflow", "airflow_torch"):
        return False
    if package == "__main__" or package.startswith(_DAG_MODULE_PREFIX) or package not in sys.modules:
        return True
    return _is_user_namespace(getattr(sys.modules[package], "__dict__", {}))


def is_users_import(package: str) -> bool:
    """Decided without importing it, since it may be large, or installed on the cluster only."""
    if package in sys.modules:
        return is_user_module(package)
    spec = importlib.util.find_spec(package)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return any(place and not is_installed(place) for place in places)


def user_module_files(module: str, roots: list[str]) -> Iterator[tuple[str, Path]]:
    """The user's files of a module and of the packages above it, by name. Nothing is imported."""
    name, *below = module.split(".")
    if not is_user_module(name):
        return
    spec = PathFinder.find_spec(name, [*roots, *sys.path])
    if spec is None and name not in sys.modules:
        spec = importlib.util.find_spec(name)  # an editable install may have a finder of its own
    while spec is not None:
        if spec.has_location and spec.origin:
            if is_installed(spec.origin) or not Path(spec.origin).is_file():
                return
            yield name, Path(spec.origin)
        if not below:
            return
        name = f"{name}.{below[0]}"
        spec = PathFinder.find_spec(below.pop(0), list(spec.submodule_search_locations or ()))


def is_installed(path: str) -> bool:
    """Some installers fill site-packages with links, so the path counts as it is given too."""
    return any(f"{form}/".startswith(_library_folders()) for form in (path, os.path.realpath(path)))


def _is_user_namespace(namespace: Mapping[str, Any]) -> bool:
    if file := namespace.get("__file__"):
        return file.endswith((".py", ".pyc")) and not is_installed(file)
    if folders := list(namespace.get("__path__") or ()):
        return not any(map(is_installed, folders))
    # Built-in modules have a spec, and those made at run time have none.
    return "__spec__" in namespace and namespace["__spec__"] is None


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return tuple({f"{form}/" for folder in folders for form in (folder, os.path.realpath(folder))})
