"""A node's copy of the program's folder, which is also where the ranks work.

The copy of /dags/fares is <code_root>/dags/fares, so relative paths and package names hold.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import all_suffixes
from pathlib import Path

from airflow_torch.node.job import Program
from airflow_torch.packaging.bundle import unpack

# In a bundle, it stands before the full path of a file from beyond the program's folder.
OUTSIDE = ".airflow-torch-outside"


class WorkingCopy:
    def __init__(self, program: Program, bundle: Path, code_root: Path) -> None:
        self._original = program
        self._code_root = code_root
        self.directory = self._in_tree(program.directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        unpack(bundle.read_bytes(), self._in_tree(program.base))
        bundle.unlink()  # a function's arguments may be secrets, and a killed task would leave them behind
        above = {
            folder for path in [*program.folders, *self._unpack_outside_files()] for folder in path.parents
        }
        above = {folder for folder in above if not any(map(folder.is_relative_to, program.folders))}
        for file in program.copied:
            self._add(Path(file), as_link=False)
        self.links: set[str] = set()  # to what is used where it lies
        for path in [*map(Path, program.linked), *self._entries_above(above)]:
            self._add(path, as_link=True)

    @property
    def program(self) -> Program:
        program = self._original
        target = program.base / program.target  # a script's path is absolute already
        return replace(
            program,
            target=program.target if program.kind == "module" else str(self._in_tree(target)),
            directory=str(self.directory),
            code=program.code and str(self._in_tree(program.code)),
        )

    def is_saved(self, path: str) -> bool:
        """Whether the workspace keeps this file under the code root, once the script has written it."""
        return not path.endswith(".pyc") and path not in self.links

    def is_restored(self, path: str) -> bool:
        """Nothing through a link, and nothing that Python would import: no code comes from the workspace."""
        return not path.endswith((".pyc", *all_suffixes())) and os.path.realpath(path).startswith(
            f"{self._code_root.resolve()}/"
        )

    def _in_tree(self, path: str | Path) -> Path:
        return self._code_root / Path(path).relative_to("/")

    def _unpack_outside_files(self) -> list[Path]:
        unpacked = self._in_tree(self._original.base) / OUTSIDE
        files = [Path("/", file.relative_to(unpacked)) for file in unpacked.rglob("*") if file.is_file()]
        if files:
            shutil.copytree(unpacked, self._code_root, dirs_exist_ok=True)
            self._code_root.chmod(0o700)  # copytree has given it the mode of the unpacked folder
            shutil.rmtree(unpacked)
        return files

    def _entries_above(self, above: set[Path]) -> Iterator[Path]:
        """So that ../data is found."""
        for folder in above if self._original.is_on_worker else ():
            with suppress(PermissionError, FileNotFoundError):
                yield from folder.iterdir()

    def _add(self, path: Path, *, as_link: bool) -> None:
        place = self._in_tree(path)
        if place.exists():  # the snapshot of an earlier try has it, or it is on the way to the program
            return
        place.parent.mkdir(parents=True, exist_ok=True)
        if as_link:
            place.symlink_to(path)
            self.links.add(str(place))
        else:
            with suppress(FileNotFoundError):
                shutil.copy2(path, place)
