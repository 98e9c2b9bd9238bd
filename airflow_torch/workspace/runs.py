"""A training task's folders, and the state that they store. `layout` shows the tree."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import (
    ABANDONED_NAME,
    CHECKPOINTS,
    CURRENT_NAME,
    HEARTBEATS,
    MIRROR_INDEX_NAME,
    OUTPUT,
    OWNER_NAME,
    PARENT_DIR,
    PUBLISHED_NAME,
    RUNS,
    SNAPSHOT_NAME,
    WORK,
    try_name,
)
from airflow_torch.workspace.model_files import model_in
from airflow_torch.workspace.usage import is_removed

FORMAT_VERSION = 1


@dataclass(frozen=True)
class LatestAttempt:
    """What a task's current.json says."""

    run_folder: str  # the name of its run folder
    number: int
    tries: tuple[int, int] | None  # Airflow's try_number and max_tries
    inputs: dict[str, str]  # digests, by name
    code: list[str]  # the names of the inputs that the code snapshot holds
    input_versions: Mapping[str, Any] | None
    succeeded: bool = False

    @classmethod
    def read(cls, task_folder: Location) -> "LatestAttempt | None":
        if not (file := task_folder / CURRENT_NAME).exists():
            return None
        state = read_state(file)
        return cls(
            run_folder=state["run"],
            number=state["attempt"],
            tries=state.get("tries"),
            inputs=state["inputs"],
            code=state.get("code", []),
            input_versions=state.get("pins"),
            succeeded=state["succeeded"],
        )

    def attempt(self, task_folder: Location) -> "TrainingAttempt":
        return TrainingAttempt(task_folder / self.run_folder, self.number)

    def write(self, task_folder: Location) -> None:
        _write_state(
            task_folder / CURRENT_NAME,
            run=self.run_folder,
            attempt=self.number,
            tries=self.tries,
            inputs=self.inputs,
            code=self.code,
            pins=self.input_versions,
            succeeded=self.succeeded,
        )


