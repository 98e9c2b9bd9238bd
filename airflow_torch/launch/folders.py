"""Where a training task keeps its work, and which of it a new try carries on from.

runs/<dag>/<run>/<task>/current.json     the latest try, and the run folder that it belongs to
runs/<dag>/<run>/<task>/<n>/             a run folder: one set of inputs, from the first try to success
    owner.json                           the one try that may save checkpoints
    checkpoints/
    metrics.jsonl
    try-<n>/output/
"""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_torch.contracts.digests import digest
from airflow_torch.contracts.job import METRIC_PARTS, OWNER_NAME
from airflow_torch.contracts.versions import check_version
from airflow_torch.launch.presence import has_begun, stop_and_wait
from airflow_torch.launch.processes import sweep
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_CURRENT_NAME = "current.json"


@dataclass(frozen=True)
class Try:
    run: Location
    attempt: int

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
        return self.run / "checkpoints"

    def mark_succeeded(self) -> None:
        current = self.run.parent / _CURRENT_NAME
        state = current.read_json()
        if state["attempt"] == self.attempt:
            current.write_json({**state, "succeeded": True})
            (self.run / METRIC_PARTS).remove()


def task_folder(workspace: Location, dag_id: str, run_id: str, task_id: str, map_index: int) -> Location:
    task = _safe(task_id) if map_index < 0 else f"{_safe(task_id)}@{map_index}"
    return workspace / "runs" / _safe(dag_id) / _safe(run_id) / task


def begin_try(task: Location, inputs: dict[str, Any], grace_period: float) -> Try:
    """Take over from the last try. `inputs` is JSON data; only its digests are stored."""
    current = task / _CURRENT_NAME
    digests = {name: digest(value) for name, value in inputs.items()}
    if current.exists():
        last = check_version(current.read_json(), FORMAT_VERSION, current.uri)
        previous = Try(task / last["run"], last["attempt"])
        stop_and_wait(previous.folder, grace_period)
        if leftovers := sweep(previous.token, previous.attempt + 1, grace_period):
            log.info("Ended %d processes that the last try left behind.", leftovers)
        new = _follow(previous, last, digests)
    else:
        new = Try(task / "1", 1)
    current.write_json(
        {
            "version": FORMAT_VERSION,
            "run": new.run.name,
            "attempt": new.attempt,
            "inputs": digests,
            "succeeded": False,
        }
    )
    (new.run / OWNER_NAME).write_json({"version": FORMAT_VERSION, "attempt": new.attempt})
    _carry_output(new)
    return new


def _follow(previous: Try, last: dict[str, Any], digests: dict[str, str]) -> Try:
    attempt = previous.attempt + 1
    changed = [name for name in digests if last["inputs"].get(name, digests[name]) != digests[name]]
    if last["succeeded"]:
        log.info("Starting afresh: the task was cleared after it had succeeded.")
    elif changed:
        log.info("Starting afresh: since the last try, these have changed: %s.", ", ".join(changed))
    else:
        log.info("Carrying on from the last try, whose inputs were the same.")
        return Try(previous.run, attempt)
    return Try(previous.run.parent / str(attempt), attempt)


def _carry_output(new: Try) -> None:
    """A resumed script does not write again what it wrote before. An old try loses its way to those files."""
    for earlier in (Try(new.run, attempt) for attempt in range(new.attempt - 1, 0, -1)):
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
    plain = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", name)[:100]
    return plain if plain == name else f"{plain}-{digest(name)[:8]}"
