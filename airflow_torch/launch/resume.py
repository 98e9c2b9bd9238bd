"""Decides which run folder a new try works in: the last try's, an earlier one, or a new one."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from airflow_torch.node.heartbeat import stop_and_wait
from airflow_torch.node.processes import kill_leftovers
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.runs import (
    LatestTry,
    TrainingAttempt,
    abandoned_runs,
    has_tries,
    mark_abandoned,
    run_exists,
    task_folder,
)
from airflow_torch.workspace.usage import mark_in_use

log = logging.getLogger(__name__)


class TryCount(NamedTuple):
    """As Airflow counts a task's tries."""

    try_number: int
    max_tries: int  # only a clear raises it


def find_task_folder(
    workspace: Location, task: tuple[str, str, str, int], installation_key: str, tries: TryCount | None
) -> Location:
    """`task` is the ids of the DAG, its run and the task, and the map index."""
    shared = task_folder(workspace, *task)  # where the first release kept its tries
    if (tries is None or tries.try_number > 1) and has_tries(shared):
        return shared
    return task_folder(workspace, *task, installation_key)


def begin_attempt(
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
    mark_in_use(task)
    new = TrainingAttempt(task / "1", 1)
    digests = {name: digest(value) for name, value in {**inputs, **(code or {})}.items()}
    code_names = sorted(code or ())
    if last := LatestTry.read(task):
        previous = TrainingAttempt(task / last.run, last.attempt)
        _stop_try(previous, grace_period)
        new = _choose_run(previous, last, digests, tries, resume)
        if new.runs_stored_code:
            digests, code_names, pins = last.inputs, last.code, last.pins
        elif new.run == previous.run and not _changed_inputs(last.inputs, digests):
            # A file that has appeared since may be the script's own output, which goes on changing.
            digests = {k: v for k, v in digests.items() if k in last.inputs or not k.startswith("code/")}
        elif new.run != previous.run and run_exists(previous.run) and not last.succeeded:
            mark_abandoned(previous.run, None if resume == "never" else last.inputs)
    LatestTry(new.run.name, new.attempt, tries, digests, code_names, pins).write(task)
    new.take_ownership()
    return replace(new, pins=pins or {})


def _stop_try(previous: TrainingAttempt, grace_period: float) -> None:
    if run_exists(previous.run):
        stop_and_wait(previous.folder, grace_period)
    if leftovers := kill_leftovers(previous.token, previous.attempt + 1, grace_period):
        log.info("Ended %d processes that the last try left behind.", leftovers)


def _choose_run(
    previous: TrainingAttempt, last: LatestTry, digests: dict[str, str], tries: TryCount | None, resume: str
) -> TrainingAttempt:
    task, number = previous.run.parent, previous.attempt + 1
    same = TrainingAttempt(previous.run, number)
    before = last.tries and TryCount(*last.tries)
    is_retry = (
        tries and before and tries.max_tries == before.max_tries and tries.try_number > before.try_number
    )
    changed = _changed_inputs(last.inputs, digests)
    if resume == "never":
        reason = 'resume is "never"'
    elif not run_exists(previous.run):
        reason = "the last try's files are gone"
    elif last.succeeded and not is_retry:  # Airflow may fail to record a success, and retry
        reason = "the task was cleared after it had succeeded"
    elif resume == "auto" and is_retry and set(changed) <= set(last.code) and previous.has_saved():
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
        if previous.has_saved():
            reason += ". Its checkpoints stay: to go on from them, undo that and clear the task"
    for run, inputs in abandoned_runs(task) if resume != "never" else ():
        if not _changed_inputs(inputs, digests):
            log.info("Carrying on in %s, where an earlier try had these very inputs.", run)
            return TrainingAttempt(run, number)
    log.info("Starting afresh: %s.", reason)
    return TrainingAttempt(task / str(number), number)


def _changed_inputs(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A file that has appeared beside the script is no change: what would read it has changed too."""
    return [name for name in before if now.get(name) != before[name]]
