"""Which files of a `code` folder count."""

from collections.abc import Callable, Iterator
from pathlib import Path

IGNORE_NAME = ".airflow-torch-ignore"
# Caches, version control, environments, and the file that people keep secrets in.
_SKIPPED_NAMES = {"__pycache__", ".git", ".hg", ".svn", ".venv", ".ipynb_checkpoints", ".DS_Store", ".env"}
_SKIPPED_ENDINGS = (".pyc", ".pyo", ".swp", ".mypy_cache", ".ruff_cache", ".pytest_cache", ".hypothesis")


def code_files(folder: Path) -> Iterator[Path]:
    """A folder's files by name, through links, less those that its ignore file lists as .gitignore would."""
    import pathspec  # not among the nodes' requirements

    ignore_file = folder / IGNORE_NAME
    lines = ignore_file.read_text("utf-8-sig", "replace").splitlines() if ignore_file.is_file() else []
    patterns = pathspec.GitIgnoreSpec.from_lines(lines)
    return _walk(folder, lambda path: patterns.match_file(f"{path.relative_to(folder)}{'/' * path.is_dir()}"))


def _walk(folder: Path, is_ignored: Callable[[Path], bool], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    for child in sorted(folder.iterdir()):
        if child.name in _SKIPPED_NAMES or child.name.endswith(_SKIPPED_ENDINGS) or is_ignored(child):
            continue
        if child.is_file():
            yield child
        elif child.is_dir() and not (child / "pyvenv.cfg").exists():
            yield from _walk(child, is_ignored, (*above, folder.resolve()))
