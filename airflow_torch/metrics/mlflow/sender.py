"""Brings one MLflow run up to date with a run folder.

MLflow cannot delete a point, and drops a repeated one only if its time and value are the same too. So a step
is sent once a checkpoint lies beyond it, and no resume will run it again. A tag of the run says how far the
sending has come, so whoever comes next goes on from there.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from airflow_torch.metrics.history import HistoryReader, Row, fit_folders
from airflow_torch.metrics.mlflow.record import Ending, RunRecord
from airflow_torch.metrics.mlflow.runs import mark_ended, mark_running, millis, open_run, valid_name
from airflow_torch.metrics.mlflow.server import Server, as_pairs, tags_of
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.checkpoint_steps import committed_step
from airflow_torch.workspace.layout import CHECKPOINTS, FIT_PATTERN, fit_name

log = logging.getLogger(__name__)

_SENT_TAG = "airflow_torch.sent"
_POINTS_IN_BATCH = 999  # MLflow's limit, less the tag
# A training that has logged for so long may never save, and is shown all the same.
_SECONDS_WITHOUT_CHECKPOINT = 20


class _Sent(NamedTuple):
    step: int = -1
    digest: str = ""  # of all rows so far
    segment: str = ""  # the history's newest, when they were last compared

    def after(self, row: Row) -> "_Sent":
        chained = digest([self.digest, row["step"], sorted(row["metrics"].items())])
        return self._replace(step=row["step"], digest=chained)


class _RewrittenError(Exception):
    """Steps that MLflow has were run again, with other values."""


class RunSender:
    """:param on_progress: is called after each batch, and may raise to break off"""

    def __init__(
        self,
        server: Server,
        record: RunRecord,
        folder: Location,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.run_id: str | None = None
        self._server = server
        self._record = record
        self._folder = folder
        self._on_progress = on_progress
        self._run: dict[str, Any] = {}  # empty while the server must be asked how far it is
        self._tags: dict[str, str] = {}
        self._histories: dict[str, HistoryReader] = {}

    @property
    def run_url(self) -> str:
        return f"{self._server.url}/#/experiments/{self._run['info']['experiment_id']}/runs/{self.run_id}"

    def send(self, ending: Ending | None = None) -> None:
        try:
            try:
                self._send(ending)
            except _RewrittenError:
                if RunRecord.read(self._folder) is None:  # it was being removed, and only seemed shorter
                    return
                log.warning(
                    "Steps that MLflow has were run again with other values, and it cannot delete a point. "
                    "So its run %s is deleted, and a new one gets the whole history.",
                    self.run_id,
                )
                self._server.post("runs/delete", run_id=self.run_id)
                self._run = {}
                self._send(ending)
        except BaseException:
            self._run = {}
            raise

    def rows_to_send(self, ending: Ending) -> Iterator[tuple[str, Iterator[Row]]]:
        """From the first step on, for each fit."""
        for fit, history in self._fits():
            yield fit, _before(self._limit(fit, history, _Sent(), ending), history.rows())

    def _send(self, ending: Ending | None) -> None:
        if not self._run:
            self._run = open_run(self._server, self._record)
            self.run_id, self._tags = self._run["info"]["run_id"], tags_of(self._run)
            if ending is None:
                mark_running(self._server, self._record, self._run)
            self._on_progress()
        for fit, history in self._fits():
            self._send_fit(fit, history, ending)
        if ending:
            self._send_result(ending)
            mark_ended(self._server, self._record, self._run, ending.status, ending.time)

    def _fits(self) -> Iterator[tuple[str, HistoryReader]]:
        """By the names of their folders, and the first by none."""
        for folder in fit_folders(self._folder):
            fit = "" if folder == self._folder else folder.name
            yield fit, self._histories.setdefault(fit, HistoryReader(folder))

    def _limit(self, fit: str, history: HistoryReader, sent: _Sent, ending: Ending | None) -> float:
        """The first step that may still change. A checkpoint's own does: validation comes after it."""
        if ending and ending.is_last:
            return float("inf")
        checkpoints = self._folder / CHECKPOINTS
        # The callbacks give the first fit's checkpoints a folder too.
        places = [checkpoints / fit] if fit else [checkpoints, checkpoints / fit_name(1)]
        if steps := [step for place in places if (step := committed_step(place)) is not None]:
            return max(steps)
        first, last = next(history.rows(), None), history.last_row()
        if first and last and (sent.digest or last["time"] - first["time"] > _SECONDS_WITHOUT_CHECKPOINT):
            return float(last["step"])
        return 0

    def _send_fit(self, fit: str, history: HistoryReader, ending: Ending | None) -> None:
        tag = f"{_SENT_TAG}.{fit}".rstrip(".")
        sent = _Sent(*json.loads(self._tags.get(tag, "[]")))
        if (limit := self._limit(fit, history, sent, ending)) <= sent.step + 1:
            return
        if (segment := history.newest_segment()) != sent.segment or limit == float("inf"):
            self._compare(history, sent)
            sent = sent._replace(segment=segment)
            self._tags[tag] = json.dumps(sent)
        points: list[dict[str, Any]] = []
        for row in _before(limit, history.rows(after=sent.step)):
            if len(points) + len(row["metrics"]) > _POINTS_IN_BATCH:
                self._log(points, {tag: json.dumps(sent)})
                points = []
            points += _points(row, f"{fit}/" if fit else "")
            sent = sent.after(row)
        self._log(points, {tag: json.dumps(sent)})

    def _compare(self, history: HistoryReader, sent: _Sent) -> None:
        now = _Sent()
        for count, row in enumerate(_before(sent.step + 1, history.rows()), 1):
            now = now.after(row)
            if count % 10_000 == 0:
                self._on_progress()
        if now.digest != sent.digest:
            raise _RewrittenError

    def _send_result(self, ending: Ending) -> None:
        """The metrics that the history lacks, as those of a `metrics.json`."""
        if ending.metrics:
            logged = self._server.get("runs/get", run_id=self.run_id)["run"]["data"].get("metrics", ())
            known = {re.sub(f"^{FIT_PATTERN}/", "", point["key"]) for point in logged}
            new = {name: value for name, value in ending.metrics.items() if valid_name(name) not in known}
            self._log(_points({"step": ending.step, "time": ending.time, "metrics": new}), {})

    def _log(self, points: list[dict[str, Any]], tags: dict[str, str]) -> None:
        """The tags go with the last points, and MLflow stores them after those."""
        for start in range(0, len(points), _POINTS_IN_BATCH):
            end = start + _POINTS_IN_BATCH
            with_last = as_pairs(tags if end >= len(points) else {})
            self._server.post("runs/log-batch", run_id=self.run_id, metrics=points[start:end], tags=with_last)
            self._on_progress()
        self._tags |= tags


def _before(limit: float, rows: Iterator[Row]) -> Iterator[Row]:
    return takewhile(lambda row: row["step"] < limit, rows)


def _points(row: Row, prefix: str = "") -> list[dict[str, Any]]:
    where = {"step": row["step"], "timestamp": millis(row["time"])}
    return [
        {"key": valid_name(prefix + name), "value": "NaN" if value is None else value, **where}
        for name, value in row["metrics"].items()
    ]
