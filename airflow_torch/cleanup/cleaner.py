"""One cleanup of a workspace: old folders, obsolete marks, and what killed tasks and cleanups left."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from airflow_torch.cleanup.parts import Families, scan_parts
from airflow_torch.cleanup.removal import OwnedFiles, list_removable, remove_folder
from airflow_torch.cleanup.retention import CleanupConfig, RetentionPolicy
from airflow_torch.cleanup.scan import ScannedFolder, scan_workspace
from airflow_torch.datasets.manifest import part_location
from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.storage.directories import (
    list_entries,
    remove_file,
    remove_if_empty,
    store_time,
    subfolders,
)
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import DATASETS, PINS, USAGE
from airflow_torch.workspace.usage_marks import NOTICE_NAME, read_marks

log = logging.getLogger(__name__)

RESULT_VERSION = 1
MOST_LISTED = 100
_REASONS = ("in_use", "grace", "retention", "published", "other_dags", "unreadable")

_DIGEST = re.compile(r"[0-9a-f]{32}")
_PROBE = re.compile(r"\.probe-[0-9a-f]{32}")
_PIN = re.compile(r"[0-9a-f]{32}\.json")
_PIN_DAYS = 90
_STALE_SECONDS = 24 * 3600


class Cleaner:
    def __init__(self, workspace: Location, *, dry_run: bool, check_stop: Callable[[], None]) -> None:
        self._workspace = workspace
        self._dry_run = dry_run
        self._check_stop = check_stop
        self._removed: list[dict[str, Any]] = []
        self._lines_by_part: dict[Location, dict[str, Any]] = {}
        self._failures: list[str] = []

    def run(self, config: CleanupConfig, is_running: Callable[[str, str], bool]) -> dict[str, Any]:
        now = store_time(self._workspace)
        if not self._dry_run:
            self._remove_stale_markers(now)
        items, unreadable = scan_workspace(self._workspace, self._check_stop)
        policy = RetentionPolicy(config, items, now, is_running)
        reasons = {item: policy.reason_to_keep(item) or self._try_to_remove(item) for item in items}
        gone = {item.folder for item in items if not reasons[item]}
        parts, families = scan_parts(self._workspace, gone, self._check_stop)
        reasons |= {part: policy.reason_to_keep(part) or self._try_to_remove(part) for part in parts}
        if not self._dry_run:
            self._remove_old_pins(config, now)
            kept = [item for item in items if reasons[item] or item.is_published]
            self._remove_obsolete_marks(kept, families, policy, now)
        if self._failures:
            raise AirflowTorchError(
                f"{len(self._failures)} folders could not be removed, and {len(self._removed)} were. The "
                f"first: {self._failures[0]}. Run the cleanup as a user who may delete them."
            )
        counts = Counter([*reasons.values(), *["unreadable"] * unreadable])
        return {
            "version": RESULT_VERSION,
            "dry_run": self._dry_run,
            "folders": len(self._removed),
            "files": sum(line["files"] for line in self._removed),
            "bytes": sum(line["bytes"] for line in self._removed),
            "removed": sorted(self._removed, key=lambda line: -line["bytes"])[:MOST_LISTED],
            "kept": {reason: counts[reason] for reason in _REASONS},
        }

    def _try_to_remove(self, item: ScannedFolder) -> str | None:
        """Gives the reason if it stays after all."""
        self._check_stop()
        try:
            contents = list_removable(item)
            if item.is_published and not contents.count and not contents.folders:
                return "published"
            if not self._dry_run and not remove_folder(item, contents, self._check_stop):
                return "in_use"
        except FileNotFoundError:  # another cleanup is at it
            return None
        except ConnectionError:
            raise
        except OSError as error:
            log.error("Cannot remove %s: %s", item.folder, error)
            self._failures.append(f"{item.folder} ({str(error).rstrip('.')})")
            return "unreadable"
        except ConfigurationError as error:
            log.warning("%s is left alone: %s", item.folder, error)
            return "unreadable"
        self._record(item, contents)
        return "published" if item.is_published else None

    def _record(self, item: ScannedFolder, contents: OwnedFiles) -> None:
        if not contents.count:
            return
        kind = "checkpoints" if item.is_published else item.kind
        reason = {"finished": "old", "unfinished": "abandoned", "removed": "half removed"}[item.state]
        sizes = {"files": contents.count, "bytes": contents.size}
        if line := self._lines_by_part.get(item.folder):  # a part counts for a dataset that had it
            line.update({name: line[name] + size for name, size in sizes.items()})
        else:
            self._removed.append(line := {"uri": item.folder.uri, "kind": kind, "reason": reason, **sizes})
            self._lines_by_part |= {part_location(item.folder, part): line for part in contents.parts}
        verb = "Would remove" if self._dry_run else "Removed"
        log.info("%s the %s %s in %s: %s bytes.", verb, reason, kind, item.folder, f"{contents.size:,}")

    def _remove_stale_markers(self, now: float) -> None:
        for entry in list_entries(self._workspace):
            is_marker = entry.is_draft or _PROBE.fullmatch(entry.name) or NOTICE_NAME.fullmatch(entry.name)
            if is_marker and entry.kind == "file" and now - entry.modified > _STALE_SECONDS:
                with suppress(PermissionError):
                    remove_file(entry.location)

    def _remove_old_pins(self, config: CleanupConfig, now: float) -> None:
        """Only a cleanup of the whole workspace does: a pin's name does not tell its DAG."""
        if config.dag_ids is None and self._workspace / PINS in subfolders(self._workspace):
            seconds = max(config.keep_days or 0, _PIN_DAYS) * 24 * 3600
            for entry in list_entries(self._workspace / PINS):
                if entry.kind == "file" and _PIN.fullmatch(entry.name) and now - entry.modified > seconds:
                    with suppress(PermissionError):
                        remove_file(entry.location)

    def _remove_obsolete_marks(
        self, kept: list[ScannedFolder], families: Families, policy: RetentionPolicy, now: float
    ) -> None:
        scanned = {item.marked_folder.name: item.marks for item in kept}
        scanned |= {family.name: marks for family, marks in families.items() if family.folder.exists()}
        for folder in _named_by_digest(self._workspace, USAGE):
            self._check_stop()
            with suppress(PermissionError, ConfigurationError):
                if folder.name not in scanned:
                    _remove_orphans(self._workspace, folder, now)
                for mark in policy.obsolete_marks(scanned.get(folder.name, [])):
                    remove_file(mark.file.location)
        filled = {item.folder.parent for item in kept}
        for key in set(_named_by_digest(self._workspace, DATASETS)) - filled:
            remove_if_empty(key)


def _remove_orphans(workspace: Location, folder: Location, now: float) -> None:
    marks = read_marks(folder)
    if any(mark.is_live(now) for mark in marks):
        return
    paths = {mark.usage.path for mark in marks} - {""}
    if paths and not any((workspace / path).exists() for path in paths):
        for mark in marks:
            remove_file(mark.file.location)
    remove_if_empty(folder)


def _named_by_digest(workspace: Location, name: str) -> list[Location]:
    tops = [folder for folder in subfolders(workspace) if folder.name == name]
    return [folder for top in tops for folder in subfolders(top) if _DIGEST.fullmatch(folder.name)]
