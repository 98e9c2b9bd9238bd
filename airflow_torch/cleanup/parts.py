"""Finds the parts that no dataset has.

The families' marks are read before the manifests. So a task that takes a part has either committed its
dataset by then, or has a mark that is live, or leaves one that is new, to which the deletion gives way.
"""

import logging
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from airflow_torch.cleanup.scan import ScannedFolder, State
from airflow_torch.datasets.manifest import Manifest, part_location
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.storage.directories import subfolders, walk
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import (
    ATTEMPT_PATTERN,
    DATASETS,
    FAMILY_PATTERN,
    PART_NAME,
    PART_PATTERN,
    PARTS,
)
from airflow_torch.workspace.usage_marks import MarkedFolder, UsageMark, read_marks

log = logging.getLogger(__name__)

Families = dict[MarkedFolder, list[UsageMark]]


def scan_parts(
    workspace: Location, removed: Collection[Location], check_stop: Callable[[], None]
) -> tuple[list[ScannedFolder], Families]:
    """The parts that no dataset has but the `removed` ones, and the marks of every family."""
    try:
        families = {family: read_marks(family.marks) for family in _families(workspace)}
        found = [(family, part) for family in families for part in subfolders(family.folder)]
        needed = _parts_of_datasets(workspace, removed, check_stop) if found else set()
        unused = [
            _scan_part(part, family, families[family])
            for family, part in found
            if part not in needed and re.fullmatch(PART_PATTERN, part.name)
        ]
    except (ConfigurationError, PermissionError) as error:
        log.warning("No part is removed, since it is unknown which ones are needed: %s", error)
        return [], {}
    return unused, families


def _families(workspace: Location) -> list[MarkedFolder]:
    found = [workspace]
    for name in (DATASETS, PARTS):  # step by step, so that no link is followed
        found = [inside for folder in found for inside in subfolders(folder) if inside.name == name]
    paths = (family.relative_to(workspace) for folder in found for family in subfolders(folder))
    return [MarkedFolder(workspace, path) for path in paths if re.fullmatch(FAMILY_PATTERN, path)]


def _parts_of_datasets(
    workspace: Location, removed: Collection[Location], check_stop: Callable[[], None]
) -> set[Location]:
    """Also of those behind a link, which cleanup keeps."""

    def parts_under(key: Location) -> set[Location]:
        check_stop()
        found = set()
        for folder in key.children():
            if re.fullmatch(ATTEMPT_PATTERN, folder.name) and folder not in removed:
                with suppress(FileNotFoundError, DamagedDataError):  # nobody can open such a dataset
                    found |= {part_location(folder, part) for part in Manifest.read(folder).parts}
        return found

    with ThreadPoolExecutor(1 if workspace.is_local else 8) as pool:
        return set().union(*pool.map(parts_under, (workspace / DATASETS).children()))


def _scan_part(folder: Location, family: MarkedFolder, marks: list[UsageMark]) -> ScannedFolder:
    files = {entry.location: entry.modified for entry in walk(folder) if entry.kind == "file"}
    state: State = "finished" if folder / PART_NAME in files else "unfinished"
    return ScannedFolder("part", folder, family, marks, state, max(files.values(), default=0))
