"""Parts of files, and their grouping into Spark tasks in the order of the listing."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from airflow_torch.errors import DataError
from airflow_torch.storage.location import Location

_SMALLEST_TASK_BYTES = 4 << 20
_LARGEST_TASK_BYTES = 128 << 20
_FEWEST_TASKS = 8  # not the number of cores, with which the same seed would give other data elsewhere
_OPENING_BYTES = 1 << 20  # what a request's delay is worth


@dataclass(frozen=True)
class Piece:
    """Part `index` of the `count` parts of a file."""

    file: Location
    size: int  # of the whole file
    partition: dict[str, Any]  # text from its folders' names, or a table's own values
    index: int = 0
    count: int = 1
    deleted: bytes = field(default=b"", repr=False)  # a bit for each row that its table has deleted
    stored_rows: int | None = None  # with the deleted ones, if its table tells

    @property
    def live_rows(self) -> int | None:
        return self.stored_rows and self.stored_rows - int.from_bytes(self.deleted).bit_count()

    @property
    def spark_path(self) -> str:
        """The file's path as Spark shows it."""
        return f"file:{self.file}" if self.file.is_local else str(self.file)

    def cut(self, count: int) -> list["Piece"]:
        return [replace(self, index=index, count=count) for index in range(count)]

    def share(self, total: int) -> range:
        """Its part of the file's bytes, row groups or stripes."""
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)

    def open(self) -> BinaryIO:
        with suppress(FileNotFoundError):
            stream = self.file.open()
            if stream.seek(0, io.SEEK_END) == self.size:
                stream.seek(0)
                return stream
            stream.close()
        raise self.changed_error()

    def changed_error(self) -> DataError:
        return DataError(f"{self.file} was changed or removed while it was being read. Run the task again.")


def group_into_tasks(
    files: Sequence[Piece], can_cut: Callable[[Location], bool] = lambda _: False
) -> list[list[Piece]]:
    """A piece that is cut already stays as it is."""
    opening = _OPENING_BYTES // 16 if files and files[0].file.is_local else _OPENING_BYTES
    total = sum(file.size // file.count + opening for file in files)
    limit = min(max(total // _FEWEST_TASKS, _SMALLEST_TASK_BYTES), _LARGEST_TASK_BYTES)
    tasks: list[list[Piece]] = []
    room = 0
    for file in files:
        count = -(-file.size // limit) if file.count == 1 and can_cut(file.file) else 1
        for piece in file.cut(count) if count > 1 else [file]:
            if not tasks or piece.size // piece.count > room:
                tasks.append([])
                room = limit
            tasks[-1].append(piece)
            room -= piece.size // piece.count + opening
    return tasks