@dataclass(frozen=True)
class TrainingAttempt:
    """One attempt at training, and the run folder that it works in."""

    run_folder: Location
    number: int  # counts only those of Airflow's tries that got as far as a run folder
    runs_stored_code: bool = False
    input_versions: Mapping[str, Any] = field(default_factory=dict)

    @property
    def process_tag(self) -> str:
        """The same for all attempts of the task."""
        return digest(self.run_folder.parent.uri)

    @property
    def folder(self) -> Location:
        return self.run_folder / try_name(self.number)

    @property
    def output(self) -> Location:
        """In its own folder, unless it goes on in that of an earlier attempt."""
        owner = {} if self.run_folder.is_local else self._read_owner()
        number = owner.get("output") if owner.get("attempt") == self.number else None
        return self.run_folder / try_name(number or self.number) / OUTPUT

    def find_model(self) -> Location | None:
        return model_in(self.output)

    @property
    def checkpoints(self) -> Location:
        return self.run_folder / CHECKPOINTS

    def has_saved(self) -> bool:
        """Whether there is anything to resume from, with the code that wrote it."""
        places = (self.checkpoints, self.run_folder / WORK, self.output)
        return (self.run_folder / SNAPSHOT_NAME).exists() and any(place.children() for place in places)

    def take_ownership(self, may_still_run: Callable[[Location], bool]) -> None:
        """From here on, an earlier attempt saves nothing in the run folder.

        :param may_still_run: whether an agent of the attempt in that folder may be alive
        """
        last = {} if self.run_folder.is_local else self._read_owner()
        _write_state(self.run_folder / OWNER_NAME, attempt=self.number)
        (self.run_folder / ABANDONED_NAME).remove()
        if kept := self._output_to_keep(last, may_still_run):
            _write_state(self.run_folder / OWNER_NAME, attempt=self.number, output=kept)
        else:
            self._take_earlier_output()
        if self.run_folder.is_local:
            for folder in (self.output, self.checkpoints):
                Path(folder.uri).mkdir(parents=True, exist_ok=True)

    def is_owner(self) -> bool:
        return (self.run_folder / OWNER_NAME).read_json()["attempt"] == self.number

    def collect_work(self) -> None:
        """Move what the script wrote in its working directory, or above it, to its output."""
        work = folder = self.run_folder / WORK
        output = self.output
        (work / MIRROR_INDEX_NAME).remove()
        while children := folder.children():
            for child in (one for one in children if one.name != PARENT_DIR):
                # What it wrote to its output itself keeps its name.
                taken = (output / child.name).exists()
                child.move(output / (child.relative_to(self.run_folder) if taken else child.name))
            folder = folder / PARENT_DIR
        work.remove()

    def mark_succeeded(self) -> None:
        current = self.run_folder.parent / CURRENT_NAME
        state = current.read_json()
        if state["attempt"] == self.number:
            current.write_json({**state, "succeeded": True})

    def _read_owner(self) -> dict[str, Any]:
        return read_state(file) if (file := self.run_folder / OWNER_NAME).exists() else {}

    def _output_to_keep(self, last: dict[str, Any], may_still_run: Callable[[Location], bool]) -> int | None:
        """A store would copy the last owner's output to move it, so it stays, unless that may still write.

        An agent that has not begun yet will find that its attempt is no longer the owner.
        """
        if not last or may_still_run(folder := self.run_folder / try_name(last["attempt"])):
            return None
        # An attempt that started no agent may have been killed with only a part of the output moved.
        return last.get("output") or (last["attempt"] if (folder / HEARTBEATS).children() else None)

    def _take_earlier_output(self) -> None:
        """A resumed script does not write its earlier files again. An old attempt loses its way to them."""
        for earlier in (self.run_folder / try_name(number) for number in range(self.number - 1, 0, -1)):
            if (earlier / OUTPUT).exists():
                (earlier / OUTPUT).move(self.output)
                # A store moves file by file, so an attempt that started no agent may have only a part.
                if self.run_folder.is_local or (earlier / HEARTBEATS).children():
                    break


def task_folder_for(
    workspace: Location,
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: int,
    installation_key: str | None = None,
) -> Location:
    """`installation_key` tells apart two Airflows, which give their scheduled runs the same ids."""
    if installation_key is None:
        dag_run = _folder_name(run_id)
    else:
        dag_run = f"{_sanitize(run_id)}-{digest([run_id, installation_key])[:8]}"
    name = _folder_name(task_id) if map_index < 0 else f"{_folder_name(task_id)}@{map_index}"
    return workspace / RUNS / _folder_name(dag_id) / dag_run / name


def workspace_of(run_folder: Location) -> Location:
    task_folder = run_folder.parent
    return task_folder.parent.parent.parent.parent


def has_attempts(task_folder: Location) -> bool:
    return (task_folder / CURRENT_NAME).exists()


def run_exists(run_folder: Location) -> bool:
    return (run_folder / OWNER_NAME).exists() and not is_removed(run_folder)


def mark_published(run_folder: Location) -> None:
    _write_state(run_folder / PUBLISHED_NAME)


def mark_abandoned(run_folder: Location, inputs: Mapping[str, str] | None) -> None:
    """With the digests of its inputs, a later attempt that has the same ones may return to it."""
    _write_state(run_folder / ABANDONED_NAME, **({} if inputs is None else {"inputs": inputs}))


def abandoned_runs(task_folder: Location) -> Iterator[tuple[Location, dict[str, str]]]:
    """Those that an attempt may return to, the newest first, each with the digests of its inputs."""
    run_folders = [folder for folder in task_folder.children() if folder.name.isdigit()]
    for run_folder in sorted(run_folders, key=lambda folder: -int(folder.name)):
        is_abandoned = (file := run_folder / ABANDONED_NAME).exists() and run_exists(run_folder)
        if is_abandoned and (inputs := read_state(file).get("inputs")) is not None:
            yield run_folder, inputs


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
