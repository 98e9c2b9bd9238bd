"""A node's copy of the program's folder, which is also where the ranks work.

The copy of /dags/fares is <tree>/dags/fares, so relative paths and package names hold.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.machinery import all_suffixes
from pathlib import Path

from airflow_torch.contracts.job import Program
from airflow_torch.shipping.bundle import unpack


class WorkingCopy:
    def __init__(self, program: Program, bundle: Path, tree: Path) -> None:
        self._original = program
        self._tree = tree
        self.directory = self._place(program.directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        unpack(bundle.read_bytes(), self._place(program.base))
        bundle.unlink()  # a function's arguments may be secrets, and a killed task would leave them behind
        self._above = {above for folder in program.folders for above in folder.parents}
        self._above = {above for above in self._above if not any(map(above.is_relative_to, program.folders))}
        for file in program.copied:
            self._add(Path(file), as_link=False)
        for path in [*map(Path, program.linked), *self._surroundings()]:
            self._add(path, as_link=True)
        self._linked = tuple(f"{self._place(path)}/" for path in program.linked)

    @property
    def program(self) -> Program:
        program = self._original
        target = program.base / program.target  # a script's path is absolute already
        return replace(
            program,
            target=program.target if program.kind == "module" else str(self._place(target)),
            directory=str(self.directory),
            code=program.code and str(self._place(program.code)),
        )

    def is_saved(self, name: str) -> bool:
        """Whether the workspace keeps this file of the working directory, once the script has written it."""
        return not name.endswith(".pyc") and not f"{self.directory / name}/".startswith(self._linked)

    def is_restored(self, name: str) -> bool:
        """Not what Python would import: no code may come from the workspace."""
        return self.is_saved(name) and not name.endswith(tuple(all_suffixes()))

    @contextmanager
    def keeping_strays(self) -> Iterator[None]:
        """What the script makes above its folder, as ../out, is moved into it at the end, and so is kept."""
        folders = [self._place(folder) for folder in self._above]
        before = {path for folder in folders for path in folder.iterdir()}
        try:
            yield
        finally:
            for path in {path for folder in folders for path in folder.iterdir()} - before:
                if path.is_dir():
                    shutil.copytree(path, self.directory / path.name, symlinks=True, dirs_exist_ok=True)
                else:
                    path.replace(self.directory / path.name)

    def _place(self, path: str | Path) -> Path:
        return self._tree / Path(path).relative_to("/")

    def _surroundings(self) -> Iterator[Path]:
        """So that ../data is found."""
        for folder in self._above if self._original.is_on_its_host else ():
            with suppress(PermissionError):
                yield from folder.iterdir()

    def _add(self, path: Path, *, as_link: bool) -> None:
        place = self._place(path)
        if place.exists():  # the snapshot of an earlier try has it, or it is on the way to the program
            return
        place.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            place.symlink_to(path) if as_link else shutil.copy(path, place)
