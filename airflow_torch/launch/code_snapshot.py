"""The snapshot of a training's code: taken at each attempt, and kept so that a retry can run the same.

It is a zip file of the program's folder, which the agents unpack. The workspace holds it encrypted and
signed: a folder may hold secrets, and whoever can write to the workspace must not choose what runs.
"""

import base64
import hashlib
import io
import logging
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from airflow_torch.errors import ConfigurationError
from airflow_torch.node.job import Program
from airflow_torch.packaging.bundle import add_files, list_code_within_limits, pack_files
from airflow_torch.packaging.call import CALL_NAME
from airflow_torch.packaging.code_folder import IGNORE_NAME, FolderWalker
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import SNAPSHOT_NAME

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# On the worker, a folder may hold data too. Its Python files and then its smallest go into the snapshot.
MOST_SNAPSHOT_BYTES = 16 << 20
MOST_COPIED_BYTES = 2 << 30
MOST_COPIED_FILES = 20_000


@dataclass
class CodeListing:
    """What a program's folder holds, by how each part reaches the working directory."""

    packed: list[Path] = field(default_factory=list)
    copied: list[Path] = field(default_factory=list)
    linked: list[Path] = field(default_factory=list)


def listing_for_other_hosts(program: Program) -> CodeListing:
    """Without `code`, a script goes alone, and a module is one that the nodes have installed."""
    if program.code is None:
        return CodeListing([program.script] if program.script else [])
    files = list_code_within_limits(Path(program.code))
    if program.script and program.script not in files:
        raise ConfigurationError(
            f"Only the code folder {program.code} reaches the nodes, and the script {program.script} "
            f"is outside it, or listed in its {IGNORE_NAME}. Move the script there."
        )
    return CodeListing(files)


def listing_for_this_host(program: Program, workspace: Location) -> CodeListing:
    listing = CodeListing()
    sizes = {program.script: 0} if program.script else {}
    parts = [(part, *_measure(walk, part)) for walk, part in _parts(program, Path(workspace.uri))]
    room = MOST_COPIED_BYTES
    for part, inside, left in sorted(parts, key=lambda found: (len(found[1]), sum(found[1].values()))):
        if sum(inside.values()) > room or len(sizes) + len(inside) > MOST_COPIED_FILES:
            log.info("%s is too large to copy, so the ranks use it where it lies.", part)
            listing.linked.append(part)
        else:
            room -= sum(inside.values())
            sizes |= inside
            listing.linked += left
    room = MOST_SNAPSHOT_BYTES
    for path in sorted(sizes, key=lambda path: (path.suffix != ".py", sizes[path], path)):
        room -= sizes[path]
        (listing.packed if room >= 0 or not sizes[path] else listing.copied).append(path)
    return listing


def _parts(program: Program, workspace: Path) -> Iterator[tuple[FolderWalker, Path]]:
    """What is copied whole or not at all. The folders on the way to the script and to `code` always are."""
    opened = {folder for path in program.folders for folder in (path, *path.parents)}
    for folder in sorted(opened):
        if roots := [root for root in program.folders if folder.is_relative_to(root)]:
            walk = FolderWalker(roots[0], also_ignored=workspace)
            yield from ((walk, part) for part in sorted(folder.iterdir()) if part not in opened)


def _measure(walk: FolderWalker, part: Path) -> tuple[dict[Path, int], list[Path]]:
    """The sizes of what it holds, up to the limits, and what must stay where it is."""
    sizes, left, total = {}, [], 0
    for path, counts in walk.entries(part):
        if not (counts and os.access(path, os.R_OK)):
            left.append(path)
            continue
        with suppress(FileNotFoundError):  # a DAG folder is live
            sizes[path] = 0 if path.is_dir() else path.stat().st_size
            total += sizes[path]
        if total > MOST_COPIED_BYTES or len(sizes) > MOST_COPIED_FILES:
            break
    return sizes, left


def take_snapshot(program: Program, listing: CodeListing, more: Mapping[str, bytes]) -> bytes:
    return add_files(pack_files(listing.packed, program.base), more)


def changed_files(before: bytes, after: bytes) -> list[str]:
    old, new = (
        {(one.filename, one.CRC) for one in zipfile.ZipFile(io.BytesIO(snapshot)).infolist()}
        for snapshot in (before, after)
    )
    # No two pickles of a function are alike. Its fingerprint lies beside it.
    return sorted({name for name, _ in old ^ new if not name.endswith(("/", f"/{CALL_NAME}"))})


def store_snapshot(run_folder: Location, snapshot: bytes, key: str) -> None:
    sealed = _cipher(key).encrypt(snapshot).decode()
    (run_folder / SNAPSHOT_NAME).write_json({"version": FORMAT_VERSION, "sealed": sealed})


def load_snapshot(run_folder: Location, key: str) -> bytes:
    file = run_folder / SNAPSHOT_NAME
    try:
        sealed = check_format_version(file.read_json(), FORMAT_VERSION, file.uri)["sealed"]
        return _cipher(key).decrypt(sealed)
    except (InvalidToken, KeyError):
        raise ConfigurationError(
            f"{file} is not the snapshot of the code that this task stored, so it is not run. Clear the task "
            "to run the DAG's copy, which resumes if it is the same code."
        ) from None


def _cipher(key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"snapshot {key}".encode()).digest()))
