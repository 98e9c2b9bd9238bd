"""What a launcher does: it starts an agent on each node, and gives the task a handle on them.

To add one, write a module beside `local` and `spark`, and name its class in `config.LAUNCHERS`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from airflow_torch.node.job import JobSpec
    from airflow_torch.spark.settings import SparkSettings
    from airflow_torch.storage.location import Location


class SparkHook(Protocol):
    """What the Spark launcher needs of `SparkTorchHook`."""

    spark_conf: Mapping[str, Any] | None

    def settings(self) -> SparkSettings: ...

    def session(self, *, short_job: bool = False) -> AbstractContextManager[Any]: ...


@dataclass(frozen=True)
class LaunchRequest:
    job: JobSpec
    bundle: bytes = field(repr=False)  # a zip file of the program
    inputs: list[Location]  # the folders that every node must see
    slot_timeout: float | None  # seconds to wait for the nodes
    supervisor_pid: int | None  # a process on this host whose end stops the job
    check_stop: Callable[[], None]  # raises once the task has been killed
    spark_hook: Callable[[], SparkHook]


class JobHandle(Protocol):
    """The task's link to the agents. `node.events` lists the commands and events."""

    def send(self, command: str) -> None:
        """To every agent. It must be safe in a signal handler."""

    def poll(self, timeout: float) -> list[dict[str, Any]]:
        """New events, each with its "node". A node's last is "ended", even if its agent is lost."""

    def close(self) -> None:
        """Agents that still run then stop their ranks."""


class Launcher(Protocol):
    # If so there is one node, and the ranks see the files around the program's folder.
    runs_on_worker: ClassVar[bool]

    def launch(self, request: LaunchRequest) -> AbstractContextManager[JobHandle]:
        """The block follows the job to its end, and closes the handle."""
