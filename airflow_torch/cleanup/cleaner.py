"""One cleanup of a workspace, from the scan to the result."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from airflow_torch.cleanup.owned_files import OwnedFiles, list_removable
from airflow_torch.cleanup.removal import remove_folder
from airflow_torch.cleanup.retention import CleanupConfig, RetentionPolicy
from airflow_torch.cleanup.scan import ScannedFolder, scan_workspace
from airflow_torch.cleanup.stale_files import remove_obsolete_marks, remove_stale_markers
from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.storage.directories import store_time
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

RESULT_VERSION = 1
MOST_LISTED = 100
_REASONS = ("in_use", "grace", "retention", "published", "other_dags", "unreadable")


class Cleaner:
    def __init__(self, workspace: Location, *, dry_run: bool, check_stop: Callable[[], None]) -> None:
        self._workspace = workspace
        self._dry_run = dry_run
        self._check_stop = check_stop
        self._removed: list[dict[str, Any]] = []
        self._failures: list[str] = []

    def run(self, config: CleanupConfig, is_running: Callable[[str, str], bool]) -> dict[str, Any]:
        now = store_time(self._workspace)
        if not self._dry_run:
            remove_stale_markers(self._workspace, now)
        items, unreadable = scan_workspace(self._workspace, self._check_stop)
        policy = RetentionPolicy(config, items, now, is_running)
        reasons = {item: policy.reason_to_keep(item) or self._try_to_remove(item) for item in items}
        if not self._dry_run:
            kept = [item for item in items if reasons[item] or item.is_published]
            remove_obsolete_marks(self._workspace, kept, policy, now, self._check_stop)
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
        self._removed.append({"uri": item.folder.uri, "kind": kind, "reason": reason, **sizes})
        verb = "Would remove" if self._dry_run else "Removed"
        log.info("%s the %s %s in %s: %s bytes.", verb, reason, kind, item.folder, f"{contents.size:,}")
