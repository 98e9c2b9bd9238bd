"""Gives ranks verified local copies of a checkpoint's files. A node fetches each of them once."""

import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.storage.scratch import scratch_folder
from airflow_torch.training.checkpoint import safe_load
from airflow_torch.training.checkpoint.store import missing_file_error, on_all_ranks, verify_checksum
from airflow_torch.training.console import warn
from airflow_torch.training.distributed import DistributedContext

_Content = TypeVar("_Content")

THREADS = 4


class StoredFile(NamedTuple):
    copies: tuple[Location, ...]  # any of them will do
    checksum: str | None


class Fetcher:
    """Every rank makes the same calls, each with the files that it needs."""

    def __init__(self, context: DistributedContext, *, is_local: bool) -> None:
        self._context = context
        self._is_local = is_local
        self._lacks_a_copy: set[StoredFile] = set()

    def read(
        self, files: list[StoredFile], use: Callable[[StoredFile, Path], _Content], threads: int = THREADS
    ) -> list[_Content]:
        """Call `use` on each. If one is damaged, every rank gets the DamagedDataError."""
        with ExitStack() as stack:
            # Through the page cache, a node reads a mounted disk once anyway.
            fetched = (
                {} if self._is_local else self._fetch_common(files, stack.enter_context(scratch_folder()))
            )

            def read_one(file: StoredFile) -> _Content:
                if file in fetched:
                    return use(file, fetched[file])
                with self._verified(file, Location.local_copy) as path:
                    return use(file, path)

            return on_all_ranks(self._context, lambda: map_in_threads(read_one, files, threads))

    def load_plain(self, files: list[StoredFile], *, mapped: bool = False) -> list[Any]:
        """Files of `torch.save`, without running code from them."""

        def load(file: StoredFile, path: Path) -> Any:
            try:
                read = partial(torch.load, path, map_location="cpu", weights_only=True, mmap=mapped)
                return safe_load.load(path, read=read)
            except safe_load.UnloadableError as error:
                raise safe_load.UnloadableError(file.copies[0], error.found) from None

        return self.read(files, load, threads=1)  # torch's list of safe classes is global

    def files_that_lack_a_copy(self) -> set[str]:
        """The URI of the first copy of each, whichever rank has found it so."""
        return set().union(
            *self._context.all_gather_object({one.copies[0].uri for one in self._lacks_a_copy})
        )

    def _fetch_common(self, files: list[StoredFile], scratch: Path) -> Mapping[StoredFile, Path]:
        """Those that several ranks of this node need, which take turns to fetch them."""
        node = socket.gethostname(), os.environ.get("GROUP_RANK"), scratch.parent
        by_name = {digest(file.copies[0].uri)[:16]: file for file in files}
        takers: dict[str, list[Path]] = defaultdict(list)
        for other_node, folder, names in self._context.all_gather_object((node, scratch, list(by_name))):
            for name in names if other_node == node else ():
                takers[name].append(folder)
        common = {
            by_name[name]: folders[turn % len(folders)] / name
            for turn, (name, folders) in enumerate(takers.items())
            if len(folders) > 1 and name in by_name
        }

        @contextmanager
        def download(file: Location, target: Path) -> Iterator[Path]:
            file.download(target)
            yield target

        def fetch(file: StoredFile) -> None:
            with self._verified(file, lambda copy: download(copy, common[file])):
                pass

        mine = [file for file, path in common.items() if path.parent == scratch]
        on_all_ranks(self._context, lambda: map_in_threads(fetch, mine))
        return common

    @contextmanager
    def _verified(self, file: StoredFile, local_copy: Callable[[Location], Any]) -> Iterator[Path]:
        for number, copy in enumerate(file.copies, 1):
            with ExitStack() as stack:
                try:
                    verify_checksum(copy, path := stack.enter_context(local_copy(copy)), file.checksum)
                except (DamagedDataError, FileNotFoundError) as error:
                    damage = error if isinstance(error, DamagedDataError) else missing_file_error(copy)
                    if number == len(file.copies):
                        raise damage from None
                    warn(f"{damage} Reading its other copy.")
                    self._lacks_a_copy.add(file)
                    continue
                yield path
                return


def map_in_threads(function: Callable[[Any], _Content], items: Any, threads: int = THREADS) -> list[_Content]:
    with ThreadPoolExecutor(threads, "airflow-torch-checkpoint") as pool:
        return list(pool.map(function, items))
