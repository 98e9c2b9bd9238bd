"""Compares a model with the last one that was published to its asset, and lets one task at a time do so.

The lock works on any store that lists what has been written to it:

claims/<digest of the asset>/<time>-<id>.json

A task writes its claim, then lists the folder, and proceeds only if no other claim counts. So of two tasks,
at least one sees the other. The later one withdraws. A claim outlasts `execute`, since Airflow records the
event only afterwards, together with the task's success: it counts until Airflow says that its task has ended.
"""

import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.settings.arguments import suggest
from airflow_torch.storage.directories import DirEntry, list_entries, remove_file, store_time
from airflow_torch.storage.format_version import stored_fields
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import PUBLISH_LOCKS

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Under `dag.test()` nothing tells Airflow of a task's death, so there a claim also ends with time.
UNSUPERVISED_SECONDS = 60.0
_PAUSE_SECONDS = 1.0
_CLAIM_NAME = re.compile(r"\d{20}-[0-9a-f]{32}\.json")

_FIRST_PAGE = 100


@dataclass(frozen=True)
class PublishRule:
    metric: str
    higher_is_better: bool
    margin: float

    def score(self, model: Any) -> float | None:
        """Of a training task's result. None if it is not finite."""
        if not isinstance(model, Mapping) or not {"metrics", "uri", "model_uri"} <= model.keys():
            raise ConfigurationError(f"model must be a training task's output, not {model!r}.")
        metrics = model["metrics"]
        if self.metric not in metrics:
            known = suggest(self.metric, metrics) if metrics else "It logged none: call run.log."
            raise ConfigurationError(f"The run logged no metric {self.metric!r}. {known}")
        return self._find_score(model)

    def last_score(self, read_events: Callable[[int | None], list[Mapping[str, Any]]]) -> float | None:
        """`read_events` gives what the asset's events carry, the newest first: that many, or all."""
        for most in (_FIRST_PAGE, None):
            results = read_events(most)
            # An event that someone made by hand may have no metrics.
            scores = [score for score in map(self._find_score, results) if score is not None]
            if scores or len(results) < _FIRST_PAGE:
                break
        return scores[0] if scores else None

    def reason_to_skip(self, score: float, last: float | None) -> str | None:
        if last is not None and (score - last if self.higher_is_better else last - score) <= self.margin:
            by = f" by over {self.margin:g}" if self.margin else ""
            return f"{self.metric} {score:g} does not beat {last:g}{by}."
        return None

    def _find_score(self, result: Mapping[str, Any]) -> float | None:
        metrics = result.get("metrics")
        value = metrics.get(self.metric) if isinstance(metrics, Mapping) else None
        return value if isinstance(value, int | float) else None


@dataclass(frozen=True)
class Publisher:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    is_supervised: bool

    def __str__(self) -> str:
        index = f"[{self.map_index}]" if self.map_index >= 0 else ""
        return f"{self.dag_id}.{self.task_id}{index} of the run {self.run_id}"


@contextmanager
def lock_asset(
    workspace: Location,
    asset: str,
    me: Publisher,
    is_running: Callable[[Publisher], bool],
    check_stop: Callable[[], None],
) -> Iterator[None]:
    """Waits until no other task's claim counts. Ours stays, unless the block raises."""
    folder = workspace / PUBLISH_LOCKS / digest(asset)
    mine = folder / f"{time.time_ns():020}-{uuid.uuid4().hex}.json"
    awaited: set[Publisher] = set()
    try:
        while True:
            check_stop()
            files = {entry.name: entry for entry in list_entries(folder) if _CLAIM_NAME.fullmatch(entry.name)}
            is_written = files.pop(mine.name, None) is not None
            others = {name: who for name, file in files.items() if (who := _live_owner(file, me, is_running))}
            if is_written and not others:
                break
            if any(name < mine.name for name in others):
                if is_written:
                    remove_file(mine)
            elif not is_written:
                mine.write_json({"version": FORMAT_VERSION, **asdict(me)})
                continue
            for other in set(others.values()) - awaited:
                log.info("Waiting for %s, which publishes to the same asset.", other)
                awaited.add(other)
            time.sleep(_PAUSE_SECONDS)
        yield
    except Exception:
        with suppress(OSError):
            remove_file(mine)
        raise


def _live_owner(file: DirEntry, me: Publisher, is_running: Callable[[Publisher], bool]) -> Publisher | None:
    """None if the claim no longer counts. It is then removed."""
    with suppress(DamagedDataError):
        try:
            fields = stored_fields(file.location.read_json(), FORMAT_VERSION, file.location.uri)
        except FileNotFoundError:  # withdrawn; it may be written again at any moment
            return None
        who = Publisher(**fields)
        is_earlier_try = str(who) == str(me) and who.try_number <= me.try_number
        if not is_earlier_try and is_running(who) and (who.is_supervised or _is_recent(file)):
            return who
    remove_file(file.location)
    return None


def _is_recent(file: DirEntry) -> bool:
    return store_time(file.location.parent) - file.modified < UNSUPERVISED_SECONDS
