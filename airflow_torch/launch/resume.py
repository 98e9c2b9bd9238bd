"""Decides which run folder a new attempt works in: the last attempt's, an earlier one, or a new one."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from airflow_torch.node.heartbeat import may_still_run, stop_and_wait
from airflow_torch.node.processes import kill_leftovers
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.runs import (
    LatestAttempt,
    TrainingAttempt,
    abandoned_runs,
    has_attempts,
    mark_abandoned,
    run_exists,
    task_folder_for,
)
from airflow_torch.workspace.usage import mark_in_use

log = logging.getLogger(__name__)


class TryCount(NamedTuple):
    """As Airflow counts a task's tries."""

    try_number: int
    max_tries: int  # only a clear raises it


def find_task_folder(
    workspace: Location, task_ids: tuple[str, str, str, int], installation_key: str, tries: TryCount | None
) -> Location:
    """`task_ids` are those of the DAG, its run and the task, and the map index."""
    shared = task_folder_for(workspace, *task_ids)  # where the first release kept its attempts
    if (tries is None or tries.try_number > 1) and has_attempts(shared):
        return shared
    return task_folder_for(workspace, *task_ids, installation_key)


def begin_attempt(
    task_folder: Location,
    inputs: Mapping[str, Any],
    grace_period: float,
    tries: TryCount | None = None,
    *,
    code: Mapping[str, Any] | None = None,
    resume: str = "auto",
    input_versions: Mapping[str, Any] | None = None,
) -> TrainingAttempt:
    """Take over from the last attempt.

    `code` is the inputs that the code snapshot holds, `inputs` the others. Only their digests are stored.
    `input_versions` are those of the inputs that may change. A retry that runs the stored code keeps them.
    """
    mark_in_use(task_folder)
    new = TrainingAttempt(task_folder / "1", 1)
    digests = {name: digest(value) for name, value in {**inputs, **(code or {})}.items()}
    code_names = sorted(code or ())
    if last := LatestAttempt.read(task_folder):
        previous = last.attempt(task_folder)
        _stop_attempt(previous, grace_period)
        new = _choose_run(previous, last, digests, tries, resume)
        if new.runs_stored_code:
            digests, code_names, input_versions = last.inputs, last.code, last.input_versions
        elif new.run_folder == previous.run_folder and not _changed_inputs(last.inputs, digests):
            # A file that has appeared since may be the script's own output, which goes on changing.
            digests = {k: v for k, v in digests.items() if k in last.inputs or not k.startswith("code/")}
        elif new.run_folder != previous.run_folder and run_exists(previous.run_folder) and not last.succeeded:
            mark_abandoned(previous.run_folder, None if resume == "never" else last.inputs)
    LatestAttempt(new.run_folder.name, new.number, tries, digests, code_names, input_versions).write(
        task_folder
    )
    new.take_ownership(may_still_run)
    return replace(new, input_versions=input_versions or {})


def _stop_attempt(previous: TrainingAttempt, grace_period: float) -> None:
    if run_exists(previous.run_folder):
        stop_and_wait(previous.folder, grace_period)
    if leftovers := kill_leftovers(previous.process_tag, previous.number + 1, grace_period):
        log.info("Ended %d processes that the last try left behind.", leftovers)


def _choose_run(
    previous: TrainingAttempt,
    last: LatestAttempt,
    digests: dict[str, str],
    tries: TryCount | None,
    resume: str,
) -> TrainingAttempt:
    task_folder, number = previous.run_folder.parent, previous.number + 1
    same = TrainingAttempt(previous.run_folder, number)
    is_retry = follows_by_retry(last, tries)
    changed = _changed_inputs(last.inputs, digests)
    if resume == "never":
        reason = 'resume is "never"'
    elif not run_exists(previous.run_folder):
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
    for run_folder, inputs in abandoned_runs(task_folder) if resume != "never" else ():
        if not _changed_inputs(inputs, digests):
            log.info("Carrying on in %s, where an earlier try had these very inputs.", run_folder)
            return TrainingAttempt(run_folder, number)
    log.info("Starting afresh: %s.", reason)
    return TrainingAttempt(task_folder / str(number), number)


def follows_by_retry(last: LatestAttempt, tries: TryCount | None) -> bool:
    """Whether Airflow has made this try by itself, with no person's clear since the last."""
    if not (tries and last.tries):
        return False
    before = TryCount(*last.tries)
    return tries.max_tries == before.max_tries and tries.try_number > before.try_number


def has_same_inputs(last: LatestAttempt, inputs: Mapping[str, Any]) -> bool:
    return not _changed_inputs(last.inputs, {name: digest(value) for name, value in inputs.items()})


def _changed_inputs(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A file that has appeared beside the script is no change: what would read it has changed too."""
    return [name for name in before if now.get(name) != before[name]]
