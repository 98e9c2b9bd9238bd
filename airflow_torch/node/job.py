"""A training job as plain data: from the task to each node's agent, and from there to the ranks."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_torch.settings.environment import RunSettings


@dataclass(frozen=True)
class Program:
    """What each rank runs. The paths are those of the task's host; each node works in a copy."""

    kind: str  # "script", "module" or "function"
    target: str  # the script's path, the module's name, or the folder that `pack_call` filled
    directory: str  # the working directory
    code: str | None = None  # a folder to import from
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    python: str | None = None
    is_on_worker: bool = False  # so that what lies around its folder is there too
    copied: list[str] = field(default_factory=list, repr=False)  # the files that the bundle has no room for
    linked: list[str] = field(default_factory=list, repr=False)  # what is used where it lies

    @property
    def script(self) -> Path | None:
        return Path(self.target) if self.kind == "script" else None

    @property
    def folders(self) -> list[Path]:
        """The working directory, and the script's folder if that is not inside it."""
        directory = Path(self.directory)
        is_outside = self.script and not self.script.is_relative_to(directory)
        return [directory, Path(self.target).parent] if is_outside else [directory]

    @property
    def base(self) -> Path:
        """What the names in its bundle start from."""
        return Path(os.path.commonpath(self.folders))


@dataclass(frozen=True)
class JobSpec:
    """The same on every node."""

    name: str  # as people know the task
    process_tag: str  # marks the processes of all attempts of this task
    try_folder: str
    settings: RunSettings
    program: Program
    events: str = ""  # the folder that the agents write them in
    datasets: Mapping[str, str] = field(default_factory=dict)  # their URIs by name, or one that is UNNAMED
    table_versions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # of the tables, by URI
    stage: bool = False
    script_reads_start_from: bool = False  # so it needs a local copy of a remote model
    storage: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)  # options by protocol
    secrets: list[str] = field(default_factory=list, repr=False)  # to mask in all that leaves a node
    nnodes: int = 1
    nproc_per_node: int = 1
    gpus_per_node: int = 0
    min_gpu_memory: int | None = None
    max_restarts: int = 0
    grace_period: float = 30.0
    hang_timeout: float | None = None
    orphan_timeout: float | None = None  # it stops once nobody has watched for so long

    @property
    def world_size(self) -> int:
        return self.nnodes * self.nproc_per_node

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "JobSpec":
        parts = {"settings": RunSettings(**fields["settings"]), "program": Program(**fields["program"])}
        return cls(**{**fields, **parts})


@dataclass(frozen=True)
class NodeSpec:
    """What differs between the nodes. The defaults are those of a job on one host."""

    index: int = 0
    rendezvous: str = "127.0.0.1:0"
    address: str = "127.0.0.1"
    hosts_rendezvous: bool = True
    interface: str = "lo"
    is_on_worker: bool = False
    supervisor_pid: int | None = None  # a process whose end stops the job
    job_id: str | None = None  # the back end's
    restart: int = 0  # how often the back end has started the job again
    most_vain_restarts: int = 3  # in a row, with nothing new saved
    note: str | None = None  # for the log
    seconds: float | None = None  # until the ranks must save and stop, for a time limit
    bundle: str | None = None  # a zip file of the program, which the agent removes
    allocated_gpus: list[str] | None = None  # by the back end; otherwise the agent takes a lease
