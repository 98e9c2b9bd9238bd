"""The report of a training task, made from its agents' events and carried from try to try."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from typing import TYPE_CHECKING, Any

from airflow_torch.launch.failures import describe, first_failure
from airflow_torch.metrics.curves import Bucket, Curves
from airflow_torch.reports.advice import advice
from airflow_torch.reports.job import JobHistory
from airflow_torch.reports.report import TaskReport, shrunk
from airflow_torch.reports.summary import summarize

if TYPE_CHECKING:
    from airflow_torch.launch.job_record import JobRecord
    from airflow_torch.launch.launcher import JobStatus
    from airflow_torch.storage.location import Location

_MAX_CATCH_UP_BYTES = 32 << 20
_MAX_MARKS = 60
_MAX_RANKS = 64


class TrainingReport(TaskReport):
    kind = "training"

    def __init__(self, try_number: int = 0) -> None:
        super().__init__(try_number)
        self._uri: str | None = None
        self._folder: Location | None = None
        self._world_size = 0
        self._fit = 1  # that the curves and checkpoints belong to
        self._curves = Curves()
        self._metric_count = 0
        self._checkpoints: list[int] = []
        self._saved: dict[str, Any] | None = None  # the newest checkpoint's step and time, as far as known
        self._starts: list[dict[str, Any]] = []  # one for each life of the ranks
        self._progress: dict[str, Any] = {}
        self._ranks: dict[int, dict[str, Any]] = {}
        self._note: str | None = None
        self._job: str | None = None
        self._seen: dict[int, tuple[int, int]] = {}  # how far it has seen that job's events, by node
        self._jobs = JobHistory()
        self._description: Mapping[str, Any] = {}

    def carry_on(self, earlier: Mapping[str, Any]) -> None:
        super().carry_on(earlier)
        self._uri, self._curves = earlier["uri"], Curves.unpack(earlier)
        self._checkpoints, self._starts = earlier["checkpoints"], earlier["starts"]
        self._fit, self._saved = earlier.get("fit", 1), earlier.get("saved")
        self._progress = earlier["progress"]
        self._job, self._metric_count = earlier.get("job"), earlier["metric_count"]
        self._seen = {node: (segment, count) for node, segment, count in earlier.get("seen", ())}
        self._jobs, self._description = JobHistory(earlier.get("jobs")), earlier.get("summary", {})

    def begin(self, try_folder: Location, record: JobRecord) -> Mapping[int, tuple[int, int]] | None:
        """Another folder than the last try's means that training starts afresh."""
        folder, job = try_folder.parent, try_folder.name
        with self._lock:
            if is_afresh := self._uri not in (None, folder.uri):
                self._curves, self._checkpoints, self._starts, self._failures = Curves(), [], [], []
                self._saved = None
            if (self._uri, self._job) != (folder.uri, job):
                self._seen, self._ranks, self._progress, self._note = {}, {}, {}, None
                self._start(restart=False)
                self._jobs.begin(record, self._try_number, is_afresh=is_afresh)
            self._folder, self._uri, self._job = folder, folder.uri, job
            self._world_size, self._description = record.world_size, record.description
            return dict(self._seen) if self.is_shown else None

    def observe(self, event: Mapping[str, Any], host: str) -> None:
        with self._lock:
            if "offset" in event:
                if event["offset"] <= self._seen.get(event["node"], (0, 0)):
                    return
                self._seen[event["node"]] = event["offset"]
            match event["type"]:
                case "ranks":
                    self._read_stats(event["ranks"], host)
                case "updates":
                    for update in event["updates"]:
                        self._apply_update(update)
                case "note":
                    self._note = event["text"]
                case "restart" | "job_restart":
                    self._read_stats(event.get("ranks", []), host)
                    self._jobs.observe_restart(event, host)
                    if failure := first_failure(event.get("failures", [])):
                        summary = describe({**failure, "host": host})
                        self._note_failure("Restart", summary, failure.get("traceback", ""))
                    if event["node"] == 0:
                        self._start(restart=True)

    def observe_nodes(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        with self._lock:
            self._jobs.observe_nodes(states)
            if saved_at := states.get(0, {}).get("saved_at"):
                self._saved = {"step": None, "time": round(saved_at)}

    def observe_status(self, status: JobStatus | None, trouble: Exception | None = None) -> None:
        with self._lock:
            self._jobs.observe_status(status, trouble)

    def _start(self, *, restart: bool) -> None:
        start = {"try": self._try_number, "restart": restart, "step": None}
        self._starts = [*self._starts[1 - _MAX_MARKS :], start]

    @property
    def _has_rewound(self) -> bool:
        """Whether the step at which the ranks began is known yet."""
        return self._starts[-1]["step"] is not None

    def _read_stats(self, ranks: list[dict[str, Any]], host: str) -> None:
        for rank in map(dict, ranks):
            # Ranks that have restarted are at step 0 until they resume.
            if (progress := rank.pop("progress", None)) and (
                progress["step"] or not self._progress.get("step")
            ):
                self._progress = progress
            # A rank that has ended tells no memory.
            self._ranks[rank["rank"]] = {**self._ranks.get(rank["rank"], {}), **rank, "host": host}
            self._note = None

    def _apply_update(self, update: Mapping[str, Any]) -> None:
        if update["kind"] == "resumed":
            self._rewind(update["step"], update["fit"])
        elif update["kind"] == "checkpoint":
            if not self._has_rewound:
                self._rewind(0)
            self._checkpoints.append(update["step"])
            self._saved = {"step": update["step"], "time": update.get("time")}
            if len(self._checkpoints) > _MAX_MARKS:
                # Of the older ones, the one that is closest to its neighbour goes.
                steps = self._checkpoints
                del steps[min(range(1, len(steps) - 3), key=lambda i: steps[i + 1] - steps[i - 1])]
        elif update["kind"] == "curves":
            self._metric_count = update["metrics"]
            self._extend_curves(update["curves"])

    def _extend_curves(self, curves: list[dict[str, Any]]) -> None:
        if not self._has_rewound:
            # What a script logs at step 0 may come before its resume, so it tells nothing yet.
            if len(self._starts) > 1 and not any(curve["buckets"][-1][0] for curve in curves):
                return
            self._rewind(0)
        for curve in curves:
            self._curves.extend(curve["name"], map(Bucket._make, curve["buckets"]), curve["last"])

    def _rewind(self, step: int, fit: int = 1) -> None:
        if fit != self._fit:
            self._fit, self._curves, self._checkpoints = fit, Curves(), []
        whole_until = self._curves.rewind(step)
        self._checkpoints = [saved for saved in self._checkpoints if saved < step] + ([step] if step else [])
        self._starts[-1] |= {"step": step, "fit": fit}
        if step != (self._saved or {}).get("step"):
            self._saved = {"step": step, "time": None} if step else None
        if whole_until < step and self._folder:  # a try that was killed or cleared made no last report
            from airflow_torch.metrics.history import fit_folder, rows_between

            folder = fit_folder(self._folder, fit)
            with suppress(OSError):
                self._curves.catch_up(rows_between(folder, whole_until, step, _MAX_CATCH_UP_BYTES))

    def _body(self, room: int) -> dict[str, Any]:
        ranks = [self._ranks[number] for number in sorted(self._ranks)]
        timed = [rank["phases"] for rank in ranks if rank.get("phases")]
        phases = {name: round(fmean(t.get(name, 0) for t in timed), 2) for name in timed[0]} if timed else {}
        facts = {
            "uri": self._uri,
            "model_uri": self._result.get("model_uri"),
            "world_size": self._world_size,
            "note": self._note,
            "progress": self._progress,
            "phases": phases,
            "advice": advice(ranks),
            "ranks": [{key: one[key] for key in one if key != "steady"} for one in ranks[:_MAX_RANKS]],
            "fit": self._fit,
            "starts": self._starts,
            "checkpoints": self._checkpoints,
            "saved": self._saved,
            "failures": self._failures,
            "metric_count": self._metric_count,
            "jobs": self._jobs.document(),
        }
        summary = summarize(
            self._description, self._curves, self._jobs, self._progress, self._result, room // 4
        )
        facts = shrunk(facts, room // 2) | {"summary": summary}
        facts |= {"job": self._job, "seen": [[node, *offset] for node, offset in self._seen.items()]}
        return facts | self._curves.pack(room - len(json.dumps(facts)))
