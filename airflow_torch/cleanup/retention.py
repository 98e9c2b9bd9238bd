"""Decides what stays. It reads and writes nothing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from pydantic import Field

from airflow_torch.cleanup.scan import ScannedFolder
from airflow_torch.settings.validation import Arguments
from airflow_torch.workspace.usage_marks import BEAT_SECONDS, SILENCE_SECONDS, Usage, UsageMark

_HOUR = 3600
_DAY = 24 * _HOUR

# The group within which `keep_last` counts, a key that sorts by age, and the folder.
_GroupedFolder = tuple[Hashable, tuple[float, float], ScannedFolder]


class CleanupConfig(Arguments):
    keep_last: int | None = Field(None, ge=0)
    keep_days: float | None = Field(None, ge=0)
    keep_failed_days: float = Field(ge=0)
    grace_hours: float = Field(ge=0)
    dag_ids: frozenset[str] | None
    dry_run: bool


class RetentionPolicy:
    """:param is_running: whether the DAG run with this DAG id and run id is queued or running"""

    def __init__(
        self,
        config: CleanupConfig,
        items: list[ScannedFolder],
        now: float,
        is_running: Callable[[str, str], bool],
    ) -> None:
        self._config = config
        self._now = now
        self._is_running = is_running
        finished = [item for item in items if item.state == "finished"]
        self._published = _newest(_published_datasets(finished), 1)
        self._latest: set[ScannedFolder] = set()
        if config.keep_last:
            self._latest = _newest(_results(finished), config.keep_last) | _last_inputs(finished)

    def reason_to_keep(self, item: ScannedFolder) -> str | None:
        """With None, a published run is past retention and still keeps its model."""
        dag_ids, users = self._config.dag_ids, {mark.usage.dag_id for mark in item.marks}
        if dag_ids is not None and not (users and users <= dag_ids):
            return "other_dags"
        if self._is_in_use(item):
            return "in_use"
        if item.state == "removed":
            return None
        if item.kind == "part":
            return self._reason_to_keep_part(item)
        if item in self._published or (item.is_published and item.state == "unfinished"):
            return "published"
        if self._is_retained(item):
            return "retention"
        if self._is_within(item.last_used, self._config.grace_hours * _HOUR):
            return "grace"
        return "in_use" if any(map(self._is_of_live_run, item.marks)) else None

    def obsolete_marks(self, marks: list[UsageMark]) -> list[UsageMark]:
        """Those of one folder that say nothing which a later one does not."""
        latest = {
            _duplicate_key(mark.usage): mark for mark in sorted(marks, key=lambda mark: mark.usage.began)
        }
        needed = {*latest.values(), max(marks, key=lambda mark: mark.file.modified, default=None)}
        # A DAG run that has failed may be cleared, and is then live again.
        seconds = max(self._config.keep_failed_days * _DAY, self._config.grace_hours * _HOUR)
        old = (m for m in marks if not m.is_live(self._now) and not self._is_within(m.file.modified, seconds))
        return [mark for mark in old if mark not in needed and not self._is_of_live_run(mark)]

    def _reason_to_keep_part(self, item: ScannedFolder) -> str | None:
        """Of one that no dataset has. The marks are its whole family's, so only its writer's count."""
        for mark in _failures(item.marks) if item.state == "finished" else ():
            if mark.usage.began - BEAT_SECONDS <= item.written <= mark.file.modified + SILENCE_SECONDS:
                if self._is_within(mark.file.modified, self._config.keep_failed_days * _DAY):
                    return "retention"
                if self._is_of_live_run(mark):
                    return "in_use"
        return "grace" if self._is_within(item.written, self._config.grace_hours * _HOUR) else None

    def _is_in_use(self, item: ScannedFolder) -> bool:
        if item.state == "unfinished" and not item.marks:  # its writer could not leave one
            return self._is_within(item.written, SILENCE_SECONDS)
        return any(mark.is_live(self._now) for mark in item.marks)

    def _is_retained(self, item: ScannedFolder) -> bool:
        days, failed_days = self._config.keep_days, self._config.keep_failed_days
        if item.state == "unfinished":
            return item.kind == "run" and self._is_within(item.last_used, max(days or 0, failed_days) * _DAY)
        return (
            (days is None and self._config.keep_last is None)
            or item in self._latest
            or self._is_within(item.last_used, (days or 0) * _DAY)
            or any(self._is_within(mark.file.modified, failed_days * _DAY) for mark in _failures(item.marks))
        )

    def _is_within(self, time: float, seconds: float) -> bool:
        return max(self._now - time, 0) < seconds

    def _is_of_live_run(self, mark: UsageMark) -> bool:
        return bool(mark.usage.run_id) and self._is_running(mark.usage.dag_id, mark.usage.run_id)


def _duplicate_key(use: Usage) -> Hashable:
    return use.task, use.state, use.is_result, use.is_published


def _failures(marks: list[UsageMark]) -> list[UsageMark]:
    """Those of tasks that have yet to succeed in their DAG run, and would need this again if cleared."""
    done = {(use.task, use.run_id) for _, use in marks if use.state == "succeeded"}
    return [mark for mark in marks if (mark.usage.task, mark.usage.run_id) not in done]


def _results(items: list[ScannedFolder]) -> Iterator[_GroupedFolder]:
    """Each task's results. Datasets whose task is unknown form one series."""
    for item in items:
        makers = [mark for mark in item.marks if mark.usage.is_result]
        if item.kind == "run":
            _, dag, _, task = item.marked_folder.path.split("/")
            began = max((mark.usage.began for mark in makers), default=item.written)
            yield (dag, task), (began, item.attempt), item
        elif makers:
            yield from (_grouped_folder(mark, item) for mark in makers)
        else:
            yield None, (item.written, 0), item


def _published_datasets(items: list[ScannedFolder]) -> Iterator[_GroupedFolder]:
    for item in items:
        if item.kind == "dataset":
            yield from (_grouped_folder(mark, item) for mark in item.marks if mark.usage.is_published)


def _grouped_folder(mark: UsageMark, item: ScannedFolder) -> _GroupedFolder:
    """S3 tells `began` in whole seconds. Of two that began in the same one, the last to end is the newer."""
    return mark.usage.task, (mark.usage.began, mark.file.modified), item


def _newest(entries: Iterable[_GroupedFolder], count: int) -> set[ScannedFolder]:
    """The last few of each series. What stands in one twice counts once."""
    series: dict[Hashable, dict[ScannedFolder, None]] = defaultdict(dict)
    for name, _, item in sorted(entries, key=lambda entry: entry[1], reverse=True):
        if len(series[name]) < count:
            series[name][item] = None
    return {item for items in series.values() for item in items}


def _last_inputs(items: list[ScannedFolder]) -> set[ScannedFolder]:
    """What each task read when it last succeeded. The marks of one try have one name."""
    marks = [mark for item in items for mark in item.marks if mark.usage.state == "succeeded"]
    tries = {mark.usage.task: mark.file.name for mark in sorted(marks, key=lambda mark: mark.usage.began)}
    names = set(tries.values())
    return {item for item in items if any(m.file.name in names and not m.usage.is_result for m in item.marks)}
