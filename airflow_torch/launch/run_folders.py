"""Where a training task keeps its work, and which of it a new try carries on from.

runs/<dag>/<run>/<task>/current.json     the latest try, and the run folder that it belongs to
runs/<dag>/<run>/<task>/<n>/             a run folder: one set of inputs, from the first try to success
    owner.json                           the one try that may save checkpoints
    published.json                       there once its model has gone out as an asset event
    abandoned.json                       there, with its inputs, if the task left it before it had succeeded
    snapshot.json                        its code
    checkpoints/
    work/                                what the script wrote in its working directory
    metrics.jsonl
    try-<n>/output/
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from airflow_torch.node.heartbeat import has_begun, stop_and_wait
from airflow_torch.node.processes import kill_leftovers
from airflow_torch.storage.digests import digest
from airflow_torch.storage.location import Location
from airflow_torch.storage.versions import check_version
from airflow_torch.workspace.layout import (
    ABANDONED_NAME,
    ABOVE,
    CHECKPOINTS,
    CURRENT_NAME,
    MIRROR_INDEX_NAME,
    OWNER_NAME,
    PUBLISHED_NAME,
    RUNS,
    SNAPSHOT_NAME,
    WORK,
)
from airflow_torch.workspace.usage import hold, is_removed

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RESUME_MODES = ("auto", "always", "never")


class TryCount(NamedTuple):
    """As Airflow counts them."""

    number: int
    most: int  # only a clear raises it


@dataclass(frozen=True)
class TrainingAttempt:
    run: Location
    attempt: int
    runs_stored_code: bool = False
    pins: Mapping[str, Any] = field(default_factory=dict)

    @property
    def token(self) -> str:
        return digest(self.run.parent.uri)

    @property
    def folder(self) -> Location:
        return self.run / f"try-{self.attempt}"

    @property
    def output(self) -> Location:
        return self.folder / "output"

    @property
    def checkpoints(self) -> Location:
        return self.run / CHECKPOINTS

    def collect_work(self) -> None:
        """Move what the script wrote in its working directory, or above it, to its output."""
        work = folder = self.run / WORK
        (work / MIRROR_INDEX_NAME).remove()
        while children := folder.children():
            for child in (one for one in children if one.name != ABOVE):
                # What it wrote to its output itself keeps its name.
                taken = (self.output / child.name).exists()
                child.move(self.output / (child.relative_to(self.run) if taken else child.name))
            folder = folder / ABOVE
        work.remove()

    def mark_succeeded(self) -> None:
        current = self.run.parent / CURRENT_NAME
        state = current.read_json()
        if state["attempt"] == self.attempt:
            current.write_json({**state, "succeeded": True})


def task_folder(workspace: Location, dag_id: str, run_id: str, task_id: str, map_index: int) -> Location:
    task = _safe(task_id) if map_index < 0 else f"{_safe(task_id)}@{map_index}"
    return workspace / RUNS / _safe(dag_id) / _safe(run_id) / task


def find_task_folder(
    workspace: Location, names: tuple[str, str, str, int], airflow: str, tries: TryCount | None
) -> Location:
    """`airflow` is the key of the installation: two of them give their scheduled runs the same ids."""
    shared = task_folder(workspace, *names)  # where the first release kept its tries
    if (tries is None or tries.number > 1) and (shared / CURRENT_NAME).exists():
        return shared
    return shared.parent.parent / f"{_plain(names[1])}-{digest([names[1], airflow])[:8]}" / shared.name


def mark_published(run: Location) -> None:
    (run / PUBLISHED_NAME).write_json({"version": FORMAT_VERSION})


def begin_try(
    task: Location,
    inputs: Mapping[str, Any],
    grace_period: float,
    tries: TryCount | None = None,
    *,
    code: Mapping[str, Any] | None = None,
    resume: str = "auto",
    pins: Mapping[str, Any] | None = None,
) -> TrainingAttempt:
    """Take over from the last try.

    `inputs` and `code`, which are the inputs that a snapshot holds, are JSON data. Only digests are stored.
    `pins` say which version of a changing input this try got. A retry that runs the stored code keeps them.
    """
    hold(task)
    current, new = task / CURRENT_NAME, TrainingAttempt(task / "1", 1)
    digests = {name: digest(value) for name, value in {**inputs, **(code or {})}.items()}
    names = sorted(code or ())
    if current.exists():
        last = check_version(current.read_json(), FORMAT_VERSION, current.uri)
        previous = TrainingAttempt(task / last["run"], last["attempt"])
        if _is_there(previous.run):
            stop_and_wait(previous.folder, grace_period)
        if leftovers := kill_leftovers(previous.token, previous.attempt + 1, grace_period):
            log.info("Ended %d processes that the last try left behind.", leftovers)
        new = _next_try(previous, last, digests, tries, resume)
        if new.runs_stored_code:
            digests, names, pins = last["inputs"], last["code"], last["pins"]
        elif new.run == previous.run and not _changed(last["inputs"], digests):
            # A file that has appeared since may be the script's own output, which goes on changing.
            digests = {k: v for k, v in digests.items() if k in last["inputs"] or not k.startswith("code/")}
        elif new.run != previous.run and _is_there(previous.run) and not last["succeeded"]:
            wanted_back = {} if resume == "never" else {"inputs": last["inputs"]}
            (previous.run / ABANDONED_NAME).write_json({"version": FORMAT_VERSION, **wanted_back})
    state = {"run": new.run.name, "attempt": new.attempt, "tries": tries, "inputs": digests, "code": names}
    current.write_json({"version": FORMAT_VERSION, **state, "pins": pins, "succeeded": False})
    (new.run / OWNER_NAME).write_json({"version": FORMAT_VERSION, "attempt": new.attempt})
    (new.run / ABANDONED_NAME).remove()
    _carry_output(new)
    return replace(new, pins=pins or {})


def _next_try(
    previous: TrainingAttempt,
    last: dict[str, Any],
    digests: dict[str, str],
    tries: TryCount | None,
    resume: str,
) -> TrainingAttempt:
    attempt, before = previous.attempt + 1, last.get("tries")
    same, fresh = (
        TrainingAttempt(previous.run, attempt),
        TrainingAttempt(previous.run.parent / str(attempt), attempt),
    )
    is_retry = bool(tries and before and tries.most == before[1] and tries.number > before[0])
    changed = _changed(last["inputs"], digests)
    if resume == "never":
        reason = 'resume is "never"'
    elif not _is_there(previous.run):
        reason = "the last try's files are gone"
    elif last["succeeded"] and not is_retry:  # Airflow may fail to record a success, and retry
        reason = "the task was cleared after it had succeeded"
    elif resume == "auto" and is_retry and set(changed) <= set(last.get("code", ())) and _has_saved(previous):
        log.info("Carrying on from the last try, with the same code and inputs.")
        return replace(same, runs_stored_code=True)
    elif not changed:
        log.info("Carrying on from the last try, whose inputs were the same.")
        return same
    elif resume == "always":
        log.info(
            'Carrying on, as resume is "always", though these have changed: %s.', ", ".join(changed[:10])
        )
        return same
    else:
        reason = f"since the last try, these have changed: {', '.join(changed[:10])}"
        if _has_saved(previous):
            reason += ". Its checkpoints stay: to go on from them, undo that and clear the task"
    if resume != "never" and (earlier := _abandoned_with(previous.run.parent, digests)):
        log.info("Carrying on in %s, where an earlier try had these very inputs.", earlier)
        return TrainingAttempt(earlier, attempt)
    log.info("Starting afresh: %s.", reason)
    return fresh


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A file that has appeared beside the script is no change: what would read it has changed too."""
    return [name for name in before if now.get(name) != before[name]]


