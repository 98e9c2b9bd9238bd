"""What a launcher does: it submits a job of one agent for each node, tells its status, and cancels it.

All else, from the log to the outcome, comes from the agents (`node.events`). To add one, subclass `Launcher`,
and name it in `registry.LAUNCHERS`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from airflow_torch.node.delivery import send_job

if TYPE_CHECKING:
    from airflow_torch.gpu.devices import Inventory
    from airflow_torch.launch.kubernetes.api import KubernetesApi
    from airflow_torch.launch.shell import Shell
    from airflow_torch.node.job import JobSpec
    from airflow_torch.spark.settings import SparkSettings
    from airflow_torch.storage.location import Location

# JSON with no secret in it, and all that another process needs to find the job.
Handle = dict[str, Any]


class SparkHook(Protocol):
    """What the Spark launcher needs of `SparkTorchHook`."""

    spark_conf: Mapping[str, Any] | None

    def settings(self) -> SparkSettings: ...

    def session(self, *, short_job: bool = False) -> AbstractContextManager[Any]: ...


class Connections(Protocol):
    """Airflow's ways to the back ends."""

    def spark(self) -> SparkHook: ...

    def ssh(self, conn_id: str) -> Shell: ...

    def kubernetes(self, conn_id: str | None) -> KubernetesApi: ...


@dataclass(frozen=True)
class LaunchRequest:
    job: JobSpec
    bundle: bytes = field(repr=False)  # a zip file of the program
    settings: Any = field(repr=False)  # from the launcher's `check_settings`
    task_ids: Mapping[str, Any]  # the DAG, run, task and map index, for people who look at the back end
    inputs: list[Location]  # the folders that every node must see
    slot_timeout: float | None  # seconds to wait for the nodes
    supervisor_pid: int | None  # a process on this host whose end stops a job that is not detached
    check_stop: Callable[[], None]  # raises once the task has been killed


@dataclass(frozen=True)
class JobStatus:
    """As the back end sees it. The agents' outcomes say how training ended; this explains a job with none."""

    state: Literal["waiting", "running", "ended"]
    note: str = ""  # for the log and the tab
    error: dict[str, str] | None = None  # serialized. With "waiting", the job will never start
    job_id: str | None = None
    # If it waits for room while it may hold some: since when, and for how long it may by default.
    wait_for_room: tuple[float, float] | None = None
    # When it last began to run, from a back end that may go on listing a job whose agents have all ended.
    started: float | None = None
    machines: str | None = None  # that it runs on, where its agents know only their containers' names


class BackEndUnreachableError(ConnectionError):
    """The back end does not answer. That says nothing about the job."""


class Launcher(ABC):
    """Serves one job. A detached job may be submitted by one process, and found again by another."""

    name: ClassVar[str]
    # If so there is one node, and the ranks see the files around the program's folder.
    runs_on_worker: ClassVar[bool] = False
    # Whether its jobs outlive their task.
    is_detached: ClassVar[bool] = False
    # The shortest and the longest pause between two calls of `status`.
    status_seconds: ClassVar[tuple[float, float]] = (0.05, 0.2)

    def __init__(self, connections: Connections, handle: Handle) -> None:
        self.handle = handle
        self._connections = connections
        self._delivered = ""

    @classmethod
    def check_settings(cls, given: Any, dag_folder: Path) -> Any:
        """`given` is the operator's rendered `launcher`: this one's name, or its settings."""
        return None

    @classmethod
    def new_handle(cls, job_name: str, settings: Any) -> Handle:
        """Known before the submit, so that a task which dies at any moment finds its job again."""
        return {}

    @abstractmethod
    def submit(self, request: LaunchRequest) -> str | None:
        """Returns the back end's id for the job. A detached launcher never makes two with one handle."""

    @abstractmethod
    def status(self) -> JobStatus:
        """A job that the back end does not know has ended."""

    @abstractmethod
    def cancel(self, *, force: bool) -> None:
        """May be called again and again. Without `force`, ranks are saving, and must get their time."""

    def clean_up(self) -> None:  # noqa: B027
        """Removes what is left on the back end of a job that is over."""

    def inventories(self, settings: Any) -> list[Inventory]:
        """The GPUs of a detached launcher's back end, as its scheduler sees them."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Gives back what this process holds. A job that is not detached ends."""

    def _deliver(self, request: LaunchRequest) -> str:
        """Only once: a submit that seemed lost may have got through, with the key to the stored code."""
        self._delivered = self._delivered or send_job(request.job, request.bundle)
        return self._delivered
