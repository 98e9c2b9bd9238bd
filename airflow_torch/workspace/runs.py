"""A training task's folders, and the state that they store. `layout` shows the tree."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import (
    ABANDONED_NAME,
    ABOVE,
    CHECKPOINTS,
    CURRENT_NAME,
    HEARTBEATS,
    MIRROR_INDEX_NAME,
    MODEL_NAME,
    OUTPUT,
    OWNER_NAME,
    PUBLISHED_NAME,
    RUNS,
    SNAPSHOT_NAME,
    WORK,
    try_name,
)
from airflow_torch.workspace.usage import is_removed

FORMAT_VERSION = 1


@dataclass(frozen=True)
class LatestTry:
    """What a task's current.json says."""

    run: str  # the name of its run folder
    attempt: int
    tries: tuple[int, int] | None  # Airflow's try_number and max_tries
    inputs: dict[str, str]  # digests, by name
    code: list[str]  # the names of the inputs that the snapshot holds
    pins: Mapping[str, Any] | None
    succeeded: bool = False

    @classmethod
    def read(cls, task: Location) -> "LatestTry | None":
        if not (file := task / CURRENT_NAME).exists():
            return None
        state = read_state(file)
        return cls(
            run=state["run"],
            attempt=state["attempt"],
            tries=state.get("tries"),
            inputs=state["inputs"],
            code=state.get("code", []),
            pins=state.get("pins"),
            succeeded=state["succeeded"],
        )

    def write(self, task: Location) -> None:
        _write_state(task / CURRENT_NAME, **asdict(self))


@dataclass(frozen=True)
class TrainingAttempt:
    """One try of a training task, and the run folder that it works in."""

    run: Location
    attempt: int  # unlike Airflow's try_number, it counts only the tries that got as far as a run folder
    runs_stored_code: bool = False
    pins: Mapping[str, Any] = field(default_factory=dict)

    @property
    def token(self) -> str:
        """The same for all tries of the task."""
        return digest(self.run.parent.uri)

    @property
    def folder(self) -> Location:
        return self.run / try_name(self.attempt)

    @property
    def output(self) -> Location:
        return self.folder / OUTPUT

    @property
    def model(self) -> Location:
        return self.output / MODEL_NAME

    @property
    def checkpoints(self) -> Location:
        return self.run / CHECKPOINTS

    def has_saved(self) -> bool:
        """Whether there is anything to resume from, with the code that wrote it."""
        places = (self.checkpoints, self.run / WORK, self.output)
        return (self.run / SNAPSHOT_NAME).exists() and any(place.children() for place in places)

    def take_ownership(self) -> None:
        """From here on, an earlier try saves nothing in the run folder."""
        _write_state(self.run / OWNER_NAME, attempt=self.attempt)
        (self.run / ABANDONED_NAME).remove()
        self._take_earlier_output()
        if self.run.is_local:
            for folder in (self.output, self.checkpoints):
                Path(folder.uri).mkdir(parents=True, exist_ok=True)

    def is_owner(self) -> bool:
        return (self.run / OWNER_NAME).read_json()["attempt"] == self.attempt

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

    def _take_earlier_output(self) -> None:
        """A resumed script does not write again what it wrote before. An old try loses its way to those."""
        for earlier in (replace(self, attempt=number) for number in range(self.attempt - 1, 0, -1)):
            if earlier.output.exists():
                earlier.output.move(self.output)
                # An object store moves file by file, so a try that started no agent may have only a part.
                if self.run.is_local or (earlier.folder / HEARTBEATS).children():
                    break


def task_folder(
    workspace: Location, dag_id: str, run_id: str, task_id: str, map_index: int, airflow: str | None = None
) -> Location:
    """`airflow` is the key of the installation: two of them give their scheduled runs the same ids."""
    run = _folder_name(run_id) if airflow is None else f"{_sanitize(run_id)}-{digest([run_id, airflow])[:8]}"
    task = _folder_name(task_id) if map_index < 0 else f"{_folder_name(task_id)}@{map_index}"
    return workspace / RUNS / _folder_name(dag_id) / run / task


def has_tries(task: Location) -> bool:
    return (task / CURRENT_NAME).exists()


def run_exists(run: Location) -> bool:
    return (run / OWNER_NAME).exists() and not is_removed(run)


def mark_published(run: Location) -> None:
    _write_state(run / PUBLISHED_NAME)


def mark_abandoned(run: Location, inputs: Mapping[str, str] | None) -> None:
    """With the digests of its inputs, a later try that has the same ones may return to it."""
    _write_state(run / ABANDONED_NAME, **({} if inputs is None else {"inputs": inputs}))


def abandoned_runs(task: Location) -> Iterator[tuple[Location, dict[str, str]]]:
    """Those that a try may return to, the newest first, each with the digests of its inputs."""
    for run in sorted((run for run in task.children() if run.name.isdigit()), key=lambda run: -int(run.name)):
        is_abandoned = (file := run / ABANDONED_NAME).exists() and run_exists(run)
        if is_abandoned and (inputs := read_state(file).get("inputs")) is not None:
            yield run, inputs


def find_model(name: str, reference: Any, locate: Callable[[str | os.PathLike[str]], Location]) -> Location:
    """`reference` is the argument of that name: a training task's result, or its `model_uri`."""
    uri = reference.get("model_uri") if isinstance(reference, Mapping) else reference
    if isinstance(uri, str | os.PathLike) and (file := locate(uri)).exists() and not file.is_folder():
        return file
    raise ConfigurationError(
        f"{name} must be a training result that has a model, or its model_uri; {uri!r:.300} is no file."
    )


def read_state(file: Location) -> dict[str, Any]:
    """One of the state files. A newer format raises ConfigurationError."""
    return check_format_version(file.read_json(), FORMAT_VERSION, file.uri)


def _write_state(file: Location, **fields: Any) -> None:
    file.write_json({"version": FORMAT_VERSION, **fields})


def _folder_name(name: str) -> str:
    """A name that every store takes as one folder. Different names stay different."""
    return name if _sanitize(name) == name else f"{_sanitize(name)}-{digest(name)[:8]}"


def _sanitize(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", name)[:100]