def _is_there(run: Location) -> bool:
    return (run / OWNER_NAME).exists() and not is_removed(run)


def _has_saved(this: TrainingAttempt) -> bool:
    """Whether there is anything to resume from, with the code that wrote it."""
    places = (this.checkpoints, this.run / WORK, this.output)
    return (this.run / SNAPSHOT_NAME).exists() and any(place.children() for place in places)


def _abandoned_with(task: Location, digests: Mapping[str, str]) -> Location | None:
    runs = sorted((run for run in task.children() if run.name.isdigit()), key=lambda run: -int(run.name))
    for run in runs:
        if (file := run / ABANDONED_NAME).exists() and _is_there(run):
            inputs = check_version(file.read_json(), FORMAT_VERSION, file.uri).get("inputs")
            if inputs is not None and not _changed(inputs, digests):
                return run
    return None


def _carry_output(new: TrainingAttempt) -> None:
    """A resumed script does not write again what it wrote before. An old try loses its way to those files."""
    for earlier in (TrainingAttempt(new.run, attempt) for attempt in range(new.attempt - 1, 0, -1)):
        if earlier.output.exists():
            earlier.output.move(new.output)
            # An object store moves file by file, so a try that died before its agents began has only a part.
            if new.run.is_local or has_begun(earlier.folder):
                break
    if new.run.is_local:
        for folder in (new.output, new.checkpoints):
            Path(folder.uri).mkdir(parents=True, exist_ok=True)


def _safe(name: str) -> str:
    """A name that every store takes as one folder. Different names stay different."""
    return name if _plain(name) == name else f"{_plain(name)}-{digest(name)[:8]}"


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", name)[:100]
