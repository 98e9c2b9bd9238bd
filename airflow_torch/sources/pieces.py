"""Cuts listed files into the pieces that Spark's tasks fetch, in the order of the listing."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from airflow_torch.errors import DataError
from airflow_torch.sources.partitions import partition_values
from airflow_torch.storage.location import FileEntry, Location

_SMALLEST_TASK_BYTES = 4 << 20
_LARGEST_TASK_BYTES = 128 << 20
_FEWEST_TASKS = 8  # not the number of cores, with which the same seed would give other data elsewhere
_OPENING_BYTES = 1 << 20  # what a request's delay is worth
_PARTITION_TYPES = {
    "int": r"0|-?[1-9][0-9]{0,8}",  # 00123 stays text
    "bigint": r"0|-?[1-9][0-9]{0,17}",
    "double": r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?",
    "date": r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])",
}


@dataclass(frozen=True)
class Piece:
    """Part `index` of the `count` parts of a file."""

    file: Location
    size: int  # of the whole file
    partition: dict[str, str | None]
    index: int = 0
    count: int = 1

    def share(self, total: int) -> range:
        """Its part of the file's bytes, row groups or stripes."""
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)

    def open(self) -> BinaryIO:
        try:
            if self.file.size() == self.size:
                return self.file.open()
        except FileNotFoundError:
            pass
        raise DataError(f"{self.file} was changed or removed while it was being read. Run the task again.")


def whole_file(entry: FileEntry, folder: Location) -> Piece:
    return Piece(entry.location, entry.size, partition_values(entry.location.relative_to(folder)))


def into_tasks(files: Sequence[Piece], can_cut: Callable[[Location], bool]) -> list[list[Piece]]:
    """A piece that is cut already stays as it is."""
    total = sum(file.size // file.count + _OPENING_BYTES for file in files)
    limit = min(max(total // _FEWEST_TASKS, _SMALLEST_TASK_BYTES), _LARGEST_TASK_BYTES)
    tasks: list[list[Piece]] = []
    room = 0
    for file in files:
        count = -(-file.size // limit) if file.count == 1 and can_cut(file.file) else 1
        for piece in [replace(file, index=at, count=count) for at in range(count)] if count > 1 else [file]:
            if not tasks or piece.size // piece.count > room:
                tasks.append([])
                room = limit
            tasks[-1].append(piece)
            room -= piece.size // piece.count + _OPENING_BYTES
    return tasks


def partition_types(files: Sequence[Piece]) -> dict[str, str]:
    """The Spark type of each Hive partition column: the narrowest that holds all its values."""
    types = {}
    for name in dict.fromkeys(name for file in files for name in file.partition):
        values = {value for file in files if (value := file.partition.get(name)) is not None}
        fitting = (k for k, form in _PARTITION_TYPES.items() if all(re.fullmatch(form, v) for v in values))
        types[name] = next(fitting, "string")
    return types
