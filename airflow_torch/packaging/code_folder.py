"""Which files of a `code` folder count."""

import os
from collections.abc import Iterator
from pathlib import Path

IGNORE_NAME = ".airflow-torch-ignore"
# Version control, environments, and the file that people keep secrets in.
_IGNORED_NAMES = {".git", ".hg", ".svn", ".venv", ".env"}
_CACHE_NAMES = {"__pycache__", ".ipynb_checkpoints", ".DS_Store"}
_CACHE_ENDINGS = (".pyc", ".pyo", ".swp", ".mypy_cache", ".ruff_cache", ".pytest_cache", ".hypothesis")


def code_files(folder: Path) -> Iterator[Path]:
    """A folder's files by name, through links, less those that its ignore file lists as .gitignore would."""
    walk = FolderWalker(folder)
    entries = (entry for child in sorted(folder.iterdir()) for entry in walk.entries(child))
    return (path for path, counts in entries if counts and path.is_file())


class FolderWalker:
    """Lists what is below a folder, and tells what its ignore rules leave out."""

    def __init__(self, folder: Path, also_ignored: Path | None = None) -> None:
        import pathspec  # not among the nodes' requirements

        ignore_file = folder / IGNORE_NAME
        lines = ignore_file.read_text("utf-8-sig", "replace").splitlines() if ignore_file.is_file() else []
        self._patterns = pathspec.GitIgnoreSpec.from_lines(lines)
        self._folder = folder
        self._also_ignored = also_ignored

    def entries(self, path: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, bool]]:
        """This and all below it, but for caches, each with whether it counts."""
        if path.name in _CACHE_NAMES or path.name.endswith(_CACHE_ENDINGS):
            return
        above = above or (self._folder.resolve(),)
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises where it may not look)
        counts = self._is_code_folder(path, above) if is_folder else os.path.isfile(path)  # noqa: PTH113
        name = f"{path.relative_to(self._folder)}{'/' * is_folder}"
        counts = counts and path.name not in _IGNORED_NAMES and not self._patterns.match_file(name)
        yield path, counts
        for child in sorted(path.iterdir()) if counts and is_folder else ():
            yield from self.entries(child, (*above, path.resolve()))

    def _is_code_folder(self, path: Path, above: tuple[Path, ...]) -> bool:
        if path == self._also_ignored or path.resolve() in above or not os.access(path, os.R_OK | os.X_OK):
            return False
        return not (path / "pyvenv.cfg").exists()
